"""Prometheus metrics for `/metrics`. No label contains text from a request."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from recframe.server.batching import Batcher
from recframe.server.variants import Variants

_LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_COUNTERS = {
    "lists": "Lists served.",
    "fallback_lists": "Lists of popular items, served because the model could not score the query.",
    "items": "Items named in queries and in posted events.",
    "unknown_items": "Items named in queries and in posted events that the model does not know.",
}


class Metrics(Collector):
    def __init__(self, variants: Variants, queues: Mapping[str, Batcher]) -> None:
        self.variants, self.queues = variants, queues
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        latency = Histogram(
            "recframe_request_seconds",
            "The time to answer a request.",
            ("path", "status"),
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.get_latency_histogram: Any = cache(latency.labels)
        self.batch_size = Histogram(
            "recframe_batch_size",
            "How many requests were answered together.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        switches = CounterMetricFamily(
            "recframe_switches", "Switches to a new model, log or item file.", labels=["result"]
        )
        reload_counts: Counter[str] = Counter()
        for reloader in self.variants.reloaders.values():
            reload_counts.update(reloader.reload_counts)
        for result, count in reload_counts.items():
            switches.add_metric([result], count)
        waiting = GaugeMetricFamily("recframe_waiting", "Requests in a queue.", labels=["queue"])
        for name, queue in self.queues.items():
            waiting.add_metric([name], len(queue.pending))
        yield from (switches, waiting, *self._collect_by_variant())

    def _collect_by_variant(self) -> Iterator[Metric]:
        """Without --variant the label is empty, which Prometheus treats as absent."""
        for key, description in _COUNTERS.items():
            counter = CounterMetricFamily(f"recframe_{key}", description, labels=["variant"])
            for name, counts in self.variants.counts.items():
                counter.add_metric([name or ""], counts[key])
            yield counter
        for key, total_key in (("fallback_lists", "lists"), ("unknown_items", "items")):
            description = f"recframe_{key}_total / recframe_{total_key}_total."
            ratio = GaugeMetricFamily(f"recframe_{key}_ratio", description, labels=["variant"])
            for name, counts in self.variants.counts.items():
                ratio.add_metric([name or ""], counts[key] / max(counts[total_key], 1))
            yield ratio
        description = "The time since the served model's training data was read."
        age = GaugeMetricFamily("recframe_model_age_seconds", description, labels=["variant"])
        for name, reloader in self.variants.reloaders.items():
            age.add_metric([name or ""], time.time() - reloader.origin.training_time)
        yield age

    def render(self) -> bytes:
        return generate_latest(self.registry)
