"""The default logger. It escapes users' text, and does not import Lightning."""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from torch import Tensor
lazy from torch.utils.tensorboard.summary import hparams
lazy from torch.utils.tensorboard.writer import SummaryWriter

from recframe.artifacts.atomic import write_atomically, write_text
from recframe.artifacts.locks import check_lease
from recframe.artifacts.run_directory import RunDirectory
from recframe.data.catalogue import Catalogue
from recframe.runtime.terminal import sanitize_text

MAX_PROJECTED_ITEMS = 20_000  # the projector runs in the browser

# TensorBoard renders text as Markdown, and numeric entities are the one escape that it honours.
_ENTITIES = {ord(character): f"&#{ord(character)};" for character in string.punctuation}


def _escape_markdown(text: str) -> str:
    return sanitize_text(text).translate(_ENTITIES)


class TensorBoardWriter:
    """Writes to the `tensorboard` directory of the run `save_dir`, as a Lightning logger would."""

    def __init__(self, save_dir: str | Path) -> None:
        self.directory = RunDirectory(Path(save_dir)).tensorboard
        self.experiment: Any = SummaryWriter(self.directory, max_queue=1000, flush_secs=5)
        self.settings: dict[str, Any] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        check_lease(self.directory, read_marker=False)
        for tag, value in metrics.items():
            self.experiment.add_scalar(tag, value, step)

    def log_hyperparams(self, settings: Mapping[str, Any]) -> None:
        """Collect `settings` until `finalize`, since the HParams tab takes one set for each run."""
        for key, value in settings.items():
            self.settings[key] = value if isinstance(value, int | float) else str(value)

    def log_table(self, tag: str, rows: Sequence[Sequence[str]], step: int = 0) -> None:
        """Log a table whose first row is its header."""
        lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
        lines.insert(1, "|" + " --- |" * len(rows[0]))
        self.experiment.add_text(tag, "\n".join(lines), step)

    def log_vectors(
        self,
        vectors: Tensor,
        catalogue: Catalogue,
        counts: NDArray[np.int64],
        is_trained: NDArray[np.bool_] | None,
    ) -> None:
        """Write the most frequent items for the Projector tab, as raw floats: TSV is slower."""
        items = np.argsort(-counts, kind="stable")
        items = (items if is_trained is None else items[is_trained[items]])[:MAX_PROJECTED_ITEMS]
        lines = ["name\tid\tcategory\tevents"]
        for item in items.tolist():
            category = ", ".join(catalogue.categories[item]) if catalogue.categories else ""
            cells = catalogue.get_label(item), catalogue.ids[item], category or "-", counts[item]
            lines.append("\t".join(sanitize_text(str(cell)) for cell in cells))
        write_text(self.directory / "items.tsv", "\n".join(lines) + "\n")
        with write_atomically(self.directory / "vectors.bytes") as temporary_path:
            vectors.float().cpu().numpy()[items].tofile(temporary_path)
        write_text(
            self.directory / "projector_config.pbtxt",
            'embeddings { tensor_name: "items" tensor_path: "vectors.bytes" '
            f'metadata_path: "items.tsv" tensor_shape: [{len(items)}, {vectors.shape[1]}] }}\n',
        )

    def finalize(self, status: str) -> None:
        if status == "success":
            # If any run wrote an experiment summary, the tab would show only that run's columns.
            _experiment_summary, *session_summaries = hparams(self.settings, {})
            for summary in session_summaries:
                self.experiment.file_writer.add_summary(summary)
        self.experiment.close()
