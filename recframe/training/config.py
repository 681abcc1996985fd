"""The training settings that are independent of the model."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from recframe.data.limits import MAX_K
from recframe.errors import UserError
from recframe.evaluation.metrics import DEFAULT_METRIC, METRICS
from recframe.settings import setting

# For each of these settings: the supported values, and why Lightning's others are not.
_SUPPORTED_VALUES = {
    "strategy": (
        ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false"),
        "recframe starts the ranks itself, and validates the whole model on each after every "
        "epoch, so a strategy can neither spawn processes nor shard parameters",
    ),
    "precision": (
        ("32-true", "32", "16-mixed", "bf16-mixed"),
        "weights are validated, saved and ranked in float32",
    ),
}


@dataclass
class TrainerConfig:
    """The arguments of Lightning's Trainer that recframe leaves to users, and a few of its own."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = setting("auto", "auto: a GPU if any.")
    devices: int | list[int] = setting(1, "How many devices, or [which].", at_least=0)
    num_nodes: int = setting(1, "Machines, under trainer=ddp.", at_least=1)
    strategy: str = setting("auto", "ddp or a variant of it: one model on several processes.")
    exchange_every: float = setting(
        16.0,
        "Under DDP, about the most events per item that a process of item2vec or cbow learns from "
        "before all merge their vectors.",
        above=0,
    )
    precision: str = setting("32-true", "16-mixed or bf16-mixed, for models that use autograd.")
    cuda_graphs: bool = setting(False, "On a GPU, replay training steps from CUDA graphs.")
    compile: bool | None = setting(None, "Compile those steps; null: if the fit takes minutes.")
    max_epochs: int | None = setting(None, "Overrides model.epochs.", at_least=1)
    min_epochs: int = setting(0, "Epochs before early stopping may act.", at_least=0)
    max_steps: int = setting(-1, "Stop after this many steps; -1: no limit.", at_least=-1)
    max_time: str | None = setting(None, "Stop a fit after DD:HH:MM:SS.")
    limit_train_batches: int | float | None = setting(
        None, "Steps, or fraction, of an epoch.", above=0
    )
    accumulate_grad_batches: int = setting(1, "Batches per optimiser step.", at_least=1)
    gradient_clip_val: float | None = setting(None, "Clip gradients to this.", above=0)
    gradient_clip_algorithm: Literal["norm", "value"] | None = setting(None, "How to clip.")
    deterministic: bool | None = setting(None, "Only deterministic GPU algorithms.")
    benchmark: bool | None = setting(None, "Let cuDNN time its algorithms.")
    detect_anomaly: bool = setting(False, "Find the operation behind a NaN gradient.")
    sync_batchnorm: bool = setting(False, "Share batch norm statistics under DDP.")
    profiler: Literal["simple", "advanced", "pytorch"] | None = setting(None, "Profile training.")
    divergence: float | None = setting(
        3.0, "Stop once the loss is this many times its first value; null: only at NaN.", above=1
    )
    log_every_n_steps: int = setting(10, "Steps per point of the loss curve.", at_least=1)
    enable_progress_bar: bool = setting(True, "Show progress while training.")
    enable_checkpointing: bool = setting(True, "Save between epochs, for resume.")

    def __post_init__(self) -> None:
        for name, (choices, cause) in _SUPPORTED_VALUES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(
                    f"trainer.{name}={value} is not supported: {cause}.\n"
                    f"Choices: {', '.join(choices)}."
                )
        if self.max_time and not re.fullmatch(r"\d+:\d+:\d+:\d+", self.max_time):
            raise UserError(f"trainer.max_time is DD:HH:MM:SS, not {self.max_time!r}.")
        if self.process_count < 1:
            raise UserError(
                f"trainer.devices is a count such as 1 or a list such as [0], not {self.devices}."
            )
        if self.process_count > 1 and not self.is_distributed:
            raise UserError(
                "One model on several devices needs trainer=ddp. To keep several GPUs busy with "
                "a job each, run a sweep with -m."
            )

    @property
    def process_count(self) -> int:
        per_node = len(self.devices) if isinstance(self.devices, list) else self.devices
        return per_node * self.num_nodes

    @property
    def is_distributed(self) -> bool:
        return self.strategy != "auto"

    @property
    def is_mixed_precision(self) -> bool:
        return self.precision.endswith("-mixed")

    def to_single_process(self) -> Self:
        """Return the same settings for one process, on the first device."""
        devices = self.devices[:1] if isinstance(self.devices, list) else 1
        return replace(self, strategy="auto", devices=devices, num_nodes=1)


@dataclass
class ValidationConfig:
    metric: str = setting(DEFAULT_METRIC, "What every choice is made on, such as recall@20.")
    users: int | None = setting(
        None, "Maximum users to validate on while fitting; null: fewer with more items.", at_least=1
    )
    patience: int | None = setting(
        None,
        "Stop after this many epochs without a new best; null: 5, but sasrec and hstu first finish "
        "their learning-rate schedule.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        match = re.fullmatch(rf"({'|'.join(METRICS)})@([1-9][0-9]{{0,8}})", self.metric.lower())
        if not match or int(match[2]) > MAX_K:
            raise UserError(
                f"validation.metric must be one of {', '.join(METRICS)}, then @ and a cut-off up "
                f"to {MAX_K:,}, as in recall@20; not {self.metric!r}."
            )
        self.metric = match[0]

    def get_sample_size(self, item_count: int) -> int:
        return self.users or min(max(100_000_000 // item_count, 2000), 10_000)


@dataclass
class ProbesConfig:
    items: list[str] = setting([], "Ids or names to probe; by default some frequent items.")
    count: int = setting(16, "How many items to draw; 0 turns probes off.", at_least=0)
    pool: int = setting(500, "Draw them from this many most frequent items.", at_least=1)
    k: int = setting(8, "Neighbours shown for each.", at_least=1, at_most=100)
    every: int = setting(1, "Epochs between probes.", at_least=1)
