"""Reading experiments from the store. The database reduces the events to a few rows per day."""

import json
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, case, func, or_, select

from recframe.abtesting.assignment import Definition
from recframe.data.histories import DAY
from recframe.store.schema import events, experiments, exposures

type Metric = Literal["clicks", "conversions"]
type EventTypes = Mapping[Metric, Collection[str | None]]  # None: events without a type


class StoredExperiment(NamedTuple):
    definition: Definition
    created: int
    last_active: int  # when it was created, or got its latest new user


class Cohort(NamedTuple):
    """The users of one variant who share both days. A day counts from 1970, in UTC."""

    variant: str
    entry_day: int
    success_day: int | None  # of the first event of the primary metric
    users: int
    successes: dict[Metric, int]  # the users with at least one event
    event_counts: dict[Metric, int]


def read_experiments(connection: Connection) -> list[StoredExperiment]:
    """Return every experiment, the most recently active first."""
    query = select(exposures.c.experiment, func.max(exposures.c.time))
    last_times = dict(connection.execute(query.group_by(exposures.c.experiment)).all())
    stored = []
    for text in connection.scalars(select(experiments.c.definition)):
        values = json.loads(text)
        created, definition = values.pop("created"), Definition(**values)
        last_active = max(created, last_times.get(definition.id, created))
        stored.append(StoredExperiment(definition, created, last_active))
    return sorted(stored, key=lambda experiment: experiment.last_active, reverse=True)


def read_event_types(connection: Connection, start_time: int) -> list[str | None]:
    query = select(events.c.event).where(events.c.time >= start_time).distinct()
    return sorted(connection.scalars(query), key=lambda name: name or "")


def read_cohorts(
    connection: Connection,
    experiment: str,
    event_types: EventTypes,
    metric: Metric,
    end_time: int,
    window: int | None,
) -> list[Cohort]:
    """Count each exposed user's events after their first exposure, up to `end_time`.

    With a `window`, only that much time counts for each user, who enters once it has passed.
    """
    entry_time = exposures.c.time + (window or 0)
    is_metric = {name: _match_types(types) for name, types in event_types.items()}
    is_outcome = and_(
        events.c.user_id == exposures.c.user_id,
        events.c.time > exposures.c.time,
        events.c.time <= (entry_time if window else end_time),
        func.coalesce(events.c.quantity, 1) >= 0,  # a negative quantity is a return
        or_(*is_metric.values()),
    )
    success_time = func.min(case((is_metric[metric], entry_time if window else events.c.time)))
    users = (
        select(
            func.min(exposures.c.variant).label("variant"),
            (func.min(entry_time) // DAY).label("entry_day"),
            (success_time // DAY).label("success_day"),
            *(func.count(case((is_match, 1))).label(name) for name, is_match in is_metric.items()),
        )
        .select_from(exposures.outerjoin(events, is_outcome))
        .where(exposures.c.experiment == experiment, entry_time <= end_time)
        .group_by(exposures.c.user_id)
        .subquery()
    )
    keys = users.c["variant", "entry_day", "success_day"]
    query = select(
        *keys,
        func.count().label("users"),
        *(func.count(case((users.c[name] > 0, 1))).label(f"{name}_users") for name in is_metric),
        *(func.sum(users.c[name]).label(name) for name in is_metric),
    )
    return [
        Cohort(
            row["variant"],
            row["entry_day"],
            row["success_day"],
            row["users"],
            {name: row[f"{name}_users"] for name in is_metric},
            {name: int(row[name]) for name in is_metric},
        )
        for row in connection.execute(query.group_by(*keys)).mappings()
    ]


def _match_types(types: Collection[str | None]) -> ColumnElement[bool]:
    is_named = events.c.event.in_([name for name in types if name is not None])
    # An outer join's missing row has no type either.
    is_untyped = events.c.event.is_(None) & events.c.time.is_not(None)
    return is_named | is_untyped if None in types else is_named
