"""JSON responses, and the status code for each kind of error."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Send

from recframe.errors import DivergenceError, UserError

HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

_JSON_HEADERS = Headers(HEADERS | {"Content-Type": "application/json"}).raw

_logger = logging.getLogger("uvicorn.error")


def create_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] = HEADERS
) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


async def send_json(content: Any, send: Send) -> None:
    """Send what `create_json_response(content)` would, in half the time."""
    body = to_json(content, inf_nan_mode="null")
    headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def create_error_response(error: Exception) -> Response:
    """Return `{"error": cause}`. An unexpected error is logged, and its cause is not sent."""
    if isinstance(error, HTTPException):
        headers = HEADERS | dict(error.headers or {})
        message = error.detail
        if error.status_code == 405:
            message = f"The method must be one of {headers['Allow']}."
        elif message == "Not Found":  # from the router
            message = "There is no such path. See /docs."
        return create_json_response({"error": message}, error.status_code, headers)
    if isinstance(error, UserError) and not isinstance(error, DivergenceError):
        return create_json_response({"error": str(error)}, 422)
    _logger.error("A request failed.", exc_info=error)
    return create_json_response({"error": "The server failed. Its log has the cause."}, 500)
