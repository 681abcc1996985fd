"""Reloading a log and an item file that may be partially written."""

import time
from types import SimpleNamespace

import pytest

import recframe
from recframe.artifacts.atomic import write_atomically
from recframe.server import reloading
from recframe.server.reloading import ModelReloader
from recframe.server.schemas import RecommendRequest
from recframe.server.service import Sources

USER_COUNT, ITEM_COUNT = 100, 40
HEADER = "user,item,time\n"
ROWS = [
    f"u{user},i{(user + step * 7) % ITEM_COUNT},2024-03-{step + 1:02}\n"
    for user in range(USER_COUNT)
    for step in range(5)
]
LOG = HEADER + "".join(ROWS)


def format_stock(items, stock):
    return "item,stock\n" + "".join(f"i{item},{stock}\n" for item in items)


@pytest.fixture
def poll(monkeypatch):
    """Return a function that advances a fake clock by `seconds`, and polls a reloader."""
    clock = SimpleNamespace(now=1000.0, thread_time=time.thread_time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(reloading, "time", clock)
    monkeypatch.setattr(reloading, "_release_memory", lambda: None)

    def poll_after(reloader, seconds=0):
        for delay in (0, 0, seconds):
            clock.now += delay
            reloader.poll()

    return poll_after


@pytest.fixture
def log_path(here):
    (here / "orders.csv").write_text(LOG)
    train_run(here / "orders.csv", "first")
    return here / "orders.csv"


def train_run(path, name, link="live"):
    settings = [f"link={link}", "baselines=[]", "split.test=0"]
    return recframe.train(path, "poprec", settings, output=name, quiet=True).folder


def move_link(link, target):
    with write_atomically(link) as temporary_path:
        temporary_path.symlink_to(target)


def get_state(reloader):
    info = reloader.service.get_info()
    return info["run"], info["users"]


def count_in_stock(reloader):
    query = RecommendRequest(history=[], filters=["stock>0"], k=ITEM_COUNT)
    return len(reloader.service.process_batch([query])[0]["items"])


PARTIAL_LOGS = {
    "row boundary": HEADER + "".join(ROWS[:100]),
    "inside a row": LOG[: len(LOG) // 2 - 15],
    "every user's first events": HEADER + "".join(ROWS[::5]),
    "header": HEADER,
    "empty": "",
}


@pytest.mark.parametrize("has_data_option", [False, True])
@pytest.mark.parametrize("partial_log", PARTIAL_LOGS.values(), ids=PARTIAL_LOGS)
def test_a_switch_waits_for_the_finished_log(here, log_path, poll, partial_log, has_data_option):
    reloader = ModelReloader(Sources(here / "live", log_path if has_data_option else None))
    second_run = train_run(log_path, "second", link="null")
    log_path.write_text(partial_log)
    move_link(here / "live", second_run)
    poll(reloader, 86_400)
    assert get_state(reloader) == ("first", USER_COUNT)
    assert len(reloader.service.stored.histories.items) == len(ROWS)
    log_path.write_text(LOG + "new,i1,2024-03-05\n")
    poll(reloader)
    assert get_state(reloader) == ("second", USER_COUNT + 1)


def test_a_log_that_was_partially_written_at_the_start_is_read_again(here, log_path, poll):
    log_path.write_text(PARTIAL_LOGS["row boundary"])
    reloader = ModelReloader(Sources(here / "live"))
    log_path.write_text(LOG)
    poll(reloader)
    assert get_state(reloader) == ("first", USER_COUNT)


def test_a_small_loss_of_users_is_accepted_after_a_delay(here, log_path, poll):
    reloader = ModelReloader(Sources(here / "live"))
    log_path.write_text(HEADER + "".join(ROWS[:-25]))
    poll(reloader, 20)
    assert get_state(reloader) == ("first", USER_COUNT)
    poll(reloader, 20)
    assert get_state(reloader) == ("first", USER_COUNT - 5)


def test_a_model_trained_on_a_smaller_log_is_accepted_at_once(here, log_path, poll):
    reloader = ModelReloader(Sources(here / "live"))
    log_path.write_text(PARTIAL_LOGS["row boundary"])
    train_run(log_path, "second")
    poll(reloader)
    assert get_state(reloader) == ("second", 20)


def test_a_partially_written_item_file_is_not_served(here, log_path, poll):
    stock_path = here / "stock.csv"
    stock_path.write_text(format_stock(range(ITEM_COUNT), 3))
    reloader = ModelReloader(Sources(here / "live", item_file=stock_path))
    stock_path.write_text(format_stock(range(ITEM_COUNT - 4), 2))
    poll(reloader, 30)
    assert count_in_stock(reloader) == ITEM_COUNT
    stock_path.write_text(format_stock(range(5), 2))
    train_run(log_path, "second")
    poll(reloader, 86_400)
    assert (count_in_stock(reloader), get_state(reloader)[0]) == (ITEM_COUNT, "first")
    stock_path.write_text(format_stock(range(1, ITEM_COUNT), 2) + "i0,0\n")
    poll(reloader)
    assert (count_in_stock(reloader), get_state(reloader)[0]) == (ITEM_COUNT - 1, "second")


def test_a_shorter_item_file_is_accepted_after_a_delay_or_a_rename(here, log_path, poll):
    stock_path = here / "stock.csv"
    stock_path.write_text(format_stock(range(ITEM_COUNT), 3))
    reloader = ModelReloader(Sources(here / "live", item_file=stock_path))
    stock_path.write_text(format_stock(range(ITEM_COUNT - 2), 3))
    poll(reloader, 31)
    assert count_in_stock(reloader) == ITEM_COUNT - 2
    with write_atomically(stock_path) as temporary_path:
        temporary_path.write_text(format_stock(range(3), 3))
    poll(reloader)
    assert count_in_stock(reloader) == 3
