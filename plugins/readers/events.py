"""A table with one event in each row: CSV, Parquet, JSON, a workbook or a frame."""

from typing import Any

from recframe.plugin import EventsConfig, Log, Reader, read_table, register


@register
class Events(Reader[EventsConfig]):
    def read(self) -> Log:
        return read_table(self.config)

    def read_frame(self, frame: Any) -> Log:
        return read_table(self.config, frame)
