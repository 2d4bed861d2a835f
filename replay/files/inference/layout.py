"""What a table means. It is inferred once, can be printed, and then all rows are read by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, cast, distinct_words, is_text, text
from replay.files.inference.clock import Clock
from replay.files.inference.columns import listed
from replay.files.inference.shape import Shape
from replay.files.reader import FirstRows, Label
from replay.market.book_table import optional_columns
from replay.market.books import Books

MESSAGE_TYPES = {"recorded_ts": pa.int64(), "after_loss": pa.bool_()}


@dataclass(frozen=True)
class LabelColumns:
    """The columns that say which book a row belongs to."""

    symbol: Sequence[str] = ()  # joined by ":"
    venue: str | None = None
    details: Sequence[str] = ()  # found from the data to tell books apart

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.venue]), *self.symbol, *self.details]

    def read(self, table: pa.Table) -> tuple[list[Label], NDArray[np.int32]]:
        """The distinct labels, and each row's among them."""
        combinations: list[tuple[str, ...]] = [() if self.venue else ("",)]
        ids: NDArray[Any] = np.zeros(table.num_rows, np.int32)
        for name in self.names:
            words, places = self._words(table, name)
            used = np.arange(len(words))
            if len(combinations) > 1:
                codes = ids.astype(np.int64) * len(words) + places
                used, places = np.unique(codes, return_inverse=True)
            ids = places
            pairs = (divmod(code, len(words)) for code in used.tolist())
            combinations = [(*combinations[before], words[word]) for before, word in pairs]
        end = 1 + len(self.symbol)
        labels = [
            Label(words[0], ":".join(words[1:end]), ":".join(filter(None, words[end:])))
            for words in combinations
        ]
        return labels, ids.astype(np.int32, copy=False)

    def _words(self, table: pa.Table, name: str) -> tuple[list[str], NDArray[Any]]:
        words, places = distinct_words(table[name])
        for number, word in enumerate(words):
            if "\ufffd" in word or (not word and name in self.symbol):
                fault = "not UTF-8 text; set --encoding, such as gbk or cp1252" if word else "empty"
                raise BadCell(int(np.argmax(places == number)), f"`{name}` is {fault}")
        return words, places


@dataclass(frozen=True)
class Layout:
    """The meaning of each column of a table, and the order of its rows."""

    clock: Clock
    labels: LabelColumns
    shape: Shape
    own: Sequence[str] = ()  # optional columns of our own tables and messages, such as `run`
    spare: Sequence[str] = ()  # the columns that nothing reads
    priced: bool = True  # False for normalised values
    is_vendors: bool = False  # whether a vendor wrote it, in order of receipt and with right sides
    is_newest_first: bool = False
    needs_sorting: bool = False  # whether it runs backwards, or symbol after symbol

    @property
    def stamp_names(self) -> list[str]:
        return [*self.labels.names, *self.clock.names]

    @property
    def names(self) -> list[str]:
        return [*self.stamp_names, *self.own, *self.shape.names]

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

    def stamps(self, table: pa.Table) -> FirstRows:
        """Each row's label and time."""
        return FirstRows(*self.labels.read(table), self.clock(table))

    def unnamed(self, table: pa.Table) -> Books:
        """Rows with only their times, and stand-ins for symbols that are yet to be settled."""
        labels, label_id, ts_ns = self.stamps(table)
        return Books(tuple(map(str, labels)), label_id, ts_ns, np.empty((len(ts_ns), 0)))

    def read(self, named: Callable[..., Books], table: pa.Table) -> Books:
        """The books or messages in some rows. `named` makes symbols of their labels."""
        own = {name: table[name] for name in self.own}
        for name in own.keys() & MESSAGE_TYPES.keys():
            if own[name].null_count == table.num_rows and is_text(own[name].type):
                del own[name]
            elif is_text(own[name].type):
                kind = MESSAGE_TYPES[name]
                own[name] = cast(text(own[name]), kind, name, str(kind))
        optional = optional_columns(pa.table(own))
        optional["priced"] = self.priced
        return self.shape.read(table, replace(named(*self.stamps(table)), **optional))
