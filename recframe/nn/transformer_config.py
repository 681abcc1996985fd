"""The settings of sasrec and hstu, and their defaults, which depend on the data."""
# ruff: noqa: RUF009 (`_declare_derived` returns a field)

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from recframe.core.memory import DataSize
from recframe.errors import UserError
from recframe.nn.sequence_model import SequenceConfig
from recframe.settings import setting

# A derived setting is None only until `resolve_defaults`, which precedes every use of it.
if TYPE_CHECKING:
    DerivedInt = int
    DerivedFloat = float
else:
    DerivedInt, DerivedFloat = int | None, float | None

_IF_NULL = "; null: derived from the data."
_MIN_MEAN_LENGTH_FOR_GATED = 20  # events in a history
_SPARSE_EVENTS_PER_ITEM, _DENSE_EVENTS_PER_ITEM = 15, 200
_MIN_EVENTS_FOR_TWO_LAYERS = 200_000
_MAX_ITEMS_FOR_ADAMW = 20_000  # each of its steps updates the whole table
_EVENTS_PER_BATCH_UNIT = 4_000_000  # a step has 1,024 events for each such part of the log
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30

_STANDARD_DEFAULTS: dict[str, Any] = {
    "dim": 128,
    "layers": 1,
    "window": 50,
    "dropout": 0.5,
    "tie": 0.3,
    "shortcut": 0.5,
    "lookahead": 0.0,
    "temperature": 0.11,
    "negatives": 512,
    "item_optimizer": "adagrad",
    "lr": 0.002,
    "weight_decay": 0.0,
    "warmup": 0.0,
    "batch": 2048,
    "epochs": 6,
}


def _declare_derived(meaning: str, *choices: float, **options: Any) -> Any:
    """Declare a derived setting. `tune` tries `choices`, and null so as to try the default."""
    search = [None, *choices] if choices else None
    return setting(None, f"{meaning}{_IF_NULL}", search=search, **options)


@dataclass
class TransformerConfig(SequenceConfig):
    epochs: DerivedInt = _declare_derived("Maximum epochs; validation may select fewer", at_least=1)
    window: DerivedInt = _declare_derived(
        "Number of a history's last items to use", at_least=1, at_most=2048
    )
    batch: DerivedInt = _declare_derived("Events per step, over all devices", at_least=1)
    layer_type: Literal["standard", "gated"] | None = _declare_derived(
        "standard, or gated for long histories. The other defaults follow it", before="standard"
    )
    dim: DerivedInt = _declare_derived("Embedding size and layer width", 64, 128, 192, at_least=1)
    layers: DerivedInt = _declare_derived("Transformer layers", 1, 2, at_least=1)
    heads: int = setting(2, "Attention heads; must divide dim.", at_least=1, divides="dim")
    dropout: DerivedFloat = _declare_derived(
        "Dropout rate", 0.1, 0.2, 0.35, 0.5, 0.6, at_least=0, at_most=0.95
    )
    tie: DerivedFloat = _declare_derived(
        "Fraction of each item table that is added to the other; 1: a single table",
        *(0.1, 0.3, 0.6, 1.0),
        at_least=0,
        at_most=1,
        before=1.0,
    )
    shortcut: DerivedFloat = _declare_derived(
        "Weight of the history's recency-weighted mean in the query",
        *(0.0, 0.25, 0.5, 0.7),
        at_least=0,
        at_most=0.95,
        before=0.0,
    )
    lookahead: DerivedFloat = _declare_derived(
        "Probability that a target is one of the three events after the next",
        *(0.0, 0.2, 0.4),
        at_least=0,
        at_most=1,
        before=0.0,
    )
    temperature: DerivedFloat = _declare_derived(
        "Cosines are divided by this", 0.05, 0.07, 0.1, 0.14, 0.2, at_least=0.01
    )
    negatives: DerivedInt = _declare_derived(
        "Uniform negatives, shared by a step; at most all items", at_least=1
    )
    mask_seen: bool = setting(
        True,
        "Remove a history's earlier items from the softmax, if lists exclude them too.",
        before=False,
    )
    lr: DerivedFloat = _declare_derived("Peak learning rate of AdamW", 0.001, 0.003, 0.01, above=0)
    weight_decay: DerivedFloat = _declare_derived("AdamW's weight decay", at_least=0, before=0.0)
    warmup: DerivedFloat = _declare_derived(
        "Fraction of the schedule in which the rates rise", at_least=0, at_most=1, before=0.0
    )
    item_optimizer: Literal["adamw", "adagrad"] | None = _declare_derived(
        "Of item vectors: adamw, or adagrad, whose cost is independent of the catalogue",
        before="adagrad",
    )
    item_lr: DerivedFloat = _declare_derived(
        "Peak Adagrad rate of item vectors; it implies item_optimizer=adagrad",
        *(0.04, 0.08, 0.16, 0.3),
        above=0,
        before=0.12,
    )

    def resolve_defaults(self, size: DataSize) -> Self:
        """Return a copy in which each null training setting has its value for data of `size`.

        Raises:
            UserError: `heads` does not divide the derived `dim`.
        """
        is_long = size.event_count >= _MIN_MEAN_LENGTH_FOR_GATED * size.user_count
        layer_type = self.layer_type or ("gated" if is_long else "standard")
        defaults = _derive_gated_defaults(size) if layer_type == "gated" else _STANDARD_DEFAULTS
        defaults = defaults | {"layer_type": layer_type, "item_lr": 0.12}
        if self.item_lr:
            defaults["item_optimizer"] = "adagrad"
        values = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        config = replace(self, **values)
        if config.dim % config.heads:
            raise UserError(f"model.heads={config.heads} must divide model.dim={config.dim}.")
        return config.resolve_schedule()


def _derive_gated_defaults(size: DataSize) -> dict[str, Any]:
    """Regularisation falls with the logarithm of the events per item, between two fixed points."""
    events_per_item = size.event_count / max(size.item_count, 1)
    density = math.log(max(events_per_item / _SPARSE_EVENTS_PER_ITEM, 1))
    density = min(density / math.log(_DENSE_EVENTS_PER_ITEM / _SPARSE_EVENTS_PER_ITEM), 1)
    is_dense = density > 0.5
    epochs = 12 * (1e6 / max(size.event_count, 1)) ** 0.3

    def interpolate_value(sparse_value: float, dense_value: float) -> float:
        return round(sparse_value + density * (dense_value - sparse_value), 2)

    return {
        "dim": 64 if is_dense else 128,
        "layers": 2 if is_dense and size.event_count >= _MIN_EVENTS_FOR_TWO_LAYERS else 1,
        "window": 64,
        "dropout": interpolate_value(0.6, 0.1),
        "tie": 1.0,
        "shortcut": interpolate_value(0.7, 0.2),
        "lookahead": interpolate_value(0.3, 0.0),
        "temperature": interpolate_value(0.13, 0.07),
        "negatives": 4096 if is_dense else 1024,
        "item_optimizer": "adamw" if size.item_count <= _MAX_ITEMS_FOR_ADAMW else "adagrad",
        "lr": 0.01,
        "weight_decay": 0.1,
        "warmup": 0.03,
        "batch": 1024 * min(math.ceil(size.event_count / _EVENTS_PER_BATCH_UNIT), 8),
        "epochs": min(max(round(epochs), _MIN_EPOCHS), _MAX_EPOCHS),
    }
