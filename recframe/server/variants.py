"""The runs that a server answers from, and the routing of each request to one of them."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from recframe.abtesting.assignment import Definition, TrafficSplit
from recframe.data.ids import find_id_index, normalize_id
from recframe.errors import UserError, create_unknown_name_error
from recframe.runtime.terminal import log_notice
from recframe.server.compatibility import adapt_request, describe_differences
from recframe.server.reloading import ModelOrigin, ModelReloader
from recframe.server.schemas import ListRequest, RequestModel, SimilarRequest
from recframe.server.service import Result, Service, Sources
lazy from recframe.abtesting.exposures import ExposureLog
lazy from recframe.store.database import StoreDatabase


class Variants:
    """Without a `split`, there is one variant, `sources.run`, and its name is None."""

    def __init__(
        self,
        sources: Sources,
        split: TrafficSplit | None = None,
        database: StoreDatabase | None = None,
    ) -> None:
        self.database = database
        self.split, self.control = split, split.control if split else None
        runs = {v.name: v.run for v in split.variants} if split else {self.control: sources.run}
        self.reloaders: dict[str | None, ModelReloader] = {
            name: ModelReloader(replace(sources, run=run)) for name, run in runs.items()
        }
        # For each variant: "lists", "fallback_lists", "items" and "unknown_items".
        self.counts = {name: Counter[str]() for name in self.reloaders}
        self._lock = threading.Lock()
        is_experiment = split is not None and len(split.shares) > 1
        self.exposures = ExposureLog(database) if database and is_experiment else None
        self._experiment: Definition | None = None
        self._origins: dict[str, ModelOrigin] = {}
        self.resolve_experiment()
        for notice in describe_differences(self._get_services()):
            log_notice(notice)

    @property
    def service(self) -> Service:
        """The control's current service."""
        return self.reloaders[self.control].service

    @contextmanager
    def run_in_background(self, follow: bool) -> Iterator[None]:
        """Write exposures and, if `follow`, reload each variant when its sources change."""
        with ExitStack() as stack:
            if self.exposures:
                stack.enter_context(self.exposures.flush_in_background())
            for reloader in self.reloaders.values() if follow else ():
                stack.enter_context(reloader.poll_in_background())
            yield

    def resolve_experiment(self) -> Definition | None:
        """Return the experiment between the current models, if exposures are recorded."""
        if self.split is None or self.exposures is None:
            return None
        with self._lock:
            origins = {name: self.reloaders[name].origin for name in self.split.shares}
            if origins != self._origins:
                models = {name: (origin.name, origin.lineage) for name, origin in origins.items()}
                experiment = self.split.define_experiment(models)
                if self._experiment and experiment.id != self._experiment.id:
                    log_notice(
                        f"A variant was trained anew, so exposures now count in {experiment.id}, "
                        f"not {self._experiment.id}. --experiment NAME would keep them together."
                    )
                self.exposures.register(experiment, time.time_ns())
                self._experiment, self._origins = experiment, origins
            return self._experiment

    def describe(self) -> str:
        if self.split is None:
            return self.service.describe()
        return ", ".join(
            f"{name} ({share:.0%}: {self.reloaders[name].service.describe()})"
            for name, _, share in self.split.variants
        )

    def get_info(self) -> dict[str, Any]:
        variants: list[dict[str, Any]] = [
            {"name": name, "share": share, "control": name == self.control}
            | self.reloaders[name].service.get_info()
            for name, _, share in (self.split.variants if self.split else ())
        ]
        experiment = self.resolve_experiment()
        experiment_id = experiment.id if experiment else None
        info = self.service.get_info()
        for variant in variants:
            info["attributes"] = variant["attributes"] | info["attributes"]
        return info | {"variants": variants, "experiment": experiment_id}

    def process_batch(self, requests: Sequence[RequestModel]) -> list[Result]:
        """Return a result for each request, from the variant that it is routed to."""
        results: dict[int, Result] = {}
        batches: dict[str | None, dict[int, RequestModel]] = {}
        for index, request in enumerate(requests):
            try:
                batches.setdefault(self._select_variant(request), {})[index] = request
            except UserError as error:
                results[index] = error
        for name, batch in batches.items():
            results.update(zip(batch, self._process_as(name, list(batch.values())), strict=True))
        return [results[index] for index in range(len(requests))]

    def count_items(self, items: Sequence[str]) -> None:
        """Count the items of posted events, and those that each variant's model does not know."""
        for name in self.reloaders:
            self._update_counts(name, items)

    def _get_services(self) -> dict[str | None, Service]:
        return {name: reloader.service for name, reloader in self.reloaders.items()}

    def _is_outside_experiment(self, request: ListRequest) -> bool:
        """Return whether `request` needs item vectors, which a variant with users lacks."""
        if self.split is None or not isinstance(request, SimilarRequest) or request.together:
            return False
        return not all(self.reloaders[name].service.has_vectors for name in self.split.shares)

    def _is_exposure(self, request: ListRequest, result: Result) -> bool:
        if request.preview or request.variant is not None or self._is_outside_experiment(request):
            return False
        # Variants know different items, so leaving out failures would bias who enters each one.
        return not isinstance(result, Exception) or isinstance(request, SimilarRequest)

    def _select_variant(self, request: RequestModel) -> str | None:
        if not isinstance(request, ListRequest):
            return self.control
        if request.variant is None and self.split and self._is_outside_experiment(request):
            candidates = (n for n in self.split.shares if self.reloaders[n].service.has_vectors)
            return next(candidates, self.control)
        if request.variant is None:
            user = self.split and _get_user(request)
            return self.split.assign(user) if self.split and user else self.control
        if request.variant not in self.reloaders:
            raise create_unknown_name_error(
                "variant", request.variant, filter(None, self.reloaders)
            )
        return request.variant

    def _process_as(self, name: str | None, requests: list[RequestModel]) -> list[Result]:
        services = self._get_services()
        if self.split:
            requests = [
                adapt_request(request, services[name], services.values())
                if isinstance(request, ListRequest)
                else request
                for request in requests
            ]
        results = services[name].process_batch(requests)
        items: list[str] = []
        exposed_users: list[str] = []
        list_count = fallback_count = 0
        # One system call serves the batch, since each releases the GIL.
        request_ids = secrets.token_bytes(16 * len(requests)).hex(" ", 16).split()
        for request, result, request_id in zip(requests, results, request_ids, strict=True):
            if not isinstance(request, ListRequest):
                continue
            items += _list_items(request)
            if (
                self.exposures
                and self._is_exposure(request, result)
                and (user := _get_user(request))
            ):
                exposed_users.append(user)
            if isinstance(result, Exception):
                continue
            list_count += 1
            fallback_count += "fallback" in result
            if self.split or self.database:
                result |= {"variant": name, "request_id": request_id}
        if name and self.exposures and (experiment := self.resolve_experiment()):
            self.exposures.record(experiment.id, name, exposed_users, time.time_ns())
        self._update_counts(name, items, lists=list_count, fallback_lists=fallback_count)
        return results

    def _update_counts(self, name: str | None, item_ids: Sequence[str], **counts: int) -> None:
        indices = self.reloaders[name].service.recommender.catalogue.indices
        unknown_count = sum(
            item not in indices and find_id_index(indices, item.strip()) is None
            for item in item_ids
        )
        with self._lock:
            self.counts[name].update(counts, items=len(item_ids), unknown_items=unknown_count)


def _get_user(request: ListRequest) -> str:
    """Return the request's normalized user id, or "" if it has none."""
    return normalize_id((request.user or "").strip())


def _list_items(request: ListRequest) -> list[str]:
    """Return the items that the request asks the model to score from."""
    history = [*(request.history or ()), *(request.cart or ())]
    items = [event if isinstance(event, str) else event["item"] for event in history]
    return items + (request.query_items if isinstance(request, SimilarRequest) else [])
