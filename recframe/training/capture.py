"""Replaying a module's training steps from CUDA graphs, and compiling them.

A step of small kernels takes the host longer to launch than the GPU to run. A graph launches all
of them with one call. Both are applied from outside, to the `compute_step` of a module that
declares `capturable`.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
lazy from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from recframe.runtime.terminal import log_notice
from recframe.training.config import TrainerConfig

type StepInput = Tensor | float | int
type StepFunction = Callable[..., Tensor]

_MIN_SECONDS_TO_REPAY_COMPILING = 90  # of the remaining steps
_UNTIMED_BATCH_COUNT = 2  # the first batches load kernels and are captured
_TIMING_SECONDS = 5  # the remaining time is not estimated from a shorter start of the fit


def can_capture(module: LightningModule, config: TrainerConfig, device: torch.device) -> bool:
    """Return whether the steps of `module` are replayed from CUDA graphs under `config`."""
    # These wait for the device or for other ranks within a step, or must observe each operation.
    needs_eager_steps = (
        config.is_distributed or config.deterministic or config.detect_anomaly or config.profiler
    )
    # Lightning implements these in its automatic optimisation, which a graph replaces.
    needs_lightning = module.automatic_optimization and (
        config.precision == "16-mixed"
        or config.gradient_clip_val
        or config.accumulate_grad_batches > 1
    )
    is_requested = config.cuda_graphs and device.type != "cpu"
    is_capturable = getattr(module, "capturable", False)
    return is_capturable and is_requested and not needs_eager_steps and not needs_lightning


@dataclass(eq=False)
class StepCapture(Callback):
    """Replaces `module.compute_step` with a `GraphedFunction` for the duration of a fit.

    Attributes:
        should_compile: None compiles the step once the rest of the fit would repay that.
    """

    should_compile: bool | None
    batch_count: int = 0

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.is_automatic = module.automatic_optimization
        module.automatic_optimization = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.compute_step = module.compute_step
        if any(optimizer.param_groups for optimizer in trainer.optimizers):
            self.should_compile = False  # an optimiser's step breaks Dynamo's graph
        self._replace_step(trainer, module, self.compute_step)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if self.should_compile is False:
            return
        if self.should_compile or self._repays_compiling(trainer, index):
            self.should_compile = False
            self._replace_step(trainer, module, _compile_function(self.compute_step))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Free the graphs now: if the garbage collector did so during a capture, that would fail.
        if isinstance(step := vars(module).pop("compute_step", None), GraphedFunction):
            step.graphs.clear()  # a traceback may keep `step` alive
        module.automatic_optimization = self.is_automatic

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _repays_compiling(self, trainer: Trainer, batch_index: int) -> bool:
        assert trainer.max_epochs is not None
        position = trainer.current_epoch + batch_index / trainer.num_training_batches  # in epochs
        self.batch_count += 1
        if self.batch_count <= _UNTIMED_BATCH_COUNT:
            self.start_time, self.start_position = time.monotonic(), position
            return False
        seconds = time.monotonic() - self.start_time
        seconds_left = seconds * (trainer.max_epochs - position) / (position - self.start_position)
        return seconds > _TIMING_SECONDS and seconds_left > _MIN_SECONDS_TO_REPAY_COMPILING

    def _replace_step(self, trainer: Trainer, module: Any, compute_step: StepFunction) -> None:
        optimizers = trainer.optimizers

        def run_step(*inputs: StepInput) -> Tensor:
            # torch requires this flag during a capture, and warns if it is set outside of one.
            _set_capturable(optimizers, torch.cuda.is_current_stream_capturing())
            loss = compute_step(*inputs)
            if self.is_automatic:
                with torch.autocast(loss.device.type, enabled=False):
                    loss.backward()
                    module.on_before_optimizer_step(optimizers[0])
                    optimizers[0].step()
                optimizers[0].zero_grad()
            _set_capturable(optimizers, False)
            return loss.detach()

        module.compute_step = GraphedFunction(
            run_step, module.device, lambda: getattr(module, "graph_version", 0)
        )


def _set_capturable(optimizers: list[torch.optim.Optimizer], is_capturable: bool) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["capturable"] = is_capturable


def _compile_function(function: StepFunction) -> StepFunction:
    """Return `function` compiled. It stays as it is if torch cannot compile it, as without `cc`."""
    current = torch.compile(function, fullgraph=True, dynamic=False)

    def call_compiled(*inputs: StepInput) -> Tensor:
        nonlocal current
        try:
            return current(*inputs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # nothing has run yet
            log_notice(f"The step is not compiled: {str(error).strip().partition('\n')[0]}")
            current = function
            return function(*inputs)

    return call_compiled


@dataclass
class _Graph:
    inputs: list[Tensor | int]  # the graph reads these addresses
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None


class GraphedFunction:
    """Calls `function` through one CUDA graph for each signature of its arguments.

    The signature consists of the tensors' shapes and the values of the ints. A float reaches
    `function` as a scalar tensor, so that it can change between replays. The first call with a
    signature runs eagerly, which initialises libraries and optimiser state. The second is captured.
    All graphs are discarded when `get_version()` changes.
    """

    def __init__(
        self, function: StepFunction, device: torch.device, get_version: Callable[[], int] = int
    ) -> None:
        self.function, self.device, self.get_version = function, device, get_version
        self.version = get_version()
        self.graphs: dict[Hashable, _Graph] = {}
        # The graphs can share memory, because no array of one is read after another has run.
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: StepInput) -> Tensor:
        if self.version != (version := self.get_version()):
            self.version, self.pool = version, torch.cuda.graph_pool_handle()
            self.graphs.clear()
        signature = tuple(map(_get_signature, inputs))
        if (entry := self.graphs.get(signature)) is None:
            entry = self.graphs[signature] = _Graph([self._allocate(value) for value in inputs])
            return self._run_eagerly(entry)
        for target, value in zip(entry.inputs, inputs, strict=True):
            if isinstance(target, Tensor):
                target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)
        if entry.graph is None:
            entry.graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self.device)
            # thread_local: other threads of the caller's program may go on using CUDA.
            with torch.cuda.graph(entry.graph, self.pool, stream, "thread_local"):
                entry.output = self.function(*entry.inputs)
        entry.graph.replay()
        assert entry.output is not None
        return entry.output.clone()

    def _allocate(self, value: StepInput) -> Tensor | int:
        if isinstance(value, float):
            return torch.full((), value, device=self.device)
        return value.clone() if isinstance(value, Tensor) else value

    def _run_eagerly(self, entry: _Graph) -> Tensor:
        """Run on the capture stream, since cuBLAS and autograd keep state for each stream."""
        stream, main_stream = _get_capture_stream(self.device), torch.cuda.current_stream()
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            output = self.function(*entry.inputs)
        main_stream.wait_stream(stream)
        return output.clone()


def _get_signature(value: StepInput) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape
    return float if isinstance(value, float) else value


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
