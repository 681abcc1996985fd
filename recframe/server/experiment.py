"""`GET /experiment`: the running experiment's report, computed off the event loop and cached."""

import asyncio
import time
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from recframe.errors import UserError
from recframe.server.responses import create_json_response
from recframe.server.variants import Variants
lazy from recframe.abtesting.analysis import ReportOptions, analyze_experiment
lazy from recframe.store.database import StoreDatabase

_CACHE_SECONDS = 10
_IDLE_RATIO = 10  # reports on a large store take at most about a tenth of the time


class ExperimentEndpoint:
    """Concurrent requests share one computation. A failure is not cached."""

    def __init__(self, variants: Variants) -> None:
        self.variants = variants
        self._lock = asyncio.Lock()
        self._reports: dict[str, dict[str, Any]] = {}  # by metric
        self._expiry_times: dict[str, float] = {}

    async def respond(self, request: Request) -> Response:
        if (experiment := self.variants.resolve_experiment()) is None:
            message = "There is no experiment. Start the server with --store and two of --variant."
            raise HTTPException(404, message)
        metric: Any = request.query_params.get("metric", ReportOptions.metric)
        options = ReportOptions(experiment.id, metric, control=self.variants.control)
        async with self._lock:
            start_time = time.monotonic()
            is_fresh = start_time < self._expiry_times.get(metric, start_time)
            if not is_fresh or self._reports[metric]["experiment"] != experiment.id:
                self._reports[metric] = await run_in_threadpool(self._compute_report, options)
                now = time.monotonic()
                lifetime = max(_CACHE_SECONDS, _IDLE_RATIO * (now - start_time))
                self._expiry_times[metric] = now + lifetime
            return create_json_response(self._reports[metric])

    def _compute_report(self, options: ReportOptions) -> dict[str, Any]:
        exposures = self.variants.exposures
        assert exposures is not None
        database = StoreDatabase(exposures.database.url, writable=False)
        try:
            exposures.flush()
            return analyze_experiment(database, options).to_dict()
        except UserError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        finally:
            database.engine.dispose()
