"""The OpenAPI schema, which FastAPI derives from the request and response models.

FastAPI serves no request: its middleware and dependency injection would add about half to a
request's CPU time. It is imported when the schema is first requested.
"""

from functools import cache, partial
from typing import Annotated, Any

lazy from fastapi import FastAPI, Query

from recframe.inference.options import OPTIONS
from recframe.server.schemas import (
    LIST_REQUESTS,
    MAX_BODY_BYTES,
    SEARCH_REQUESTS,
    ErrorResponse,
    ListResponse,
)
from recframe.server.writes import ErasureRequest, EventsRequest

_DESCRIPTION = (
    f"A POST takes a JSON object of at most {MAX_BODY_BYTES:,} bytes. A GET takes the same fields "
    "as URL parameters, repeated for each element of a list. Items are given by id, never by name. "
    'A list is returned as {"items": [{"item", "name", "score"}, ...], "notices": [...]}, and an '
    'error as {"error": "the cause"}. Status 503 means that the queue is full, or that the store '
    "cannot be written to."
)
_STATUS_DESCRIPTIONS = {
    "/info": "The run, the model, and the columns that filters can use.",
    "/experiment": "The running experiment's report, on conversions or `?metric=clicks`.",
    "/health": "Whether the server is up.",
    "/metrics": "Metrics for Prometheus.",
}


@cache
def build_openapi() -> dict[str, Any]:
    api = FastAPI(
        title="recframe",
        description=_DESCRIPTION,
        responses={"default": {"model": ErrorResponse, "description": "An error"}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for model in (*LIST_REQUESTS, *SEARCH_REQUESTS):
        add_route = partial(
            api.add_api_route, model.path, name=model.path[1:], description=model.__doc__
        )
        if model in LIST_REQUESTS:
            add_route = partial(add_route, response_model=ListResponse)
            add_route(_declare_endpoint(model), methods=["POST"])
        add_route(_declare_endpoint(Annotated[model, Query()]))
    for write_model, method, endpoint in (
        (EventsRequest, "POST", _declare_endpoint(EventsRequest)),
        (ErasureRequest, "DELETE", _declare_erasure),
    ):
        api.add_api_route(
            write_model.path,
            endpoint,
            methods=[method],
            name=write_model.path.split("/")[1],
            description=write_model.__doc__,
        )
    for path, description in _STATUS_DESCRIPTIONS.items():
        api.add_api_route(path, lambda: None, name=path[1:], description=description)
    openapi = api.openapi()
    for operations in openapi["paths"].values():  # list options last
        parameters = operations.get("get", {}).get("parameters", [])
        parameters.sort(key=lambda field: field["name"] in OPTIONS)
    openapi["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return openapi | {"security": [{"token": []}, {}]}


def _declare_erasure(user: str) -> None:
    """Tell FastAPI the parameter in the path of `ErasureRequest`."""


def _declare_endpoint(request_type: Any) -> Any:
    """Return a function whose signature tells FastAPI the type of a request."""

    def endpoint(request: request_type): ...  # type: ignore[no-untyped-def]  # noqa: ANN202

    return endpoint
