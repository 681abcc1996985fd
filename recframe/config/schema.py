"""The top-level settings of `train`, `evaluate` and `update`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from recframe.artifacts.run_directory import DEFAULT_LINK
from recframe.data.limits import MAX_K
from recframe.errors import UserError
from recframe.settings import setting
from recframe.training.config import ProbesConfig, TrainerConfig, ValidationConfig

GROUPS = {"model": "model", "data": "reader", "split": "splitter"}  # Hydra group -> plugin kind
# A run may come from someone else, so no `_target_` in its files may be instantiated. These groups
# always come from the current command.
EXTENSION_GROUPS = ("logger", "callbacks")
NO_EFFECT_ON_RESULTS = (
    "output",
    "resume",
    "link",
    "logger",
    "data.cache",
    "trainer.enable_progress_bar",
    "trainer.divergence",
)


@dataclass
class RunConfig:
    seed: int = setting(0, "Seed of the model's randomness.", at_least=0)
    output: str | None = setting(
        None, "Directory of the run or sweep; null: a new one in outputs/."
    )
    resume: str | None = setting(None, "Directory of an interrupted run to continue.")
    link: str | None = setting(
        DEFAULT_LINK, "A symbolic link to point at the finished run; null: none."
    )
    ks: list[int] = setting(
        [1, 5, 10, 15, 20, 25, 30], "List lengths to report metrics for.", at_least=1, at_most=MAX_K
    )
    evaluators: list[str] = setting(["accuracy"], "Evaluators to run.")
    evaluator: dict[str, dict[str, Any]] = setting(
        {}, "An evaluator's options: evaluator.NAME.KEY."
    )
    baselines: list[str] = setting([], "Models shown beside the results.")
    repeat_baselines: list[str] = setting(
        [], "More baselines, for data with event types or data.repeats=recommend."
    )
    time_baselines: list[str] = setting([], "More baselines, for a split by time.", before=[])
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    probes: ProbesConfig = field(default_factory=ProbesConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    logger: dict[str, dict[str, Any]] = setting({}, "Loggers: logger.NAME._target_ and arguments.")
    callbacks: dict[str, dict[str, Any]] = setting({}, "Lightning callbacks, given as loggers are.")

    def __post_init__(self) -> None:
        if not self.ks:
            raise UserError("ks needs at least one cut-off, such as ks=[10].")
        for group in EXTENSION_GROUPS:
            for name, arguments in getattr(self, group).items():
                if not isinstance(arguments.get("_target_"), str):
                    raise UserError(
                        f"{group}.{name} has no class. Choose a preset with {group}=NAME, or set "
                        f"{group}.{name}._target_=MODULE.CLASS."
                    )
        self.ks = sorted(set(self.ks))
        self.evaluators = list(dict.fromkeys(self.evaluators))


@dataclass
class EvaluateConfig:
    run: str | None = setting(None, "Directory of the finished run.")
    output: str | None = setting(None, "Directory for the results; null: a new one in outputs/.")
    ks: list[int] | None = setting(None, "List lengths to report metrics for; null: the run's.")
    evaluators: list[str] | None = setting(None, "Evaluators; null: the run's.")
    evaluator: dict[str, dict[str, Any]] = setting(
        {}, "An evaluator's options: evaluator.NAME.KEY."
    )
    data: dict[str, Any] = setting(
        {}, "data.path, the item and user files and queries, if the data has moved."
    )
    split: dict[str, Any] = setting(
        {},
        "split.test_from=DATE or auto tests on later events; split.test_path and "
        "split.valid_path name files that have moved.",
    )
    against: str | None = setting(None, "Another run, to test on the same later events.")
    logger: dict[str, dict[str, Any]] = setting({}, "Loggers, as in `train`; by default none.")
    accelerator: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "cpu, cuda, or auto: a GPU if the test is large enough to repay it."
    )

    def __post_init__(self) -> None:
        if not self.run:
            raise UserError("Say which run to evaluate, such as run=outputs/latest.")


@dataclass
class GateConfig:
    min_ratio: float = setting(
        0.5,
        "Fail if the earlier model's score on the new events is significantly below this fraction "
        "of its usual one; 0: do not test it.",
        at_least=0,
        at_most=1,
    )
    alpha: float = setting(0.01, "The significance level of that test.", above=0, at_most=1)
    min_window: float = setting(
        0.5,
        "Fail if both the log's duration and its rows fall below this fraction of their maxima, or "
        "the users with a value of a feature fall below this fraction of the earlier run's.",
        at_least=0,
        at_most=1,
    )


@dataclass
class UpdateConfig:
    run: str | None = setting(None, "Directory of the finished run to update.")
    data: dict[str, Any] = setting({}, "The files or queries, and how to read them, if new.")
    split: dict[str, Any] = setting({}, "split.test_path and split.valid_path, if they have moved.")
    output: str | None = setting(None, "Directory of the new run; null: a new one in outputs/.")
    link: str | None = setting(
        "auto",
        "A symbolic link to point at the new run; auto: `run` if that is a link, or else "
        "outputs/latest; null: none.",
    )
    shortfall: float = setting(
        0.02,
        "The fraction of earlier events that may be missing from the period that the log covers.",
        at_least=0,
        at_most=1,
    )
    gate: GateConfig = field(default_factory=GateConfig)
    logger: dict[str, dict[str, Any]] = setting({}, "Loggers, as in `train`; never the run's own.")
    callbacks: dict[str, dict[str, Any]] = setting({}, "Lightning callbacks, as in `train`.")
    accelerator: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "cpu, cuda, or auto: a GPU if there is one."
    )

    def __post_init__(self) -> None:
        if not self.run:
            raise UserError("Say which run to update, such as run=outputs/latest.")
