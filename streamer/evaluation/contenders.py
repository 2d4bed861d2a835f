"""The two things that can be compared: a store, and a user's own table of forecasts.

Both give a symbol's forecasts as rows in rising time, one for each timestamp, because `seq` need
not agree between stores. A row has `ts`, the fields of the horizons, and in a store the `call`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adapters.spec import Horizon, parse_horizons
from replay.files.inputs import read_columns
from replay.files.options import ReadOptions
from streamer.errors import StreamerError
from streamer.evaluation.outcomes import Events, Join, prediction_counts
from streamer.evaluation.rows import SymbolRows, by_symbol, in_pieces
from streamer.store.store import Store

_PREFIX = "expected_bps_"
_SORTED_ROWS = 1_000_000  # at a time; each symbol gets one part of them


class StoreContender:
    """A store's scored predictions."""

    def __init__(self, location: str) -> None:
        self.name = location
        self.join = Join(Store.existing(location), brief=True)
        self.horizons = self.join.horizons
        self.counts = prediction_counts(self.join.store)
        self.schema = _schema(self.horizons).append(pa.field("call", pa.int8()))

    def settings(self) -> dict[str, Any]:
        """What the store was last served with, and what its base fixes."""
        policy = self.join.policy
        return policy.settings | {
            "base": policy.bases[-1],
            "horizons": ",".join(horizon.name for horizon in self.horizons) or "none",
            "horizon": self.join.spec.label.horizon,
            "threshold_bps": self.join.spec.label.threshold_bps,
            "sample": policy.sample,
            "pause_minutes": policy.pause_minutes,
        }

    def forecasts(self, rows: SymbolRows) -> Iterator[pa.Table]:
        for events in comparable(self.join, rows):
            columns = [events.ts_ns, *events.expected_bps.T, events.calls[:, 0]]
            yield pa.table(columns, schema=self.schema)


class TableContender:
    """A file with the columns `symbol`, `ts` and `expected_bps_*`, held in memory by symbol."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name = str(path)
        self.horizons: tuple[Horizon, ...] = ()
        self._parts: dict[str, list[pa.Table]] = defaultdict(list)
        pieces = read_columns(path, _is_forecast, options)
        for piece in in_pieces(pieces, _SORTED_ROWS):
            names = self._named_horizons(piece.column_names)
            self.horizons = tuple(names)
            self.schema = _schema(self.horizons)
            columns = piece.select(["ts", *names.values()]).rename_columns(self.schema.names)
            rows = columns.cast(self.schema).append_column("symbol", piece["symbol"])
            for symbol, own in by_symbol(rows, "ts").items():
                self._parts[symbol].append(own)
        if not self._parts:
            raise StreamerError(f"{path} holds no forecasts")
        self.counts = {symbol: sum(map(len, parts)) for symbol, parts in self._parts.items()}

    def forecasts(self, rows: SymbolRows) -> Iterator[pa.Table]:
        own = pa.concat_tables(self._parts[rows.symbol]).sort_by("ts")
        yield own.filter(np.append(np.diff(own["ts"].to_numpy()) > 0, True))

    def _named_horizons(self, columns: Sequence[str]) -> dict[Horizon, str]:
        named = {}
        for column in filter(_is_forecast, columns):
            try:
                (horizon,) = parse_horizons(column.lower().removeprefix(_PREFIX))
            except ValueError:
                raise StreamerError(
                    f"{self.name}: the column {column} must end in a horizon, such as 250ms or 5s"
                ) from None
            named[horizon] = column
        if not named:
            raise StreamerError(f"{self.name} has no column of forecasts, such as {_PREFIX}1s")
        return named


def comparable(join: Join, rows: SymbolRows) -> Iterator[Events]:
    """One symbol's scored events that a time identifies.

    Each is the last book of its timestamp. Of two runs at the same times, only the first counts.
    """
    latest_ns = np.iinfo(np.int64).min
    for events in join.events(rows):
        usable = events.scored & events.final
        passed_ns: NDArray[np.int64] = np.maximum.accumulate(
            np.append(latest_ns, np.where(usable, events.ts_ns, latest_ns))
        )
        latest_ns = passed_ns[-1]
        kept = usable & (events.ts_ns > passed_ns[:-1])
        if kept.any():
            yield events if kept.all() else events[kept]


def _is_forecast(column: str) -> bool:
    return column.lower().startswith(_PREFIX)


def _schema(horizons: Sequence[Horizon]) -> pa.Schema:
    return pa.schema({"ts": pa.int64()} | {horizon.field: pa.float32() for horizon in horizons})
