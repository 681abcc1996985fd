"""Terminal output during training: a progress bar, and the neighbours of a few items."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text
from torch import Tensor

from recframe.data.catalogue import Catalogue
from recframe.data.splits import Stage
from recframe.ranking import Neighbours
from recframe.runtime.terminal import log_notice, sanitize_text, stderr_console
from recframe.training.config import ProbesConfig

_MAX_SHOWN_PROBES, _MAX_SHOWN_NEIGHBOURS = 4, 4
_LOG_LINE_INTERVAL = 10  # seconds


@dataclass(frozen=True)
class Probes:
    """The items whose nearest neighbours are shown after each epoch."""

    config: ProbesConfig
    catalogue: Catalogue
    ids: list[str]

    def find_neighbours(self, vectors: Tensor) -> list[list[str]]:
        """Return a row for each probe: its label, then those of its nearest neighbours."""
        indices = self.catalogue.indices
        items = np.array([indices[item] for item in self.ids if item in indices], np.int64)
        nearest = Neighbours(vectors).top(items, self.config.k).items
        return [
            [self.catalogue.get_label(item) if item >= 0 else "" for item in row]
            for row in np.column_stack([items, nearest]).tolist()
        ]


def select_probe_ids(config: ProbesConfig, stage: Stage) -> list[str]:
    """Return `config.items`, or else a sample of frequent items that is the same for any seed."""
    catalogue = stage.catalogue
    if config.items:
        return [catalogue.ids[catalogue.find(text)] for text in config.items]
    frequent = np.argsort(-stage.train.counts(), kind="stable")[: config.pool]
    sample = np.random.default_rng(0).permutation(len(frequent))[: config.count]
    return [catalogue.ids[item] for item in frequent[np.sort(sample)]]


class TrainingProgress:
    """A live bar with a few probes under it or, without a terminal, a periodic line."""

    def __init__(self, name: str, epoch_count: int, is_enabled: bool) -> None:
        self.name, self.epoch_count, self.is_enabled = name, epoch_count, is_enabled
        self.probe_lines: list[Text] = []
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[status]}", markup=False),
            TimeElapsedColumn(),
            console=stderr_console,
        )
        self.task = self.bar.add_task(name, total=epoch_count, status="")
        self.is_interactive = is_enabled and (
            stderr_console.is_interactive or stderr_console.is_jupyter
        )
        self.last_line_time = time.monotonic()

    def display(self) -> AbstractContextManager[object]:
        if not self.is_interactive:
            return nullcontext()
        return Live(
            console=stderr_console,
            get_renderable=lambda: Group(self.bar, *self.probe_lines),
            transient=True,
        )

    def update(self, epochs_done: float, status: str) -> None:
        self.bar.update(self.task, completed=epochs_done, status=status)
        is_due = time.monotonic() - self.last_line_time > _LOG_LINE_INTERVAL
        if self.is_enabled and not self.is_interactive and is_due:
            log_notice(f"{self.name}: {status}")
            self.last_line_time = time.monotonic()

    def set_probes(self, rows: Sequence[Sequence[str]]) -> None:
        lines = (
            f"  {item} → {', '.join(filter(None, neighbours[:_MAX_SHOWN_NEIGHBOURS]))}"
            for item, *neighbours in rows[:_MAX_SHOWN_PROBES]
        )
        self.probe_lines = [
            Text(sanitize_text(line), "dim", no_wrap=True, overflow="ellipsis") for line in lines
        ]

    def print_summary(self, summary: str, with_probes: bool) -> None:
        if self.is_enabled:
            log_notice(f"{self.name}: {summary}")
            for line in self.probe_lines if with_probes else []:
                stderr_console.print(line, no_wrap=True, overflow="ellipsis")
