"""The ASGI application: access control, queues and latency metrics around the routes."""

import socket
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress

import uvicorn
from prometheus_client import Gauge
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recframe.server.access import AccessPolicy
from recframe.server.batching import Batcher
from recframe.server.metrics import Metrics
from recframe.server.responses import create_error_response
from recframe.server.routes import PUBLIC_PATHS, create_routes
from recframe.server.schemas import RequestModel
from recframe.server.service import Result
from recframe.server.variants import Variants
from recframe.server.writes import WRITE_REQUESTS, ErasureRequest, Writer

_SHUTDOWN_TIMEOUT_SECONDS = 30


class Application:
    def __init__(self, variants: Variants, policy: AccessPolicy, queue_capacity: int) -> None:
        self.variants, self.policy = variants, policy
        self.queues = {
            "quick": Batcher(self._process_batch, 64, queue_capacity),
            "slow": Batcher(self._process_batch, 8, queue_capacity),
        }
        if store := variants.service.sources.store:
            writer = Writer(store, variants.count_items)
            self.queues["writes"] = Batcher(writer.process_batch, 32, queue_capacity)
        self.metrics = Metrics(variants, self.queues)
        if store:
            description = "Whether the store answers."
            gauge = Gauge("recframe_store_available", description, registry=self.metrics.registry)
            gauge.set_function(lambda: store.is_available)
        routes = create_routes(self._submit, variants, self.metrics)
        self.router = Router(routes, redirect_slashes=False)
        self._post_endpoints: dict[tuple[str, str], ASGIApp] = {  # they skip the router's search
            ("POST", route.path): route.app for route in routes if "POST" in (route.methods or ())
        }
        self.paths = {route.path_format for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), None

        def send_and_record(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        scope["app"] = self  # Starlette then raises a 404 or 405, instead of sending plain text
        try:
            self.policy.check(scope, PUBLIC_PATHS)
            handler = self._post_endpoints.get((scope["method"], scope["path"]), self.router)
            await handler(scope, receive, send_and_record)
        except ClientDisconnect:
            return
        except Exception as error:
            await create_error_response(error)(scope, receive, send_and_record)
        path = ErasureRequest.path if "user" in scope.get("path_params", ()) else scope["path"]
        path = path if path in self.paths else "other"
        self.metrics.get_latency_histogram(path, status).observe(time.perf_counter() - start_time)

    def _submit(self, request: RequestModel) -> Awaitable[Result]:
        if type(request) in WRITE_REQUESTS:
            if "writes" not in self.queues:
                raise HTTPException(404, "This path needs a server started with --store.")
            return self.queues["writes"].submit(request)
        return self.queues["slow" if request.is_slow else "quick"].submit(request)

    def _process_batch(self, requests: Sequence[RequestModel]) -> list[Result]:
        self.metrics.batch_size.observe(len(requests))
        return self.variants.process_batch(requests)


def run_server(application: Application, listener: socket.socket, keep_alive_seconds: int) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight."""
    config = uvicorn.Config(
        application,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # URLs contain user ids and purchases
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=keep_alive_seconds,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished
        uvicorn.Server(config).run([listener])
