"""Preparing each data set of a sweep once, and sharing it with the jobs through a file."""

from dataclasses import dataclass, field
from pathlib import Path

from recframe.artifacts.prepared_data import (
    PreparedData,
    read_data_file,
    serialize_data,
    write_data_file,
)
from recframe.config.resolved import ResolvedConfig
from recframe.errors import UserError
from recframe.experiments.identity import compute_data_digest
from recframe.pipeline.data_cache import compute_settings_key
from recframe.pipeline.loading import prepare_data


@dataclass(frozen=True)
class DataFile:
    path: Path
    digest: str
    event_count: int

    def load(self) -> PreparedData:
        return read_data_file(self.path)


@dataclass
class SharedData:
    """Lasts for one command, whose jobs thus get the same events even if the source changes."""

    directory: Path  # private to the user, and visible to every job
    _files: dict[str, DataFile] = field(default_factory=dict)
    _errors: dict[str, UserError] = field(default_factory=dict)

    def __contains__(self, config: ResolvedConfig) -> bool:
        return compute_settings_key(config) in self._files

    def prepare(self, config: ResolvedConfig) -> DataFile:
        """Return the data of `config`. A failed read raises the same `UserError` every time."""
        key = compute_settings_key(config)
        if key in self._errors:
            raise self._errors[key]
        if key not in self._files:
            try:
                data = prepare_data(config)
            except UserError as error:
                self._errors[key] = error
                raise
            path, dataset = self.directory / f"data-{len(self._files)}", data.dataset
            write_data_file(path, serialize_data(data))
            event_count = len(dataset.histories.items)
            self._files[key] = DataFile(path, compute_data_digest(dataset), event_count)
        return self._files[key]
