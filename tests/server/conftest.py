"""A small shop, and real servers of it on loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recframe

MARKUP = '<img src=x onerror="document.title=1"><b>Tent</b> &amp; ' + "W" * 70


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.02)
    return result


class Server:
    markup, wait_until = MARKUP, staticmethod(wait_until)

    def __init__(self, process, log_path):
        self.process, self.log_path = process, log_path
        wait_until(lambda: process.poll() is not None or " at http" in log_path.read_text())
        assert process.poll() is None, log_path.read_text()
        self.url, port = re.search(r"http://127.0.0.1:(\d+)", log_path.read_text()).group(0, 1)
        self.port = int(port)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, path, body=None, headers=None, method=None):
        """Return the status code, and the body: parsed if it is JSON."""
        connection = self.connect()
        body = json.dumps(body) if isinstance(body, dict) else body
        try:
            connection.request(
                method or ("GET" if body is None else "POST"), path, body, headers or {}
            )
            response = connection.getresponse()
            content = response.read().decode()
        finally:
            connection.close()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(content) if is_json else content

    def request_ids(self, path, body=None):
        status, content = self.request(path, body)
        assert status == 200, content
        return [entry["item"] for entry in content["items"]]


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextmanager
    def start(*arguments, token=""):
        log_path = tmp_path_factory.mktemp("server") / "log"
        command = [sys.executable, "-m", "recframe", "serve", "--port=0", *map(str, arguments)]
        variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "RECFRAME_TOKEN": token}
        with log_path.open("w") as file:
            process = subprocess.Popen(
                command, env=os.environ | variables, stderr=file, cwd=log_path.parent
            )
        try:
            yield Server(process, log_path)
        finally:
            process.kill()
            process.wait()

    return start


@pytest.fixture(scope="session")
def orders():
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", user % 4 * 10 + int(rng.zipf(1.3)) % 14, int(day), rng.random() < 0.6)
        for user in range(120)
        for day in np.sort(rng.integers(100, size=14))
    ]
    frame = pd.DataFrame(rows, columns=["user", "number", "day", "bought"])
    return pd.DataFrame(
        {
            "user": frame.user,
            "item": "i" + frame.number.astype(str),
            "time": (pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.day, "D")).astype(str),
            "event": np.where(frame.bought, "purchase", "view"),
            "name": ("Green lamp " + frame.number.astype(str)).where(frame.number != 1, MARKUP),
            "category": "c" + (frame.number % 3).astype(str),
        }
    )


@pytest.fixture(scope="session")
def train_run(orders, tmp_path_factory):
    def train(model, *settings):
        directory = tmp_path_factory.mktemp("shop")
        orders.to_csv(directory / "orders.csv", index=False)
        settings = ["split=time", "split.test=0", "data.category=category", "link=null", *settings]
        return recframe.train(
            directory / "orders.csv", model, settings, output=directory / model, quiet=True
        )

    return train


@pytest.fixture(scope="session")
def run(train_run):
    return train_run("svd", "data.repeats=recommend", "model.repeat=1", "model.repeat_days=30")


@pytest.fixture(scope="session")
def server(start_server, run):
    with start_server(run.folder) as running_server:
        yield running_server
