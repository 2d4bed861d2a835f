"""What a table's rows hold: whole books, snapshots and changed levels, or trades."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, floats
from replay.files.file import File
from replay.files.inference.message_kinds import DELETE, DIFFERENCES, RowFlags
from replay.files.inference.trades import TradeColumns
from replay.files.read_state import Reading
from replay.market.books import BOOK_SIZE, Books
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, WHOLE, Messages


class Levels(Protocol):
    """The columns that hold a table's prices and sizes."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def numeric(self) -> Sequence[str]: ...

    def books(self, table: pa.Table) -> NDArray[np.float64]:
        """(rows, 40) each row's best levels, as if it were a whole book."""

    def changes(self, table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Where each row's levels end, and (levels, 3) their sides, prices and sizes."""


@dataclass(frozen=True)
class Shape:
    """Each row is one book, message or trade. Subclasses join several rows to one message."""

    levels: Levels | None
    trades: TradeColumns | None = None
    flags: RowFlags = field(default_factory=RowFlags)
    is_tardis: bool = field(default=False, kw_only=True)  # whether these are Tardis's changes

    @property
    def names(self) -> list[str]:
        parts = (self.flags, self.trades, self.levels)
        return [name for part in parts if part for name in part.names]

    @property
    def numeric(self) -> Sequence[str]:
        """The columns that have a number in every row, or nothing."""
        part = self.levels or self.trades
        return part.numeric if part else ()

    def __str__(self) -> str:
        parts = (self.levels, str(self.flags), self.trades)
        return "; ".join(str(part) for part in parts if part)

    def reader(self, file: File, reading: Reading) -> Callable[[pa.Table, Books], Books]:
        """A function like `read` for one pass over a file. It may remember the rows before."""
        return self.read

    def read(self, table: pa.Table, rows: Books) -> Books:
        """Fill `rows`, which have only symbols and times, with the table's levels and trades."""
        kinds = self.flags.kinds(table)
        if (kinds != WHOLE).any():
            return self.read_messages(table, rows, kinds).summed()
        if not self.levels:
            trade = self.trades.values(table) if self.trades else None
            return replace(rows, levels=np.full((len(rows), BOOK_SIZE), np.nan), trade=trade)
        books = replace(rows, levels=self.levels.books(table))
        if self.trades and not self.flags.columns:  # a row with a price and no levels is a trade
            has_price = ~np.isnan(floats(table, self.trades.price))
            has_no_levels = np.isnan(books.levels[:, :4]).all(axis=1)
            books.trade = self.trades.values_at(table, has_price & has_no_levels)
        return books

    def read_messages(self, table: pa.Table, rows: Books, kinds: NDArray[np.int64]) -> Messages:
        """A message for each row. A bad change is an error, as it would spoil all later books."""
        assert self.levels
        ends, changes = self.levels.changes(table)
        if (kinds == DELETE).any():
            changes[np.repeat(kinds == DELETE, np.diff(ends, prepend=0)), 2] = 0
            kinds[kinds == DELETE] = UPDATE
        bad = np.flatnonzero(~np.isfinite(changes[:, 1] + changes[:, 2]))
        is_absent = ~(changes[bad, 1] > 0) & ~(changes[bad, 2] > 0)
        changes[bad[is_absent], 1:] = 0
        spoilt = np.searchsorted(ends, bad[~is_absent], "right")
        if self.flags.only_snapshots:  # no update builds on these, so they are only bad books
            kinds[spoilt[kinds[spoilt] == SNAPSHOT]] = WHOLE
        _refuse(spoilt[~np.isin(kinds[spoilt], (WHOLE, TRADE))], "a price or size is not finite")
        negative = np.searchsorted(ends, np.flatnonzero(changes[:, 2] < 0), "right")
        _refuse(negative[kinds[negative] == UPDATE], f"a size is negative, so {DIFFERENCES}")
        messages = Messages.of(rows, kinds, ends, changes)
        self.flags.number(messages, table)
        if self.trades:
            messages.trade = self.trades.values_at(table, kinds == TRADE)
        else:
            _refuse(np.flatnonzero(kinds == TRADE), "the trade has no price or size")
        return messages

    def as_whole_books(self, table: pa.Table, rows: Books) -> Messages:
        """The levels of these rows as they stand, whatever the flags say."""
        assert self.levels
        return Messages.of(rows, WHOLE, *self.levels.changes(table))


def _refuse(rows: NDArray[np.intp], cause: str) -> None:
    if len(rows):
        raise BadCell(int(rows[0]), cause)
