"""The batch of books that every part of the program passes on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.errors import DataError

DEPTH = 10
ASK_PX, ASK_SZ, BID_PX, BID_SZ = range(4)
COLUMNS = tuple(
    f"{field}_{level:02}"
    for level in range(DEPTH)
    for field in ("ask_px", "ask_sz", "bid_px", "bid_sz")
)
BOOK_SIZE = len(COLUMNS)  # the 40 numbers of one book
PUBLISHED_HORIZONS = (10, 20, 30, 50, 100)
TRADE_PRICE, TRADE_SIZE, TRADE_SIDE = range(3)
BUY, SELL, UNKNOWN_SIDE = 1.0, -1.0, 0.0  # the aggressor of a trade
PLAIN_SIGNAL, REFERENCE_PRICE = 2.0, 3.0  # in place of a side, these mark a signal
NO_TIME = np.iinfo(np.int64).min

# The optional columns, each with the value that stands for "not given".
OPTIONAL: dict[str, Any] = {
    "published": -1,
    "after_loss": False,
    "recorded_ns": NO_TIME,
    "own_ns": NO_TIME,
    "origin": -1,
    "run": -1,
    "seq": -1,
    "trade": np.nan,
    "signal": b"",
}

Numbered = tuple[Sequence[str], NDArray[np.int32]]  # names, and each row's place among them


@dataclass(slots=True)
class Books:
    """Books and trades of any mix of symbols, in order of arrival.

    Arrays are C-contiguous and writable, as compiled code wants them, but nobody writes to them.
    """

    symbols: Sequence[str]  # the names that `symbol_id` counts in; some may have no row here
    symbol_id: NDArray[np.int32]  # (rows,)
    ts_ns: NDArray[np.int64]  # (rows,) UTC
    levels: NDArray[np.float64]  # (rows, 40) in the order of COLUMNS; NaN for an absent level
    published: NDArray[np.int8] | None = None  # (rows, 5) FI-2010's labels: 0 down, 1 flat, 2 up
    after_loss: NDArray[np.bool_] | None = None  # (rows,) the symbol lost events before this one
    recorded_ns: NDArray[np.int64] | None = None  # (rows,) the time that a restamped row first had
    origin: NDArray[np.int64] | None = None  # (rows,) its message's offset, or row of the replay
    run: NDArray[np.int64] | None = None  # (rows,) the `seq` of the first event of the run
    seq: NDArray[np.int64] | None = None  # (rows,) the place in the symbol's stream, from 0
    priced: bool = True  # False where each column was normalised apart, so that none is a price
    # (rows, 3) price, size and side in a row that is a trade, whose `levels` are NaN. NaN in a
    # row that is a book. Sharing the batch keeps books and trades in their order of arrival.
    trade: NDArray[np.float64] | None = None
    # (rows,) the time that an event gave, where that lay behind its symbol's clock.
    own_ns: NDArray[np.int64] | None = None
    # (rows,) the name in a row that is a signal, which rides as a trade: see `market.signals`.
    signal: NDArray[np.bytes_] | None = None

    def __len__(self) -> int:
        return len(self.ts_ns)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        columns = {
            name: column[rows] for name in OPTIONAL if (column := getattr(self, name)) is not None
        }
        return replace(
            self,
            symbol_id=self.symbol_id[rows],
            ts_ns=self.ts_ns[rows],
            levels=self.levels[rows],
            **columns,
        )

    @property
    def source_ns(self) -> NDArray[np.int64]:
        """(rows,) when each row took place, which restamping does not change."""
        if self.recorded_ns is None:
            return self.ts_ns
        return np.where(self.recorded_ns == NO_TIME, self.ts_ns, self.recorded_ns)

    def at_source_times(self, source_ns: NDArray[np.int64]) -> Self:
        """The same rows as if they had taken place at these times. New stamps stay as they are."""
        if self.recorded_ns is None:
            return replace(self, ts_ns=source_ns)
        is_restamped = self.recorded_ns != NO_TIME
        recorded_ns = np.where(is_restamped, source_ns, NO_TIME)
        ts_ns = np.where(is_restamped, self.ts_ns, source_ns)
        return replace(self, ts_ns=ts_ns, recorded_ns=recorded_ns)

    @property
    def is_trade(self) -> NDArray[np.bool_]:
        """(rows,) whether each row is a trade or a signal. Its side tells: a price may be NaN."""
        if self.trade is None:
            return np.zeros(len(self), np.bool_)
        return np.asarray(~np.isnan(self.trade[:, TRADE_SIDE]))

    @property
    def is_signal(self) -> NDArray[np.bool_]:
        if self.trade is None:
            return np.zeros(len(self), np.bool_)
        return np.asarray(self.trade[:, TRADE_SIDE] >= PLAIN_SIGNAL)

    def published_labels(self, horizon: int) -> NDArray[np.int8]:
        """(rows,) FI-2010's own labels for one of PUBLISHED_HORIZONS."""
        if self.published is not None:
            return self.published[:, PUBLISHED_HORIZONS.index(horizon)].copy()
        if len(self):
            raise DataError(
                "published labels exist only in FI-2010; "
                "use --input book for the paper's input alone"
            )
        return np.empty(0, np.int8)

    @classmethod
    def empty(cls) -> Self:
        return cls((), np.empty(0, np.int32), np.empty(0, np.int64), np.empty((0, len(COLUMNS))))


def new_levels(rows: int, columns: int) -> NDArray[np.float64]:
    """Like `np.empty`. Arrow's pool hands back warm pages, where NumPy would map new ones."""
    return np.frombuffer(pa.allocate_buffer(8 * rows * columns)).reshape(rows, columns)


def concat(batches: Sequence[Books]) -> Books:
    """The batches one after another, with their symbols renumbered where they differ.

    If none has a row, the result still has the columns of the first.
    """
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    if len(batches) < 2:
        return batches[0] if batches else Books.empty()
    symbols, symbol_id = concat_names([(batch.symbols, batch.symbol_id) for batch in batches])
    levels = new_levels(len(symbol_id), batches[0].levels.shape[1])
    return Books(
        symbols,
        symbol_id,
        np.concatenate([batch.ts_ns for batch in batches]),
        np.concatenate([batch.levels for batch in batches], out=levels),
        priced=all(batch.priced for batch in batches),
        **{
            name: _joined([getattr(batch, name) for batch in batches], batches, OPTIONAL[name])
            for name in OPTIONAL
        },
    )


def concat_names(parts: Sequence[Numbered]) -> Numbered:
    """Join columns that each count in a list of names of their own."""
    first = parts[0][0]
    if all(names is first or names == first for names, _ in parts):
        return first, np.concatenate([ids for _, ids in parts])
    number: dict[str, int] = {}
    lookups = {}
    for names, _ in parts:
        if id(names) not in lookups:  # many small batches share one long list
            places = [number.setdefault(name, len(number)) for name in names]
            lookups[id(names)] = np.array(places, np.int32)
    return tuple(number), np.concatenate([lookups[id(names)][ids] for names, ids in parts])


def _joined(columns: list[Any], batches: Sequence[Books], absent: Any) -> Any:
    given = next((column for column in columns if column is not None), None)
    if given is None:
        return None
    return np.concatenate(
        [
            np.full((len(batch), *given.shape[1:]), absent, given.dtype)
            if column is None
            else column
            for column, batch in zip(columns, batches, strict=True)
        ]
    )
