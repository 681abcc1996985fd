"""The user columns of a data set, from a user table or from the event table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data.catalogue import select_by_mask
from recframe.data.entities import Column, EntityTable
from recframe.data.histories import Chunk, Histories
from recframe.data.log import Log
from recframe.data.user_features import UserColumn, UserFeature, UserSchema


@dataclass(frozen=True)
class UserData:
    """Attribute values, before a fit has assigned codes to them.

    A column of the event table is kept for each event, so that a fit sees only its own rows.
    """

    feature_names: list[str] = field(default_factory=list)  # the others are only for slices
    by_user: dict[str, UserColumn] = field(default_factory=dict)
    by_event: dict[str, UserColumn] = field(default_factory=dict)

    @classmethod
    def from_log(
        cls, log: Log, feature_names: list[str], user_ids: list[str], log_rows: Any
    ) -> Self:
        """Return the columns for `user_ids`, and for the events at `log_rows` of `log`."""
        by_user = join_user_table(log.user_table, user_ids)
        by_event = {name: column.take(log_rows) for name, column in log.user_attributes.items()}
        names = [name for name in dict.fromkeys(feature_names) if name in by_user | by_event]
        return cls(names, by_user, by_event)

    def take(self, users: Any, events: Any) -> Self:
        """Select `users` and `events`, each of which is a mask or indices."""
        return replace(
            self,
            by_user={name: column.take(users) for name, column in self.by_user.items()},
            by_event={name: column.take(events) for name, column in self.by_event.items()},
        )

    def compute_user_columns(
        self, histories: Histories, is_known: NDArray[np.bool_] | None = None
    ) -> dict[str, UserColumn]:
        """Return every column with a row for each user.

        Args:
            histories: The data set's histories, none of which is empty.
            is_known: [events] The events whose values may be used; None: all. A user gets the
                latest such value.
        """

        def find_latest(indices: NDArray[np.int32], chunk: Chunk) -> NDArray[np.int32]:
            indices = indices[chunk.events]
            is_used = indices >= 0 if is_known is None else (indices >= 0) & is_known[chunk.events]
            positions = np.where(is_used, np.arange(len(indices)), -1)
            latest = np.maximum.reduceat(positions, chunk.histories.offsets[:-1])
            return np.append(indices, np.int32(-1))[latest]

        def reduce_column(column: UserColumn) -> UserColumn:
            parts = histories.map_chunks(lambda chunk: find_latest(column.indices, chunk))
            return column._replace(indices=np.concatenate(list(parts)))

        return self.by_user | {name: reduce_column(self.by_event[name]) for name in self.by_event}


def join_user_table(table: EntityTable | None, user_ids: list[str]) -> dict[str, UserColumn]:
    """Return the columns of `table`, with a row for each of `user_ids`."""
    if table is None:
        return {}
    rows = table.find_rows(user_ids)
    return {name: encode_column(column, rows) for name, column in table.columns.items()}


def list_all_users(log: Log) -> list[str]:
    """Return the users of the events, and then those that only the user table has."""
    if (table := log.user_table) is None:
        return log.user_ids
    is_new = np.ones(len(table) + 1, bool)  # the last entry takes the index -1
    is_new[table.find_rows(log.user_ids)] = False
    return log.user_ids + select_by_mask(table.ids, is_new[:-1])


def fit_user_schema(
    columns: Mapping[str, UserColumn], is_training_user: NDArray[np.bool_]
) -> UserSchema | None:
    """Return the schema of `columns`, or None if there are none."""
    features = [UserFeature.fit(name, columns[name].take(is_training_user)) for name in columns]
    return UserSchema(tuple(features)) if features else None


def attach_user_features(
    histories: Histories,
    schema: UserSchema | None,
    columns: Mapping[str, UserColumn],
    users: NDArray[np.integer[Any]],
) -> Histories:
    """Return `histories` with the codes of the rows `users` of `columns`, one for each history."""
    codes = schema.encode_users(columns, users) if schema else None
    return replace(histories, user_features=codes, user_schema=schema)


def encode_column(column: Column, rows: NDArray[np.int64]) -> UserColumn:
    """Dictionary-encode `rows` of a text or number column. The row -1 has a missing value."""
    if isinstance(column, np.ndarray):
        numbers, ranks = np.unique(column.astype(np.float64), return_inverse=True)
        indices = np.where(np.isfinite(column), ranks, -1).astype(np.int32)
        return UserColumn(np.append(indices, np.int32(-1))[rows], numbers)
    texts: list[Any] = list(filter(None, dict.fromkeys(column)))
    text_indices = {text: index for index, text in enumerate(texts)}
    indices = np.array([*(text_indices.get(text, -1) for text in column), -1], np.int32)
    return UserColumn(indices[rows], texts)
