"""The settings that readers and splitters share."""

from dataclasses import asdict, dataclass
from typing import Literal

from recframe.settings import Identifier, setting

NONE = "none"  # as a column or separator setting: use none, even if one is detected

DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass
class Checks:
    """The guards against misread data. Each can be disabled separately."""

    header: bool = setting(True, "A first row that may be a header or a title.")
    columns: bool = setting(True, "A column that is empty, or does not hold what its role needs.")
    labels: bool = setting(True, "A column that marks some rows as not chosen.")
    layout: bool = setting(True, "Lines in another format, or with a field that is no item.")
    split_files: bool = setting(True, "A directory that holds both training and test files.")
    stray_times: bool = setting(True, "A few events dated far after all others.")
    features: bool = setting(True, "An item or user column with invalid numbers or vectors.")


@dataclass
class DataConfig:
    """The base of every reader's config. recframe applies these settings to the `Log`."""

    ordered: bool | None = setting(
        None, "Whether the order of a user's events matters; null: decided from the data."
    )
    ties: Literal["together", "file"] = setting(
        "together",
        "A user's events with equal times: together (never split), or file (in file order).",
    )
    repeats: Literal["drop", "recommend", "mask"] = setting(
        "drop",
        "Events with an item that the user had before: drop them, recommend such items again, "
        "or mask (learn from them, but never recommend such items).",
    )
    max_user_share: float | None = setting(
        0.1,
        "The share of an item's events or weight that one user may add in training, if that is "
        "more than heavy users usually have; null: no limit.",
        at_least=0,
        at_most=1,
        before=None,
    )
    returns: Literal["net", "drop", "keep"] = setting(
        "net",
        "Rows with a negative quantity or a refund's event type: net them against the user's "
        "earlier purchases, drop them, or keep them as events.",
        before="keep",
    )
    refunds: list[str] | None = setting(
        None, "The event types that mean a return; null: recognise them by name."
    )
    rejections: list[str] | None = setting(
        None, "Other event types that mean rejection, and are dropped; null: recognise them."
    )
    target: list[str] | None = setting(
        None, "The event types to predict; null: those that mean a purchase, or else all."
    )
    min_user_events: int = setting(0, "Drop users with fewer events.", at_least=0)
    min_item_events: int = setting(0, "Drop items with fewer events.", at_least=0)
    min_events_scope: Literal["fitted", "all"] = setting(
        "fitted",
        "The events that the minimums count under a time, sessions or given split: those of each "
        "fit, or all, held-out ones included.",
        before="all",
    )
    check: bool | Checks = setting(
        True,
        "Refuse data that seems to be misread; data.check.NAME=false switches off one guard.",
        before=False,
    )
    cache: bool = setting(
        True, "Keep the prepared events in the user's cache, so that later commands start at once."
    )
    item_file: Identifier | None = setting(
        None, "A table of items: names, categories, other columns."
    )
    item_query: str | None = setting(
        None, "An SQL query for the table of items, in the database of item_file or else of path."
    )
    item_table: Identifier | None = setting(None, "A table to read instead of item_query.")
    item_sheet: str | None = setting(None, "Which sheet of item_file to read.")
    item_column: Identifier | None = setting(
        None, "The column of item_file with the log's item ids; null: detect it.", before=None
    )
    model_columns: list[str] | None = setting(
        None, "Item columns to save in model/ besides names, categories and features.", before=None
    )
    name: Identifier | None = setting(None, "The column of item names; none: no names.")
    category: Identifier | None = setting(None, "The column of categories, with | between several.")
    features: list[str] | None = setting(
        None, "Item columns that models may learn from; null: name, category, brand, description."
    )
    encoder: Identifier | None = setting(
        None,
        "A sentence-transformers model, by name or directory, that turns item text into a feature.",
        before=None,
    )
    encoder_download: bool = setting(
        True, "Whether the encoder may be downloaded; always false in a saved run.", before=True
    )
    new_items: bool = setting(
        True, "Whether items of item_file without events may be recommended.", before=False
    )
    user_file: Identifier | None = setting(None, "A table with a row for each user.")
    user_query: str | None = setting(
        None, "An SQL query for the table of users, in the database of user_file or else of path."
    )
    user_table: Identifier | None = setting(None, "A table to read instead of user_query.")
    user_sheet: str | None = setting(None, "Which sheet of user_file to read.")
    user_column: Identifier | None = setting(
        None, "The column of user_file with the log's user ids; null: detect it."
    )
    user_features: list[str] | None = setting(
        None, "Columns of user_file, or of the events if constant for each user, to learn from."
    )
    user_segments: list[str] | None = setting(
        None, "Further user columns to read, only for evaluators; evaluator.slices.by adds its own."
    )

    @property
    def has_user_table(self) -> bool:
        return bool(self.user_file or self.user_query or self.user_table)

    @property
    def user_column_names(self) -> list[str]:
        """`user_features` and then `user_segments`, with one spelling of each name."""
        names: dict[str, str] = {}
        for name in (*(self.user_features or ()), *(self.user_segments or ())):
            names.setdefault(name.strip().casefold(), name)
        return list(names.values())

    @property
    def has_item_table(self) -> bool:
        return bool(self.item_file or self.item_query or self.item_table)

    @property
    def checks(self) -> Checks:
        """The guards that `check` enables."""
        if isinstance(self.check, Checks):
            return self.check
        return Checks(**dict.fromkeys(asdict(Checks()), self.check))


@dataclass
class SplitConfig:
    """The base of every splitter's config."""

    refit: bool = setting(True, "Fit again on training plus validation events before testing.")
    seed: int = setting(0, "Seed for shuffling unordered histories and sampling users.", at_least=0)
    users: int | Literal["all"] | None = setting(
        None, "Maximum users to evaluate; null: a sample if all would be slow.", at_least=1
    )
