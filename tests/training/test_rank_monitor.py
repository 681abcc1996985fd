import threading

import pytest
from torch.distributed import HashStore

from recframe.training import rank_monitor
from recframe.training.rank_monitor import RankMonitor


@pytest.fixture
def exited(monkeypatch):
    event = threading.Event()
    monkeypatch.setattr(rank_monitor.os, "_exit", lambda status: event.set())
    monkeypatch.setattr(rank_monitor, "POLL_INTERVAL", 0.01)
    monkeypatch.setattr(rank_monitor, "HEARTBEAT_TIMEOUT", 0.5)
    monkeypatch.setattr(rank_monitor, "_GRACE_PERIOD", 0.01)
    return event


def test_a_stalled_heartbeat_ends_the_process_but_a_rank_that_is_starting_does_not(exited):
    store, failures = HashStore(), []
    monitor = RankMonitor(store, 0, 3, {})
    store.add("heartbeat/2", 1)
    with monitor.watch(failures.append):
        assert exited.wait(60)
    assert monitor.get_missing_ranks() == [1]
    assert [failure.lost_rank for failure in failures] == [2]
    assert "has not responded for 0.5 s" in failures[0].message


def test_the_error_of_one_rank_reaches_the_others(exited):
    store, failures = HashStore(), []
    with RankMonitor(store, 0, 2, {}).watch(failures.append):
        worker = RankMonitor(store, 1, 2, {})
        with pytest.raises(ValueError, match="shape"), worker.watch(lambda failure: None):
            raise ValueError("bad shape")
        while not failures:
            assert exited.wait(60)
    assert failures[0].message == "Rank 1 of this run failed: ValueError: bad shape"
