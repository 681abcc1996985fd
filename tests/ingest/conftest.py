import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest


class Proxy:
    """Forwards loopback connections to a test server, and records what passes."""

    def __init__(self, url, max_response_bytes=float("inf")):
        self.port, self.max_response_bytes = urlsplit(url).port, max_response_bytes
        self.requests, self.response_byte_count = [], 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self.port}", f":{self.listener.getsockname()[1]}")
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError), self.listener:
            while True:
                client = self.listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self.port))
                for sockets in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._copy_bytes, args=sockets, daemon=True).start()

    def _copy_bytes(self, source, target, is_request):
        with suppress(OSError), source:
            while chunk := source.recv(16_384):
                if is_request:
                    self.requests.append(chunk)
                elif self.response_byte_count > self.max_response_bytes:
                    break
                else:
                    self.response_byte_count += len(chunk)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def start_proxy():
    proxies = []

    def start(*arguments):
        proxies.append(Proxy(*arguments))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.listener.shutdown(socket.SHUT_RDWR)
