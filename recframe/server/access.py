"""Access control: a bearer token or, on loopback without one, a check of the Host header."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Self
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.types import Scope

from recframe.errors import UserError

TOKEN_VARIABLE = "RECFRAME_TOKEN"


@dataclass(frozen=True)
class AccessPolicy:
    token: bytes  # empty only on loopback

    @classmethod
    def from_address(cls, address: str) -> Self:
        """Create the policy for a numeric `address`. A token that is set is always required."""
        token = os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())
        if not (_is_loopback(address) or token):
            raise UserError(
                f"Other machines can reach {address}, and lists reveal users' purchases. "
                f"Set {TOKEN_VARIABLE} to a long secret, which callers then send as a bearer token."
            )
        return cls(token)

    def check(self, scope: Scope, public_paths: Collection[str]) -> None:
        headers = dict(scope["headers"])
        if not self.token:
            # DNS rebinding: a web page can resolve its own domain to 127.0.0.1. With a token the
            # Host header is not checked, since such a page has none and a proxy passes any Host.
            if not _is_loopback_host(headers.get(b"host", b"")[:300]):
                raise HTTPException(
                    403,
                    "Without a token, the Host header must be localhost or 127.0.0.1. Behind a "
                    f"proxy, start the server with {TOKEN_VARIABLE} set.",
                )
        elif scope["path"] not in public_paths:
            scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
            is_token = hmac.compare_digest(credentials.strip(), self.token)
            if not (scheme.lower() == b"bearer" and is_token):
                message = "Send the server's token in the header Authorization: Bearer TOKEN."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def check_write_request(scope: Scope) -> None:
    """Refuse a write that a web page of another origin may have made a browser send.

    Such a page can send a form or plain text without asking. It needs CORS for JSON or for DELETE,
    and the server never grants that. Browsers also say where a request comes from.
    """
    headers = dict(scope["headers"])
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site", b"same-origin")
    is_same_origin = origin is None or origin.partition(b"://")[2] == headers.get(b"host")
    if not is_same_origin or site != b"same-origin":
        raise HTTPException(403, "A page of another origin cannot write. Use your back end.")
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    if scope["method"] == "POST" and media_type != b"application/json":
        raise HTTPException(415, "Send the header Content-Type: application/json.")


def bind_socket(host: str, port: int) -> tuple[socket.socket, AccessPolicy]:
    """Bind without listening, so that a port in use is reported before the model is loaded."""
    if not 0 <= port < 1 << 16:
        raise UserError(f"--port must be between 0 and 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = min(
            addresses, key=lambda entry: entry[0]
        )  # IPv4 first
        access = AccessPolicy.from_address(str(address[0]))
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _create_listen_error(host, port, error) from error
    return listener, access


def start_listening(listener: socket.socket) -> str:
    """Start to accept connections, and return the server's URL."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server took the port while this one loaded
        raise _create_listen_error(host, port, error) from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create_listen_error(host: str, port: int, error: Exception) -> UserError:
    return UserError(f"Cannot listen on {host}:{port}: {error}. Change --port or --host.")


@lru_cache(64)
def _is_loopback_host(header: bytes) -> bool:
    try:
        name = urlsplit("//" + header.decode("ascii")).hostname
    except ValueError:
        return False
    return name == "localhost" or _is_loopback(name or "")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
