"""The leaderboard as one table, from which the CSV, the terminal output and frames are made."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow as pa

from recframe.inference.frames import FrameConvertible
from recframe.reporting.csv_format import format_csv
from recframe.reporting.leaderboard.disagreement import describe_disagreement
from recframe.reporting.leaderboard.ranking import Ranking, find_best_run, format_value, rank_runs
from recframe.reporting.leaderboard.runs import RunSet

Row = dict[str, Any]  # by column name; it lacks the settings that its model does not have


class Leaderboard(FrameConvertible):
    """A row for each model and set of settings, and one for each run that has no results.

    The columns are those of `leaderboard.csv`. Rows are ranked on validation, within each data set
    and protocol.

    Attributes:
        metric: The test metric of the `margin/`, `seed_sd/`, `difference/` and `p/` columns.
        rows: A dict for each row, by column name.
        best_run: The directory of the run that is best on validation. None if the runs cannot
            all be ranked together, as on several data sets.
    """

    def __init__(self, run_set: RunSet, metric: str) -> None:
        self.metric, rankings = metric, rank_runs(run_set)
        differing_keys = (key for ranking in rankings for key in ranking.differing_keys)
        self._setting_keys = [key for key in dict.fromkeys(differing_keys) if key != "data"]
        runs = (run for ranking in rankings for entry in ranking.entries for run in entry.runs)
        self._test_metrics = list(dict.fromkeys(name for run in runs for name in run.test))
        self.sections = [(ranking, list(self._build_rows(ranking))) for ranking in rankings]
        self.rows = [row for _, rows in self.sections for row in rows]
        self.rows += [
            {"folders": str(path), "failure": cause} for path, cause in run_set.failures.items()
        ]
        best_run = find_best_run(rankings) if rankings else None
        self.best_run: Path | None = best_run.directories[0].path if best_run else None

    def __repr__(self) -> str:
        return f"<Leaderboard of {len(self.rows)} rows, best_run={self.best_run}>"

    def to_arrow(self) -> pa.Table:
        """Return an Arrow table. A setting with list values, or of mixed types, becomes text."""
        columns = {}
        for name in self._list_columns():
            types = {type(row[name]) for row in self.rows if row.get(name) is not None}
            is_typed = any(types <= allowed for allowed in ({bool}, {int, float}, {str}))
            columns[name] = [row.get(name) for row in self.rows] if is_typed else self._format(name)
        return pa.table(columns)

    def to_csv(self) -> str:
        """Return the text of `leaderboard.csv`, with spreadsheet formulas escaped."""
        names = self._list_columns()
        return format_csv([names, *zip(*map(self._format, names), strict=True)])

    def _list_columns(self) -> list[str]:
        first = ["data", "protocol", "rank", "model", *self._setting_keys] if self.sections else []
        return list(dict.fromkeys([*first, *(name for row in self.rows for name in row)]))

    def _format(self, name: str) -> list[Any]:
        """Return a column, with settings as text in which a null value is `null`."""
        if name not in self._setting_keys:
            return [row.get(name) for row in self.rows]
        return [format_value(row[name]) if name in row else None for row in self.rows]

    def _build_rows(self, ranking: Ranking) -> Iterator[Row]:
        metric = self.metric
        p_values, differences = ranking.get_p_values(metric), ranking.compute_differences(metric)
        has_several_labels = "data" in ranking.differing_keys  # the same events, in several files
        for index, entry in enumerate(ranking.entries):
            row = {
                "data": entry.settings["data"] if has_several_labels else ranking.data,
                "protocol": ranking.protocol,
                "rank": index + 1 if ranking.is_ranked else None,
                "model": entry.model,
                **{key: entry.settings[key] for key in self._setting_keys if key in entry.settings},
                "seeds": len(entry.seeds),
                f"valid/{entry.rank_metric}": entry.valid_score,
                **{f"test/{name}": entry.compute_test_score(name) for name in self._test_metrics},
                f"margin/{metric}": entry.compute_margin(metric),
                f"seed_sd/{metric}": entry.compute_seed_sd(metric),
                f"p/{metric}": p_values[index],
                "fit_seconds": entry.fit_seconds,
                "device": entry.device,
                "folders": " | ".join(str(run.directories[0].path) for run in entry.runs),
                f"difference/{metric}": differences[index],
            }
            for back in entry.folds if len(entry.folds) > 1 else ():
                for part, name in (("valid", entry.rank_metric), ("test", metric)):
                    row[f"back={back}/{part}/{name}"] = entry.compute_fold_score(back, part, name)
            if index == 0 and (disagreement := describe_disagreement(ranking, metric)):
                row["disagreement"] = disagreement
            yield row
