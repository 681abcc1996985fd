"""The server's paths."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from recframe.server.access import check_write_request
from recframe.server.experiment import ExperimentEndpoint
from recframe.server.metrics import Metrics
from recframe.server.openapi import build_openapi
from recframe.server.responses import (
    HEADERS,
    create_error_response,
    create_json_response,
    send_json,
)
from recframe.server.schemas import (
    LIST_REQUESTS,
    MAX_BODY_BYTES,
    SEARCH_REQUESTS,
    RequestModel,
)
from recframe.server.service import Result
from recframe.server.variants import Variants
from recframe.server.writes import ErasureRequest, EventsRequest

type Submit = Callable[[RequestModel], Awaitable[Result]]

_PAGE_DIRECTORY = files("recframe.server") / "page"
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_FILES = {"/": "index.html", "/docs": "docs.html"} | {
    f"/{file.name}": file.name
    for file in _PAGE_DIRECTORY.iterdir()
    if file.name.endswith((".js", ".css"))
}
PUBLIC_PATHS = {"/health", "/openapi.json", *_PAGE_FILES}  # they hold no data, so need no token

_PAGE_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}
_BODY_TIMEOUT_SECONDS = 10


def create_routes(submit: Submit, variants: Variants, metrics: Metrics) -> list[Route]:
    """Return the routes. `openapi.py` describes them."""
    routes = [
        Route(model.path, Endpoint(model, submit), methods=methods)
        for models, methods in ((LIST_REQUESTS, ["POST", "GET"]), (SEARCH_REQUESTS, ["GET"]))
        for model in models
    ]
    routes.append(Route(EventsRequest.path, Endpoint(EventsRequest, submit), methods=["POST"]))
    erasure_path = ErasureRequest.path.replace("}", ":path}")  # an id may contain a slash
    routes.append(Route(erasure_path, Endpoint(ErasureRequest, submit), methods=["DELETE"]))

    async def get_info(_: Request) -> Response:
        return create_json_response(variants.get_info())

    async def get_metrics(_: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def get_openapi(_: Request) -> Response:  # not async, so Starlette builds it in a thread
        return create_json_response(build_openapi())

    endpoints: dict[str, Any] = {  # a `Response` is itself an ASGI application
        "/health": create_json_response({"status": "ok"}),
        "/info": get_info,
        "/metrics": get_metrics,
        "/experiment": ExperimentEndpoint(variants).respond,
        "/openapi.json": get_openapi,
    }
    for path, file_name in _PAGE_FILES.items():
        content = (_PAGE_DIRECTORY / file_name).read_bytes()
        media_type = _MEDIA_TYPES[file_name.rpartition(".")[2]]
        endpoints[path] = Response(content, 200, _PAGE_HEADERS, media_type)
    return routes + [Route(path, endpoints[path], methods=["GET"]) for path in endpoints]


@dataclass(frozen=True)
class Endpoint:
    """Validates a request as `model` and submits it. Only a write needs a Content-Type.

    It uses ASGI's messages directly, since Starlette's objects would add a tenth to a list's time.
    """

    model: type[RequestModel]
    submit: Submit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, query_string = scope["method"], scope["query_string"]
        if method == "DELETE" or self.model is EventsRequest:
            check_write_request(scope)
        if method == "POST":
            if query_string:
                raise HTTPException(
                    422, "A POST takes all fields in its JSON body, not in its URL."
                )
            request = self.model.from_json(await _read_body(scope, receive))
        elif method == "DELETE":
            if query_string:  # an unescaped ? in an id would erase the user named before it
                raise HTTPException(422, "Percent-encode the user id in the path.")
            request = self.model.from_json(to_json(scope["path_params"]))
        else:
            request = self.model.from_query_string(query_string)
        result = await self.submit(request)
        if isinstance(result, Exception):
            await create_error_response(result)(scope, receive, send)
        else:
            await send_json(result, send)


async def _read_body(scope: Scope, receive: Receive) -> bytes:
    body, declared_size = bytearray(), int(dict(scope["headers"]).get(b"content-length", 0))
    has_more = declared_size <= MAX_BODY_BYTES
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            while has_more and len(body) <= MAX_BODY_BYTES:
                if (message := await receive())["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
    except TimeoutError:
        cause = f"The body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds."
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    if max(declared_size, len(body)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes.")
    return bytes(body)
