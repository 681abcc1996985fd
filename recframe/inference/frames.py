"""Results that convert to Arrow, pandas and Polars."""

from dataclasses import dataclass

lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

type _Table = pa.Table  # `dataclass` evaluates annotations, which would import pyarrow


class FrameConvertible:
    """A result with a tabular form. Subclasses implement `to_arrow`."""

    __slots__ = ()

    def to_arrow(self) -> pa.Table:
        """Return the result as an Arrow table."""
        raise NotImplementedError

    def to_pandas(self) -> pd.DataFrame:
        """Return the table of `to_arrow` as a pandas frame. pandas must be installed."""
        return self.to_arrow().to_pandas()

    def to_polars(self) -> pl.DataFrame:
        """Return the table of `to_arrow` as a Polars frame. Polars must be installed."""
        return pl.DataFrame(self.to_arrow())


@dataclass(frozen=True)
class UserMetrics(FrameConvertible):
    """A row for each evaluated user, with the id in `user` and a column for each metric."""

    table: _Table

    def to_arrow(self) -> pa.Table:
        """Return the metrics as an Arrow table."""
        return self.table
