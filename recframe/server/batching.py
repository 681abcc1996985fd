"""A bounded queue whose pending requests are processed as one batch, off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException

from recframe.server.schemas import RequestModel
from recframe.server.service import Result

_ITERATIONS_PER_REQUEST = 3  # of the event loop, from a readable socket to `submit`


class Batcher:
    """There is no batching timer: a batch is what has arrived by the end of the previous one."""

    def __init__(
        self,
        process: Callable[[Sequence[RequestModel]], list[Result]],
        batch_size: int,
        capacity: int,
    ) -> None:
        self.process, self.batch_size, self.capacity = process, batch_size, capacity
        self.pending: list[tuple[RequestModel, asyncio.Future[Result]]] = []
        self._executor = ThreadPoolExecutor(1, "recframe-batches")
        self._task: asyncio.Task[None] | None = None

    async def submit(self, request: RequestModel) -> Result:
        if len(self.pending) >= self.capacity:
            message = f"The queue is full, at {self.capacity:,} requests. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.pending.append((request, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._process_pending())
        return await future

    async def _accept_arrived_requests(self) -> None:
        """Let the event loop parse what its sockets hold, since each batch has a fixed cost."""
        previous_count = 0
        while previous_count < len(self.pending) < self.batch_size:
            previous_count = len(self.pending)
            for _ in range(_ITERATIONS_PER_REQUEST):
                await asyncio.sleep(0)

    async def _process_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self.pending:
            await self._accept_arrived_requests()
            batch, self.pending = self.pending[: self.batch_size], self.pending[self.batch_size :]
            requests = [request for request, _ in batch]
            try:
                results = await loop.run_in_executor(self._executor, self.process, requests)
            except Exception as error:  # or the batch's clients would wait forever
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)
