"""Grouping the keys of JSON records into columns, at the top level or in a nested list."""

from collections.abc import Callable, Iterable

from recframe.data.column_names import fold_column_name
from recframe.ingest.tables.engine import quote_literal

KeyGroups = dict[str, list[str]]  # column name -> the keys that spell it


def group_keys(
    keys: Iterable[str], record: str, matches_any_record: Callable[[str], bool]
) -> KeyGroups:
    """Make one column of keys such as `item` and `Item`, unless they differ within a record.

    Args:
        keys: The keys of all records.
        record: SQL for a record.
        matches_any_record: Returns whether an SQL condition holds for some record.
    """
    spellings: dict[str, list[str]] = {}
    for key in dict.fromkeys(filter(None, keys)):
        spellings.setdefault(fold_column_name(key) or key, []).append(key)
    groups: KeyGroups = {}
    for variants in spellings.values():
        values = ", ".join(build_value_sql(record, [key]) for key in variants)
        if len(variants) > 1 and matches_any_record(f"list_unique([{values}]) > 1"):
            groups |= {key: [key] for key in variants}
        else:
            groups[variants[0]] = variants
    return groups


def build_value_sql(record: str, keys: list[str]) -> str:
    """Build SQL for the text under the first of `keys` that has one, or null."""
    pointers = ("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
    values = (
        f"nullif(json_extract_string({record}, {quote_literal(path)}), '')" for path in pointers
    )
    return f"coalesce({', '.join(values)})"
