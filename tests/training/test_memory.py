"""A fit that would exceed the memory is refused before it starts."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import recframe
from recframe.core import registry
from recframe.core.memory import MemoryEstimate
from recframe.data import mapped, parallel
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.plugin import Model, NoConfig
from recframe.runtime import memory as runtime_memory
from recframe.training import memory
from recframe.training.job import FitJob

GB = 10**9
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_each_device_has_its_own_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10 * GB)
    properties = SimpleNamespace(total_memory=8 * GB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    memory.check_allocation(MemoryEstimate(7 * GB, "", 7 * GB), GPU)
    memory.check_allocation(MemoryEstimate(9 * GB, ""), CPU)
    with pytest.raises(UserError, match=r"9\.0 GB, but the GPU has 8\.0 GB\. Lower it\."):
        memory.check_allocation(MemoryEstimate(9 * GB, "Lower it."), GPU)
    with pytest.raises(UserError, match=r"11\.0 GB of RAM, but 10\.0 GB is available"):
        memory.check_allocation(MemoryEstimate(0, "", 11 * GB), GPU)
    with pytest.raises(UserError, match=r"14\.0 GB of RAM"):
        memory.check_allocation(MemoryEstimate(7 * GB, "", 7 * GB), CPU)


def test_the_memory_in_use_counts_against_a_container_limit(monkeypatch):
    monkeypatch.setattr(runtime_memory, "get_memory_limit", lambda: 10**6)
    assert runtime_memory.get_available_memory() == 0


def test_a_plugin_without_an_estimate_is_assumed_to_hold_all_events(monkeypatch):
    class Newcomer(Model[NoConfig]):
        name = "newcomer"

    monkeypatch.setattr(memory, "get_available_memory", lambda: 30_000)
    memory.check_model_memory(Newcomer, NoConfig(), Histories.from_lists([[0, 1] * 50], 2), CPU)
    train = Histories.from_lists([[0, 1] * 500], 2)
    with pytest.raises(UserError, match=r"1,000 events.*model=newcomer.*model=\w+ would fit"):
        memory.check_model_memory(Newcomer, NoConfig(), train, CPU)


@pytest.mark.parametrize("overrides", [["model=ease"], ["model=blend", "model.members.ease={}"]])
def test_a_run_is_refused_before_any_fit(here, monkeypatch, overrides):
    lines = (f"u{user} " + " ".join(f"i{user}_{n}" for n in range(50)) for user in range(200))
    (here / "data.txt").write_text("\n".join(lines))
    monkeypatch.setattr(memory, "get_available_memory", lambda: GB // 2)
    monkeypatch.setattr(FitJob, "fit_and_tune", lambda *arguments: pytest.fail("a fit started"))
    with pytest.raises(UserError, match=r"1\.[12] GB.*data\.min_item_events.*item2vec would fit"):
        recframe.train("data.txt", overrides=["data=sequences", *overrides], quiet=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("poprec", {}), ("repeat", {}), ("trending", {"days": 0}), ("trending", {"days": 7})],
)
def test_the_baselines_allocate_no_array_of_events(monkeypatch, name, settings):
    monkeypatch.setattr(parallel, "CHUNK_SIZE", 1000)
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", 10_000)
    spec, random = registry.resolve("model", name, settings, "model."), np.random.default_rng(0)

    def measure_peak_bytes(user_count):
        train = Histories.from_lists(random.integers(2000, size=(user_count, 250)), 2000)
        times = np.arange(len(train.items)) * 10**9
        train = replace(train, times=times, dated=True, max_user_share=0.1)
        tracemalloc.start()
        try:
            spec.plugin.fit(spec.config, train, None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, small, large = map(measure_peak_bytes, (10, 1000, 2000))  # the first triggers lazy imports
    assert large - small < 1000 * 250  # under one byte for each added event
