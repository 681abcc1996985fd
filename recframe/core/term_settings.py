"""The settings of the shared score terms, and their search grids."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from recframe.core.kind_groups import group_kinds
from recframe.data.histories import Histories
from recframe.errors import create_unknown_name_error
from recframe.settings import Grid, override_default, setting

_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0)
_SIGNED_WEIGHTS = (*(-weight for weight in _WEIGHTS[1:9]), *_WEIGHTS)
_REPEAT_START_WITH_ODDS = 0.5
_IF_NULL = "; null: chosen on validation."

TERM_WEIGHTS = ("popularity", "trend", "repeat", "repeat_odds", "segment")
NEW_USER_PREFIX = "new_user_"  # such settings are chosen on the validation users without a history
TREND_DAYS = Grid(14.0, (0.5, 1.0, 2.0, 4.0, 7.0, 30.0, 90.0, 365.0), needs_dates=True)
REPEAT_DAYS = Grid(120.0, (0.1, 1.0, 7.0, 30.0, 60.0, 240.0, 1000.0), needs_dates=True)
_KIND_WEIGHTS = Grid(1.0, (0.0, 0.03, 0.1, 0.25, 0.5, 2.0, 4.0, 8.0, 16.0))


@dataclass
class ScoreTerms:
    """The settings of a `ModelWithTerms`. With the weights at 0, only `base_score` counts."""

    popularity: float | None = setting(
        None,
        f"Weight of an item's overall popularity{_IF_NULL}",
        search=Grid(0.125, _SIGNED_WEIGHTS),
        before=0,
    )
    trend: float | None = setting(
        None,
        f"Weight of an item's recent popularity{_IF_NULL}",
        search=Grid(0.5, _WEIGHTS),
        before=0,
    )
    repeat: float | None = setting(
        None,
        f"Weight of having had the item before{_IF_NULL}",
        search=Grid(2.0, _WEIGHTS),
        before=0,
    )
    repeat_odds: float | None = setting(
        None,
        f"Weight of the odds of buying an item again in the next basket{_IF_NULL}",
        at_least=0,
        search=Grid(1.0, _WEIGHTS),
        before=0,
    )
    segment: float | None = setting(
        None,
        f"Weight of an item's lift in the user's data.user_features{_IF_NULL}",
        at_least=0,
        search=Grid(0.5, _WEIGHTS),
        before=0,
    )
    trend_days: float | None = setting(
        None,
        f"Half-life of trend, in days; 0: use the ends of histories instead{_IF_NULL}",
        at_least=0,
        search=TREND_DAYS,
        before=0,
    )
    repeat_days: float | None = setting(
        None,
        f"Half-life of repeat, in days; 0: no decay{_IF_NULL}",
        at_least=0,
        search=REPEAT_DAYS,
        before=0,
    )
    repeat_recency: float | None = setting(
        None,
        f"In repeat, an event also weighs (1 + age)^-repeat_recency{_IF_NULL}",
        at_least=0,
        search=Grid(0.0, (0.25, 0.5, 1.0, 1.5, 2.0), needs_order=True),
        before=0,
    )
    repeat_kinds: dict[str, float] = setting(
        {}, "In repeat, the weight of each event type; those left out are chosen on validation."
    )
    new_user_segment: float | None = setting(
        None,
        f"Without a history, the weight of that lift beside trend{_IF_NULL}",
        at_least=0,
        search=Grid(1.5, (0.125, 0.5, 1.0, 2.0, 3.0, 5.0)),
        before=0,
    )
    new_user_days: float | None = setting(
        None,
        f"Without a history, the half-life of trend, in days; 0: no decay{_IF_NULL}",
        at_least=0,
        search=Grid(7.0, (1.0, 3.0, 14.0, 30.0, 90.0, 365.0), needs_dates=True),
        before=0,
    )


@dataclass
class OptionalTerms(ScoreTerms):
    """`ScoreTerms` with three weights at 0 by default, so that a model matches its paper."""

    popularity: float | None = override_default(ScoreTerms, "popularity", 0.0)
    trend: float | None = override_default(ScoreTerms, "trend", 0.0)
    repeat: float | None = override_default(ScoreTerms, "repeat", 0.0)


def get_kind_grids(key: str, weights: Mapping[str, float], train: Histories) -> dict[str, Grid]:
    """Return the search grids for a setting that weights event types. A target type weighs 1.

    Args:
        key: The name of the setting.
        weights: The weights that the user has set, by event type.
        train: The training histories.

    Returns:
        A grid under `KEY.TYPE` for each other type. If there are many, those with similar
        conversion rates are in one `Grid.group`, so that the search does not grow with them.

    Raises:
        UserError: `weights` names an unknown event type.
    """
    for name in weights.keys() - set(train.kind_names):
        raise create_unknown_name_error(f"event type in model.{key}:", name, train.kind_names)
    kinds = [
        kind
        for kind, name in enumerate(train.kind_names)
        if name not in weights and kind not in train.target_kinds
    ]
    return {
        f"{key}.{train.kind_names[kind]}": replace(_KIND_WEIGHTS, group=f"{key}.{index}")
        for index, group in enumerate(group_kinds(kinds, train))
        for kind in group
    }


def restrict_term_grids(
    grids: dict[str, Grid], config: ScoreTerms, train: Histories, hide_seen: bool
) -> dict[str, Grid]:
    """Return `grids` with the starts that suit the data, and with 0 for the settings of each term
    that is disabled or cannot apply."""
    grids, has_other_kinds = dict(grids), len(train.target_kinds) < len(train.kind_names)
    if "repeat_odds" in grids and (hide_seen or not train.ordered):
        grids["repeat_odds"] = Grid(0.0)
    elif "repeat_odds" in grids and has_other_kinds:  # only `repeat` counts those events
        grids["repeat_odds"] = replace(grids["repeat_odds"], start=0.0)
    elif {"repeat", "repeat_odds"} <= grids.keys():  # the odds include the counts
        grids["repeat"] = replace(grids["repeat"], start=_REPEAT_START_WITH_ODDS)
    has_segments = train.user_schema is not None
    serves_new_users = config.new_user_segment
    if serves_new_users is None:
        serves_new_users = config.segment != 0
    is_disabled = {
        "trend": config.trend == 0 or not (train.ordered or train.dated),
        "repeat": config.repeat == 0 or (hide_seen and not has_other_kinds),
        "segment": not has_segments,
        NEW_USER_PREFIX: not (has_segments and serves_new_users),
    }
    prefixes = tuple(prefix for prefix, disabled in is_disabled.items() if disabled)
    return grids | {key: Grid(0.0) for key in grids if key.startswith(prefixes)}
