"""In-memory migrations of a run's JSON files, so that other modules see only the current format.

Files on disk are never rewritten. A setting that was merely added needs no migration, because
`setting(before=...)` declares its value in older runs.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from recframe.errors import UserError

FORMAT = 3

type Document = dict[str, Any]

# Format 1 recorded no origins, and a user's plugin could not share a name with one of these.
_FORMAT_1_BUILTINS = {
    "model": {"blend", "cbow", "item2vec", "poprec", "repeat", "sasrec", "svd", "transitions"},
    "data": {"baskets", "demo", "events", "sequences"},
    "split": {"leave_last_out", "time"},
}


def check_format(saved_format: int, path: Path) -> None:
    if saved_format > FORMAT:
        raise UserError(
            f"{path} has format {saved_format}, which is newer than this version reads ({FORMAT}). "
            "Upgrade recframe."
        )


def migrate_record(record: Document, manifest_path: Path) -> None:
    """Migrate the content of run.json in place. `manifest_path` is the run's model.json."""
    saved_format = record.get("format", 2 if record.get("origins") else 1)
    if saved_format < 2:
        _migrate_record_1_to_2(record, _read_optional(manifest_path))
    if saved_format < 3:
        _migrate_record_2_to_3(record, _read_optional(manifest_path).get("events"))


def migrate_metrics(metrics: Document) -> None:
    """Migrate the content of metrics.json in place. Later formats have only added keys."""
    _add_defaults(metrics, validation_metric="ndcg@10", details={})  # added in format 2
    if "update" in metrics:
        _add_defaults(metrics["update"], gate=None)  # added in format 3


def migrate_model(manifest: Document, items: Document, record_path: Path | None) -> None:
    """Migrate model.json and items.json in place. `record_path` is the run's run.json, if any."""
    if manifest["format"] < 2:
        _migrate_model_1_to_2(manifest, items)
    if manifest["format"] < 3:
        _migrate_model_2_to_3(manifest, items, _read_optional(record_path) if record_path else {})


# Format 1 to 2


def _migrate_record_1_to_2(record: Document, manifest: Document) -> None:
    config, reader = record["config"], record["config"]["data"]
    record["origins"] = {
        group: _infer_origin(group, config[group]["plugin"]) for group in _FORMAT_1_BUILTINS
    }
    _add_member_origins(config["model"]["plugin"], config["model"])
    _add_defaults(record["data"], item_digest=None)
    if reader.get("ordered") is None:  # Format 1 inferred this by other rules.
        reader["ordered"] = manifest.get("ordered")
    if _is_file_reader(reader):
        reader["missing_by_role"] = {"user": ["NA", "NULL", "NaN", "\\N"], "item": []}


def _migrate_model_1_to_2(manifest: Document, items: Document) -> None:
    manifest["origin"] = _infer_origin("model", manifest["model"])
    manifest["events"] = {"ties": "file", "lacks_end": True}
    manifest["reader"] = None
    _add_member_origins(manifest["model"], manifest["config"])
    _add_defaults(items, columns={}, without_vector=[])


def _infer_origin(group: str, name: str) -> str:
    return "builtin" if name in _FORMAT_1_BUILTINS[group] else "user"


def _add_member_origins(model_name: str, settings: Document) -> None:
    for name, member in settings.get("members", {}).items() if model_name == "blend" else ():
        if member is not None:
            _add_defaults(member, plugin=f"{_infer_origin('model', name)}:{name}")


# Format 2 to 3


def _migrate_record_2_to_3(record: Document, events: Document | None) -> None:
    _migrate_reader_2_to_3(record["config"]["data"], events)
    _add_defaults(record["data"], date_order=None, end=None, read_at=None)


def _migrate_model_2_to_3(manifest: Document, items: Document, record: Document) -> None:
    if manifest["reader"]:
        _migrate_reader_2_to_3(manifest["reader"], manifest["events"])
    manifest["events"].pop("by_moments", None)  # always true in format 2
    manifest |= {"lacks_where": False, "run_columns_crc32": None, "unfitted_event_count": None}
    with suppress(KeyError, TypeError):  # The count stays unknown without an intact run.json.
        held_out_count = record["data"]["events"] - sum(items["counts"])
        manifest["unfitted_event_count"] = 0 if "updated" in record else held_out_count
    reader = record.get("config", {}).get("data") or manifest["reader"] or {}
    id_columns = [reader["item"]] if isinstance(reader.get("item"), str) else []
    _add_defaults(items, headings={}, id_headings=id_columns)


def _migrate_reader_2_to_3(settings: Document, events: Document | None) -> None:
    """Keep every event type, and the target types that the saved model inferred."""
    if _is_file_reader(settings):
        settings.pop("rules", None)
    settings |= {"returns": "keep", "rejections": []}
    if events and not settings.get("target"):
        names = [events["kind_names"][index] for index in events.get("target_kinds", [])]
        settings["target"] = names or None


def _is_file_reader(settings: Document) -> bool:
    """Return whether `settings` are those of a `FileConfig`, which a user's reader may also use."""
    return {"sep", "encoding"} <= settings.keys()


def _add_defaults(document: Document, **defaults: Any) -> None:
    document |= {key: value for key, value in defaults.items() if key not in document}


def _read_optional(path: Path) -> Document:
    """Return the JSON object in `path`, or an empty one. The file's own reader reports damage."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
