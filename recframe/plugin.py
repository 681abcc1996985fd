"""The public plugin interface. A plugin imports from here and from `recframe.nn`."""

from typing import Any

from recframe.core.batch import Batch, Factors
from recframe.core.contracts import (
    Evaluator,
    InnerHoldout,
    Job,
    Model,
    NoConfig,
    Reader,
    ScorePart,
    Splitter,
    Trial,
)
from recframe.core.members import (
    estimate_member_memory,
    export_member_settings,
    member_arrays,
    rebuild_members,
    resolve_members,
    upgrade_members,
)
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.core.pairwise import PairwiseConfig
from recframe.core.pooling import QueryPooling
from recframe.core.registry import register
from recframe.core.repurchase import (
    REPURCHASE_FEATURES,
    Repurchases,
    fit_repurchase_model,
    predict_repurchases,
)
from recframe.core.schedule import ScheduleConfig
from recframe.core.segments import compute_segment_lifts, fit_segments
from recframe.core.shard import Shard
from recframe.core.splitting import (
    PeriodSplitter,
    compute_share,
    count_target_moments,
    select_last_targets,
)
from recframe.core.term_settings import (
    REPEAT_DAYS,
    TERM_WEIGHTS,
    TREND_DAYS,
    OptionalTerms,
    ScoreTerms,
    get_kind_grids,
)
from recframe.core.terms import EmbeddingModel, ModelWithTerms
from recframe.core.warm_start import WarmStart
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig, SplitConfig
from recframe.data.dataset import Dataset
from recframe.data.entities import Column, EntityTable
from recframe.data.histories import DAY, Histories
from recframe.data.log import Log, number
from recframe.data.mapped import allocate_array
from recframe.data.splits import Holdout, Part, Periods
from recframe.data.user_features import UserFeature, UserSchema
from recframe.errors import UserError, create_unknown_name_error
from recframe.evaluation.metrics import compute_accuracy
from recframe.ingest.config import EventsConfig, LinesConfig
from recframe.ingest.lines import read_lines
from recframe.settings import Grid, Identifier, Interval, override_default, setting
lazy from recframe.ingest import sources

__all__ = [
    "DAY",
    "REPEAT_DAYS",
    "REPURCHASE_FEATURES",
    "TERM_WEIGHTS",
    "TREND_DAYS",
    "Batch",
    "Catalogue",
    "Column",
    "DataConfig",
    "DataSize",
    "Dataset",
    "EmbeddingModel",
    "EntityTable",
    "Evaluator",
    "EventsConfig",
    "Factors",
    "Grid",
    "Histories",
    "Holdout",
    "Identifier",
    "InnerHoldout",
    "Interval",
    "Job",
    "LinesConfig",
    "Log",
    "MemoryEstimate",
    "Model",
    "ModelWithTerms",
    "NoConfig",
    "OptionalTerms",
    "PairwiseConfig",
    "Part",
    "PeriodSplitter",
    "Periods",
    "QueryPooling",
    "Reader",
    "Repurchases",
    "ScheduleConfig",
    "ScorePart",
    "ScoreTerms",
    "Shard",
    "SplitConfig",
    "Splitter",
    "Trial",
    "UserError",
    "UserFeature",
    "UserSchema",
    "WarmStart",
    "allocate_array",
    "compute_accuracy",
    "compute_segment_lifts",
    "compute_share",
    "count_target_moments",
    "create_unknown_name_error",
    "estimate_member_memory",
    "export_member_settings",
    "fit_repurchase_model",
    "fit_segments",
    "get_kind_grids",
    "member_arrays",
    "number",
    "override_default",
    "predict_repurchases",
    "read_lines",
    "read_table",
    "rebuild_members",
    "register",
    "resolve_members",
    "select_last_targets",
    "setting",
    "upgrade_members",
]


def read_table(config: EventsConfig, frame: Any = None, label: str = "frame") -> Log:
    """Read an event table, with column detection and all guards.

    Args:
        config: The reader's settings.
        frame: A pandas, Polars or Arrow frame to read instead of `config.path`.
        label: The name of `frame` in the summary and the results.

    Returns:
        All events.

    Raises:
        UserError: The table is missing, or appears to be misread.
    """
    return sources.read_table(config, frame, label=label)
