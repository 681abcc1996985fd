"""The reader for a saved model's events: that of training, with the user's overrides."""

from collections.abc import Sequence
from typing import Any

from recframe.artifacts.saved_model import SavedModel
from recframe.core import registry
from recframe.core.registry import PluginSpec
from recframe.errors import UserError
from recframe.ingest.config import override_data_settings, strip_item_file
from recframe.runtime.terminal import log_notice
lazy from recframe.config.compose import ConfigComposer  # Hydra is slow to import

TABLE_READER = "events"  # the reader that a path alone selects
_PATH_SETTINGS = {"path", "item_file", "source"}
_USER_SETTINGS = [f"user_{key}" for key in ("file", "query", "table", "sheet", "column")]
_TRAINING_SETTINGS = {"repeats", "ordered", "ties", "min_user_events", "min_item_events"}


def resolve_reader(
    saved: SavedModel,
    recorded: dict[str, Any] | None,
    is_other_data: bool,
    overrides: Sequence[str],
) -> PluginSpec:
    """Return the reader. `recorded` is the run's `data` config, or None for a model without one."""
    changes, settings = _parse_overrides(overrides), recorded
    if settings is None and saved.reader:
        name = f"{registry.BUILTIN}:{saved.reader['plugin']}"
        upgraded = registry.find("reader", name).upgrade(saved.reader)
        settings = upgraded | {"plugin": name, "path": None}
    if settings is None and not changes:
        log_notice(
            "This model does not record how its data was read. If it was trained with settings "
            "such as data.user or data.where, add them."
        )
    recorded_plugin = settings and settings["plugin"].rpartition(":")[2]
    is_other_reader = changes.get("plugin", recorded_plugin) != recorded_plugin
    if settings is None or is_other_reader or (is_other_data and "path" not in settings):
        user_settings = (
            {key: settings[key] for key in _USER_SETTINGS if key in settings} if settings else {}
        )
        settings = {"plugin": TABLE_READER, "ties": saved.events.ties} | user_settings
    # `ordered` is not inferred again, since the new data may have only a few events.
    settings = strip_item_file(settings) | {"repeats": saved.repeats, "ordered": saved.ordered}
    if is_other_data and settings.get("merge_ids", True) is None:
        settings["merge_ids"] = True  # A run from before this setting still finds the merged ids.
    if is_other_data and (settings.get("user_query") or settings.get("user_table")):
        settings["user_file"] = settings.get("user_file") or (recorded or {}).get("path")
    settings = override_data_settings(settings, changes)
    settings["user_features"] = list(saved.user_schema.names) if saved.user_schema else None
    settings["user_segments"] = None
    return registry.resolve("reader", settings.pop("plugin"), settings, "data.")


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list: write overrides={overrides.split()}.")
    if not overrides:
        return {}
    settings = [
        f"data.plugin={text[5:]}" if text.startswith("data=") else text for text in overrides
    ]
    composer = ConfigComposer("update")  # accepts any `data` setting, and adds no defaults
    rewritten = composer.rewrite(settings)
    for key in (text.partition("=")[0] for text in settings):
        group, name, *_ = (*key.split("."), "")
        if group == "data" and name in _PATH_SETTINGS:
            raise UserError(f"{key} is not taken here. Name the file of events with --data.")
        if group != "data" or name in _TRAINING_SETTINGS:
            raise UserError(f"{key} is not taken here: only settings of how to read a file are.")
    return dict(composer.compose_values(rewritten)["data"])
