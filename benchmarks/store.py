"""Two checks of `recframe serve --store` that are too slow for the tests.

    python -m benchmarks.store kills [--kills 20] [--store URL]
    python -m benchmarks.store replay [--store URL]

`kills` sends SIGKILL under load, and looks for every acknowledged event. `replay` posts
RetailRocket's events, and compares each user's list with Python's for the same history.
The store is a temporary SQLite file, unless `--store` names an empty database.
"""

import argparse
import http.client
import logging
import random
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import recframe
from benchmarks.serving import Server, build_serve_command, start_server
from recframe.ingest.databases import connect_database
from recframe.ingest.locations import get_data_directory

CLIENT_COUNT = 16


def check_kills(directory: Path, store_url: str, kill_count: int) -> bool:
    events = pd.DataFrame({"user": [n % 50 for n in range(500)], "item": range(500)})
    events["item"] %= 37
    run = recframe.train(events, "poprec", ["link=null"], output=directory / "run", quiet=True)
    rng, acknowledged_ids = random.Random(0), set[str]()

    def post_until_killed(server: Server, user: int) -> None:
        with suppress(OSError, http.client.HTTPException):
            while True:
                ids = [uuid.uuid4().hex for _ in range(user + 1)]
                batch = [{"user": user, "item": 1, "id": event_id} for event_id in ids]
                server.post("/events", {"events": batch})
                acknowledged_ids.update(ids)
                server.post("/recommend", {"user": user + CLIENT_COUNT})

    for _ in range(kill_count):
        command, start_count = (
            build_serve_command(run.folder, "--store", store_url),
            len(acknowledged_ids),
        )
        with ThreadPoolExecutor(CLIENT_COUNT) as pool, start_server(command) as server:
            clients = [pool.submit(post_until_killed, server, user) for user in range(CLIENT_COUNT)]
            while len(acknowledged_ids) == start_count and not any(c.done() for c in clients):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 1))
            if any(client.done() for client in clients):
                sys.exit(f"A request failed before the kill:\n{server.log.read_text()}")
            server.process.kill()
    with connect_database(store_url, "--store") as database:
        stored_ids = {
            event_id for (event_id,) in database.execute("SELECT id FROM recframe_events")
        }
    print(
        f"{kill_count} kills: {len(acknowledged_ids):,} events were acknowledged, and "
        f"{len(acknowledged_ids - stored_ids):,} of them lost. "
        f"{len(stored_ids - acknowledged_ids):,} more were stored but not acknowledged."
    )
    return acknowledged_ids <= stored_ids


def check_replay(directory: Path, store_url: str) -> bool:
    events = pd.read_csv(get_data_directory() / "retailrocket.csv")
    settings = ["split=time", "split.test=0", "data.repeats=recommend", "baselines=[]", "link=null"]
    earlier = events[events.time < events.time.quantile(0.5)]
    # A run that is trained on a frame has no export, so every history comes from the store.
    run = recframe.train(earlier, "item2vec", settings, output=directory / "run", quiet=True)
    counts = events.user.value_counts()
    users = counts.index.tolist()
    with start_server(build_serve_command(run.folder, "--store", store_url)) as server:
        start_time = time.perf_counter()
        for rows in batched(events.itertuples(index=False), 1000, strict=False):
            server.post("/events", {"events": [row._asdict() for row in rows]})
        print(f"Posted {len(events):,} events in {time.perf_counter() - start_time:.0f} s.")
        answers = {user: server.post("/recommend", {"user": user}) for user in users}
    logging.getLogger("recframe").setLevel(logging.WARNING)  # a notice for each unknown item
    equal_count = 0
    for user, history in events.groupby("user"):
        expected = run.recommend(history.drop(columns="user").to_dict("records"))
        equal_count += answers[user]["items"] == [entry.as_dict() for entry in expected]
    fallback_count = sum("fallback" in answer for answer in answers.values())
    print(
        f"{equal_count:,} of {len(users):,} users have the same items and scores. The longest "
        f"history has {counts.max():,} events, and {fallback_count:,} lists are fallbacks."
    )
    return equal_count == len(users)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "replay"])
    parser.add_argument("--store", metavar="URL")
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        store_url = options.store or f"sqlite:///{directory}/events.db"
        if options.check == "kills":
            return int(not check_kills(Path(directory), store_url, options.kills))
        return int(not check_replay(Path(directory), store_url))


if __name__ == "__main__":
    sys.exit(main())
