"""Requests that only some variants' runs accept. A client sends the same fields for every user."""

from collections.abc import Collection, Mapping
from typing import Any

from recframe.errors import format_list
from recframe.server.schemas import ListRequest
from recframe.server.service import Service


def adapt_request(
    request: ListRequest, service: Service, services: Collection[Service]
) -> ListRequest:
    """Return `request` without the optional fields that only others of `services` can use."""
    changes: dict[str, Any] = {}
    if request.attributes:
        changes["attributes"] = {
            name: value
            for name, value in request.attributes.items()
            if _has_attribute(service, name) or not any(_has_attribute(s, name) for s in services)
        }
    if request.diversity and not service.has_vectors and any(s.has_vectors for s in services):
        changes["diversity"] = 0.0
    return request.model_copy(update=changes) if changes else request


def describe_differences(services: Mapping[str | None, Service]) -> list[str]:
    """Return a notice for each way in which a variant cannot answer what another can."""
    notices = []
    columns = {column: None for service in services.values() for column in service.table.columns}
    for name, service in services.items():
        if missing := [column for column in columns if column not in service.table.columns]:
            notices.append(
                f"The variant {name} lacks the item columns {format_list(missing)}, so it refuses "
                "rules on them. --item-file gives columns to every variant."
            )
        if not service.has_vectors and any(other.has_vectors for other in services.values()):
            notices.append(
                f"The variant {name} has no item vectors, so it ignores diversity, and similar "
                "items are not part of the experiment."
            )
    return notices


def _has_attribute(service: Service, name: str) -> bool:
    schema = service.recommender.saved.user_schema
    return schema is not None and name.strip().casefold() in map(str.casefold, schema.names)
