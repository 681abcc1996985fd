"""The `model/` directory: safetensors and JSON files with all that is needed to recommend.

Users share this directory, so item columns that the model does not need are saved beside it.
"""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from recframe.artifacts.atomic import write_atomically
from recframe.artifacts.migrations import FORMAT, check_format, migrate_model
from recframe.artifacts.run_directory import RunDirectory
from recframe.core import registry
from recframe.core.contracts import Model
from recframe.data.catalogue import Catalogue, Column
from recframe.data.column_names import infer_column_role, is_order_column
from recframe.data.histories import Histories
from recframe.data.user_features import UserSchema
from recframe.errors import UserError
from recframe.ingest.config import strip_locations
from recframe.settings import build_config, export_settings

_PERSONAL_COLUMN = re.compile(
    r"(?i).*(mail|phone|address|customer|user|buyer|client|member|account|login|company"
    r"|(first|last|full|sur|billing|shipping)[\W_]?name).*|name|ip"
)


@dataclass(frozen=True)
class EventFormat:
    """The properties of the training events, which determine how later histories are read."""

    end: int | None = None  # the time of the last fitted event, if events have times
    lacks_end: bool = False  # `end` was not recorded, although the events may have times
    dated: bool = False
    aged_from_end: bool = False  # of the data; otherwise from each history's last event
    kind_names: Sequence[str] = ()
    target_kinds: Sequence[int] = ()
    weighted: bool = False
    ties: str = "together"
    returns: str = "keep"  # data.returns, data.refunds and data.rejections
    refunds: Sequence[str] | None = None
    rejections: Sequence[str] | None = None


@dataclass(frozen=True)
class SavedModel:
    model: Model[Any]
    catalogue: Catalogue
    counts: NDArray[np.int64]  # [items] training events
    user_ids: list[str] | None  # only for a model with per-user weights
    ordered: bool
    repeats: str  # data.repeats, which also applies to later histories
    synthetic: bool
    events: EventFormat = EventFormat()
    popularity: NDArray[Any] | None = None  # [items] recent counts, if the data has dates
    learnt: NDArray[np.bool_] | None = None  # [items] whether each has a vector; None: all do
    idle_days: NDArray[np.float64] | None = None  # [items] see `Histories.compute_idle_days`
    reader: dict[str, Any] | None = None  # a built-in reader's settings, without locations
    unfitted_event_count: int | None = None  # held out or unused; None: unknown
    lacks_run_columns: bool = False  # loaded without the item columns that are saved in its run
    lacks_where: bool = False  # `reader` omits data.where, which may identify users
    run: RunDirectory | None = None  # the one that it was loaded from
    digest: str | None = None  # of the loaded manifest, which has the config and every checksum
    user_schema: UserSchema | None = None  # with data.user_features

    @property
    def hide_seen(self) -> bool:
        return self.repeats != "recommend"

    @property
    def fallback(self) -> NDArray[Any]:
        """[items] The scores for a history that the model cannot score."""
        return self.counts if self.popularity is None else self.popularity

    def apply_event_format(self, histories: Histories) -> Histories:
        """Return `histories` with ties represented as they were in training."""
        return histories.separate_ties() if self.events.ties == "file" else histories

    def save(self, directory: Path) -> None:
        """Write the item columns that stay in the enclosing run, and then `directory`."""
        model_keys = {*self.catalogue.get_feature_keys(), *self.catalogue.model_keys}
        columns = self.catalogue.columns
        run_columns_checksum = None
        if run_columns := {key: columns[key] for key in columns if key not in model_keys}:
            with write_atomically(RunDirectory(directory.parent).item_columns) as temporary_path:
                _write_run_columns(run_columns, temporary_path)
                run_columns_checksum = _compute_checksum(temporary_path)
        lists, arrays = _split_columns({key: columns[key] for key in columns if key in model_keys})
        lacks_where = self.reader is not None and _may_identify_users(self.reader)
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            _write_tensors(self.model.weights, temporary_path / "weights.safetensors")
            (temporary_path / "items.json").write_text(json.dumps(self._export_items(lists)))
            if arrays:
                _write_tensors(arrays, temporary_path / "items.safetensors")
            if self.user_ids is not None:
                (temporary_path / "users.json").write_text(json.dumps(self.user_ids))
            files = sorted(temporary_path.iterdir())
            manifest = {
                "format": FORMAT,
                "model": self.model.name,
                "origin": self.model.origin,
                "config": export_settings(self.model.config),
                "ordered": self.ordered,
                "repeats": self.repeats,
                "synthetic": self.synthetic,
                "events": asdict(self.events),
                "user_schema": self.user_schema and asdict(self.user_schema),
                "reader": {**(self.reader or {}), "where": None} if lacks_where else self.reader,
                "lacks_where": lacks_where or self.lacks_where,
                "unfitted_event_count": self.unfitted_event_count,
                "run_columns_crc32": run_columns_checksum,
                "crc32": {file.name: _compute_checksum(file) for file in files},
            }
            (temporary_path / "model.json").write_text(json.dumps(manifest, indent=2))

    def _export_items(self, columns: dict[str, Any]) -> dict[str, Any]:
        catalogue = self.catalogue
        items = {
            "ids": catalogue.ids,
            "names": catalogue.names,
            "categories": catalogue.categories,
            "columns": columns,
            "headings": catalogue.source_columns,
            "feature_keys": catalogue.feature_keys,
            "model_keys": catalogue.model_keys,
            "id_headings": catalogue.id_columns,
            "counts": self.counts.tolist(),
            "without_vector": [] if self.learnt is None else np.flatnonzero(~self.learnt).tolist(),
        }
        if self.popularity is not None:
            items["best_sellers"] = self.popularity.tolist()
        if self.idle_days is not None:
            idle_days = self.idle_days.tolist()
            items["idle_days"] = [None if math.isnan(days) else days for days in idle_days]
        return items

    @classmethod
    def load(
        cls,
        directory: Path,
        device: torch.device | str = "cpu",
        mapped: bool = False,
        in_run: bool = True,
    ) -> Self:
        """Load the model in `directory`, of any released format.

        Args:
            mapped: Memory-map the weights. Use it only in short-lived processes, which would
                crash if the file were overwritten.
            in_run: Also load the item columns that are saved beside `directory`.
        """
        if not (directory / "model.json").is_file():
            raise UserError(f"There is no saved model in {directory}.")
        run = RunDirectory(directory.parent)
        try:
            manifest_bytes = (directory / "model.json").read_bytes()
            manifest = json.loads(manifest_bytes)
            check_format(manifest["format"], directory)
            weights, items, user_ids = _read_files(directory, manifest["crc32"], mapped)
            migrate_model(manifest, items, run.record if in_run else None)
            plugin = registry.find("model", f"{manifest['origin']}:{manifest['model']}")
            config = build_config(plugin.schema, plugin.upgrade(manifest["config"]), "model.")
            names = "ordered", "repeats", "synthetic", "lacks_where", "unfitted_event_count"
            fields = {name: manifest[name] for name in names}
            fields["digest"] = hashlib.sha256(manifest_bytes).hexdigest()
            fields["run"] = run if in_run and run.is_run else None
            fields["events"] = EventFormat(**manifest["events"])
            if schema := manifest.get("user_schema"):
                fields["user_schema"] = UserSchema.from_json(schema)
            if (checksum := manifest["run_columns_crc32"]) is not None:
                if in_run and run.item_columns.exists():
                    items["columns"] |= _read_run_columns(run.item_columns, checksum)
                else:
                    fields["lacks_run_columns"] = True
            if reader := manifest["reader"]:  # An untrusted manifest must not select local files.
                fields["reader"] = strip_locations(reader) | {"plugin": reader["plugin"]}
            fields |= _import_items(items)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The model in {directory} is damaged: {error}. Restore it, or train again."
            ) from error
        # Torch's own copies are aligned for its kernels. Each original is freed before the next.
        weights = {name: weights.pop(name).to(device, copy=not mapped) for name in list(weights)}
        return cls(plugin(config, weights), user_ids=user_ids, **fields)


def _read_files(
    directory: Path, checksums: Mapping[str, int], mapped: bool
) -> tuple[dict[str, torch.Tensor], dict[str, Any], list[str] | None]:
    """Return the weights, the items and the user ids, after verifying their checksums."""

    def verify(name: str) -> Path:
        return _verify_checksum(directory / name, checksums[name])

    backend = "mmap" if mapped else "pread"
    weights = safetensors.torch.load_file(verify("weights.safetensors"), backend=backend)
    items = json.loads(verify("items.json").read_bytes())
    if "items.safetensors" in checksums:
        arrays = safetensors.torch.load_file(verify("items.safetensors"))
        items["columns"] = _join_columns(items["columns"], arrays)
    user_ids = json.loads(verify("users.json").read_bytes()) if "users.json" in checksums else None
    return weights, items, user_ids


def _import_items(items: dict[str, Any]) -> dict[str, Any]:
    """Return the per-item fields of `SavedModel`. This inverts `SavedModel._export_items`."""
    counts = np.array(items.pop("counts"), np.int64)
    fields: dict[str, Any] = {"counts": counts, "learnt": np.ones(len(counts), bool)}
    fields["learnt"][items.pop("without_vector")] = False
    if "best_sellers" in items:
        fields["popularity"] = np.array(items.pop("best_sellers"), np.float32)
    if "idle_days" in items:
        fields["idle_days"] = np.array(items.pop("idle_days"), np.float64)  # null becomes NaN
    source_columns, id_columns = items.pop("headings"), items.pop("id_headings")
    fields["catalogue"] = Catalogue(**items, source_columns=source_columns, id_columns=id_columns)
    return fields


def _may_identify_users(reader: Mapping[str, Any]) -> bool:
    """Return whether data.where compares a column about users with a literal, such as an email."""
    where, user_column = reader.get("where") or "", str(reader.get("user")).casefold()
    is_personal = has_literal = False  # within the current clause
    for token in re.findall(r""""[^"]*"|'[^']*'|\w+""", where.casefold()):
        name = token.strip('"')
        if token in ("and", "or"):
            is_personal = has_literal = False
        elif token[0] == "'" or token[0].isdecimal():
            has_literal |= token not in ("''", "0")
        elif (
            name == user_column
            or infer_column_role(name) == "user"
            or _PERSONAL_COLUMN.fullmatch(name)
        ):
            is_personal |= not is_order_column(name)
        if (is_personal and has_literal) or "@" in token:
            return True
    return False


def _split_columns(columns: Mapping[str, Column]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the columns for JSON, with null for each array, and the arrays by their index."""
    lists = {key: column if isinstance(column, list) else None for key, column in columns.items()}
    arrays = {
        str(index): torch.as_tensor(column).contiguous()
        for index, column in enumerate(columns.values())
        if not isinstance(column, list)
    }
    return lists, arrays


def _join_columns(lists: dict[str, Any], arrays: Mapping[str, torch.Tensor]) -> dict[str, Column]:
    keys = list(lists)
    return lists | {keys[int(index)]: array.numpy().copy() for index, array in arrays.items()}


def _write_run_columns(columns: Mapping[str, Column], path: Path) -> None:
    """Store the JSON part as a byte tensor, so that one rename replaces all columns."""
    lists, arrays = _split_columns(columns)
    encoded = torch.frombuffer(bytearray(json.dumps(lists).encode()), dtype=torch.uint8)
    _write_tensors(arrays | {"json": encoded}, path)


def _read_run_columns(path: Path, checksum: int) -> dict[str, Column]:
    arrays = safetensors.torch.load_file(_verify_checksum(path, checksum))
    return _join_columns(json.loads(arrays.pop("json").numpy().tobytes()), arrays)


def _write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    # safetensors refuses tensors that share memory.
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(copies, path)
    except safetensors.SafetensorError as error:  # raised for a full disk
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors ignores the umask and sets mode 0600.


def _verify_checksum(path: Path, expected_checksum: int) -> Path:
    if _compute_checksum(path) != expected_checksum:
        raise ValueError(f"{path.name} does not match its checksum")
    return path


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
