"""What every reader of one file tells about it, so that files can be read together."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.files.file import File
from replay.files.merge import RowSource
from replay.files.read_state import Reading
from replay.market.books import NO_TIME, Books


class Role(Enum):
    """How a file goes together with the other files of its symbols."""

    BOOKS = auto()  # it stands alone
    UPDATES = auto()  # it opens with an update, so it may go on from another file's book
    TRADES = auto()


class Label(NamedTuple):
    """What a row says about the book that it belongs to. A part that it does not give is ""."""

    venue: str = ""
    symbol: str = ""
    detail: str = ""  # the values of further columns that tell books apart


class Stamps(NamedTuple):
    """The label and the time of each of some rows."""

    labels: Sequence[Label]
    label_id: NDArray[np.int32]  # (rows,)
    ts_ns: NDArray[np.int64]  # (rows,)


class FileReader(ABC):
    """Reads one file. Its first rows settle how, before any row is given out."""

    first_rows: Stamps
    role = Role.BOOKS
    can_join = True  # whether its messages may be applied together with another file's
    # Whether a symbol's first update stands for a snapshot, unless another file has given one.
    first_is_snapshot = False
    may_open_with_book = False  # whether that update has both sides, and deletes nothing
    may_name_maker = False  # whether its trades' sides follow no known convention
    # For rows whose label lacks them. They are set once all files are known.
    symbol = ""
    venue = ""
    detail = ""
    detail_is_symbol = False

    def __init__(self, file: File, reading: Reading) -> None:
        self.file = file
        self.reading = reading
        self.constants: dict[str, str] = {}  # columns with one value, which may name its books

    @abstractmethod
    def stream(self) -> RowSource:
        """The file's books and trades, read alone."""

    @abstractmethod
    def messages(self) -> Iterator[Books]:
        """The file's Messages, to be applied together with other files'."""

    @cached_property
    def labels(self) -> Sequence[Label]:
        """The labels that are known before the file is read."""
        return self.first_rows.labels

    def venues(self) -> set[str]:
        """The venues of the file's rows, with "" for rows that have none."""
        return set(map(self.venue_of, self.first_rows.labels))

    def bare_name(self, label: Label) -> str:
        """The symbol of rows with this label, without its venue."""
        symbol = label.symbol or ("" if label.detail and self.detail_is_symbol else self.symbol)
        name = ":".join(filter(None, [symbol, self.detail, label.detail]))
        return unicodedata.normalize("NFC", name)

    def venue_of(self, label: Label) -> str:
        """A venue keeps its first spelling, so that `Binance` and `binance` split no book."""
        venue = label.venue or self.venue
        key = unicodedata.normalize("NFKC", venue).casefold().rstrip(".")
        return self.reading.venue_spellings.setdefault(key, venue)

    def name(self, label: Label) -> str:
        """The symbol of rows with this label. It has their venue if that tells two books apart."""
        symbol = self.bare_name(label)
        venue = self.venue_of(label)
        venues = self.reading.venues
        if not venue or (self.role is Role.TRADES and symbol not in venues):
            return symbol
        if venues.setdefault(symbol, venue) == venue and not self.reading.names_venues:
            return symbol
        return f"{venue}:{symbol}"

    def named(self, stamps: Stamps) -> Books:
        """Rows with their final symbols and their times, and as yet no levels."""
        labels, label_id, ts_ns = stamps
        symbols: dict[str, int] = {}
        ids = [symbols.setdefault(self.name(label), len(symbols)) for label in labels]
        symbol_id = label_id if len(symbols) == len(labels) else np.array(ids, np.int32)[label_id]
        return Books(tuple(symbols), symbol_id, ts_ns, np.empty((len(ts_ns), 0)))

    def start_ns(self) -> int:
        """A time no later than the file's first row's."""
        ts_ns = self.first_rows.ts_ns
        return int(ts_ns.min()) if len(ts_ns) else NO_TIME

    def end_ns(self) -> int:
        """The latest time that is known before the file is read."""
        return int(self.first_rows.ts_ns.max(initial=NO_TIME))
