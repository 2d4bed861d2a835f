"""What a table means. It is inferred once, can be printed, and then all rows are read by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, blank, cast, is_text, numbers, text
from replay.files.inference.clock import Clock
from replay.files.inference.columns import listed
from replay.files.inference.shape import Shape
from replay.files.reader import Label, Stamps
from replay.market.book_table import optional_columns, own_columns, symbol_ids
from replay.market.books import Books
from replay.market.signals import put_signals

_MESSAGE_TYPES = {"recorded_ts": pa.int64(), "after_loss": pa.bool_()}
_SIGNAL_COLUMNS = ("type", "name", "value")
_NOT_UTF8 = "not UTF-8 text; set --encoding, such as gbk or cp1252"


@dataclass(frozen=True)
class LabelColumns:
    """The columns that say which book a row belongs to."""

    symbol: tuple[str, ...] = ()  # joined by ":"
    venue: str | None = None
    details: tuple[str, ...] = ()  # found from the data to tell books apart

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.venue]), *self.symbol, *self.details]

    def read(self, table: pa.Table) -> tuple[list[Label], NDArray[np.int32]]:
        """The distinct labels, and each row's among them."""
        if not self.names:
            return [Label()], np.zeros(table.num_rows, np.int32)
        cells = [pc.fill_null(table[name].cast(pa.string()), "") for name in self.names]
        joined = pc.binary_join_element_wise(*cells, "\0") if len(cells) > 1 else cells[0]
        distinct, ids = symbol_ids(joined)
        labels = []
        for cell in distinct:
            try:
                labels.append(_label(cell, self))
            except ValueError as error:
                raise BadCell(int(np.argmax(ids == len(labels))), str(error)) from None
        return labels, ids


@lru_cache(2**15)  # every chunk of a table has much the same symbols
def _label(joined: str, columns: LabelColumns) -> Label:
    words = dict(zip(columns.names, map(str.strip, joined.split("\0")), strict=False))
    for name, word in words.items():
        if "\ufffd" in word or (not word and name in columns.symbol):
            raise ValueError(f"`{name}` is {_NOT_UTF8 if word else 'empty'}")
    symbol = ":".join(words[name] for name in columns.symbol)
    detail = ":".join(filter(None, map(words.get, columns.details)))
    return Label(words[columns.venue] if columns.venue else "", symbol, detail)


@dataclass(frozen=True)
class Layout:
    """The meaning of each column of a table, and the order of its rows."""

    clock: Clock
    labels: LabelColumns
    shape: Shape
    own: Sequence[str] = ()  # optional columns of our own tables and messages, such as `run`
    spare: Sequence[str] = ()  # the columns that nothing reads
    has_signals: bool = False  # or may have, among our own messages
    priced: bool = True  # False for normalised values
    is_vendors: bool = False  # whether a vendor wrote it, in order of receipt and with right sides
    is_newest_first: bool = False
    needs_sorting: bool = False  # whether it runs backwards, or symbol after symbol

    @property
    def stamp_names(self) -> list[str]:
        return [*self.labels.names, *self.clock.names]

    @property
    def names(self) -> list[str]:
        names = [*self.stamp_names, *self.own, *self.shape.names]
        return names + [name for name in _SIGNAL_COLUMNS if self.has_signals and name not in names]

    def __str__(self) -> str:
        symbol = listed([*self.labels.symbol, *self.labels.details]) or "its path"
        parts = [f"took the time from {self.clock}", f"the symbol from {symbol}"]
        if self.labels.venue:
            parts.append(f"the venue from `{self.labels.venue}`")
        parts.append(str(self.shape))
        if self.needs_sorting:
            parts.append("sorted the rows by time")
        if unread := [name for name in self.spare if name.strip() and name not in self.names]:
            parts.append(f"did not read {listed(unread)}")
        return "; ".join(parts)

    def with_own_columns(self, sample: pa.Table) -> "Layout":
        """The layout with the further columns that our own tables and messages may have."""
        names = sample.column_names
        own = own_columns(sample.schema)
        if not own and self.clock.names == ["ts"] and ("bids" in names or not self.shape.levels):
            own = [name for name in _MESSAGE_TYPES if name in names]
        has_signals = _may_have_signals(sample)
        taken = [*own, "name", "value"] if has_signals else own
        spare = [name for name in self.spare if name not in taken]
        return replace(self, own=own, spare=spare, has_signals=has_signals)

    def stamps(self, table: pa.Table) -> Stamps:
        return Stamps(*self.labels.read(table), self.clock(table))

    def unnamed(self, table: pa.Table) -> Books:
        """Rows with only their times, and stand-ins for symbols that are yet to be settled."""
        labels, label_id, ts_ns = self.stamps(table)
        return Books(tuple(map(str, labels)), label_id, ts_ns, np.empty((len(ts_ns), 0)))

    def read(
        self, named: Callable[[Stamps], Books], fill: Callable[..., Books], table: pa.Table
    ) -> Books:
        """The books or messages in some rows. `named` gives their symbols, and `fill` the rest."""
        own = {name: table[name] for name in self.own}
        for name in [name for name in own if is_text(own[name].type)]:
            kind = _MESSAGE_TYPES[name]
            own[name] = cast(text(own[name]), kind, name, str(kind))
            if own[name].null_count == table.num_rows:
                del own[name]
        optional = optional_columns(pa.table(own))
        optional["priced"] = self.priced
        rows = fill(table, replace(named(self.stamps(table)), **optional))
        if self.has_signals:
            _read_signals(table, rows)
        return rows


def _may_have_signals(sample: pa.Table) -> bool:
    """True if the table has the columns of our signals, and only signals have a `name`."""
    if not {"bids", *_SIGNAL_COLUMNS} <= set(sample.column_names):
        return False
    return is_text(sample["type"].type) and bool((blank(sample["name"]) | _is_signal(sample)).all())


def _read_signals(table: pa.Table, rows: Books) -> None:
    """Make a signal of each row whose `type` says so."""
    if (is_signal := _is_signal(table)).any():
        values = numbers(pc.if_else(is_signal, table["value"], None), "value").to_numpy()
        names = symbol_ids(table["name"].filter(is_signal))
        try:
            put_signals(rows, is_signal, *names, values[is_signal])
        except ValueError as error:
            raise BadCell(int(is_signal.argmax()), f"here or soon after, {error}") from None


def _is_signal(table: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(table["type"], "signal").fill_null(False).to_numpy())
