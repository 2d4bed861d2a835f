"""What becomes of the rows of a symbol that a partition does not serve.

A new symbol is admitted. One that lives on another partition, or may yet prove to, blocks this one:
nothing from its first row on is served until `moves.py` has decided. The messages wait in Kafka.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from replay.market.books import NO_TIME, Books
from streamer.daemon.decisions import Refusal
from streamer.daemon.rejecting import Rejecter
from streamer.daemon.shared import Shared
from streamer.daemon.source import Rejected, SourceBatch
from streamer.daemon.symbol_table import SymbolTable, short_name
from streamer.store.state import Blocked, Unserved

# Producers disagree by up to half of this about the time of a move. A symbol that still has books
# on its own partition in the second half has not moved.
GRACE_MS = 3_000
LEASE_MS = 15_000  # a symbol that is fed on two partitions is refused on one for so long at a time
WrittenMs = NDArray[np.int64] | int  # Kafka's timestamp of each row, or one for all

NO_REFUSAL = Refusal("", "", NO_TIME)


class Newcomers:
    """Tells a partition's rows that can be served from those that are refused or must wait.

    It never asks the store: a commit places new symbols, and fails if another replica was first.
    """

    def __init__(
        self, partition: str, symbols: SymbolTable, rejecter: Rejecter, shared: Shared
    ) -> None:
        self.blocked: Blocked | None = None
        self.is_waiting = False  # it is blocked, and no decision has come since
        self.is_live = False  # the partition has caught up, and so waits for no other's backlog
        self.refusals: dict[str, Refusal] = {}
        self.refused_rows: Counter[str] = Counter()
        self._partition = partition
        self._symbols = symbols
        self._rejecter = rejecter
        self._shared = shared
        self._cleared: set[str] = set()  # new symbols of which no other partition has earlier rows
        self._damaged: set[str] = set()  # others' symbols, of which a message here was unreadable

    def knows(self, symbols: Sequence[str]) -> bool:
        """True if the partition serves all these symbols, as it nearly always does."""
        return self._symbols.served.issuperset(symbols)

    def must_wait(self, symbol: str) -> bool:
        """True if it takes a decision before the symbol can be served here."""
        if symbol in self._symbols.served:
            return False
        if self._lives_elsewhere(symbol):
            return True
        if symbol in self._cleared:
            return False
        record = self._symbols.records.get(symbol)
        moves = len(self._shared.store.placements.cached.get(symbol, ())[1:])
        is_on_its_way = moves != (record.moves if record else 0)  # a crash cut its move short
        return is_on_its_way or bool(not self.is_live and self._shared.siblings_of(self._partition))

    def first_to_wait(self, rows: Books, written_ms: WrittenMs) -> int | None:
        """The first row that must wait for a decision, if any must."""
        waits = np.array([self.must_wait(name) for name in rows.symbols], np.bool_)[rows.symbol_id]
        waits &= ~self._are_refused(rows, written_ms)
        return int(waits.argmax()) if waits.any() else None

    def block(self, rows: Books, written_ms: WrittenMs, is_newest: bool) -> None:
        """Sum up the unserved rows by symbol, for `moves.py` here and on other replicas."""
        written_ms = np.maximum.accumulate(np.broadcast_to(written_ms, len(rows)))
        stamps = _stamps(rows, written_ms)
        is_book = ~rows.is_trade
        kept = np.flatnonzero(~self._are_refused(rows, written_ms))
        kept = kept[np.argsort(rows.symbol_id[kept], kind="stable")]
        symbols = {}
        for own in np.split(kept, np.flatnonzero(np.diff(rows.symbol_id[kept])) + 1):
            first_ms = int(written_ms[own[0]])
            early = own[written_ms[own] <= first_ms + GRACE_MS]
            books = early[is_book[early]]
            earliest_ns = int(stamps[early].min())
            latest_ns = int(stamps[books if len(books) else early].max())
            name = rows.symbols[rows.symbol_id[own[0]]]
            symbols[name] = Unserved(first_ms, earliest_ns, latest_ns, len(books))
        first = rows.symbols[rows.symbol_id[self.first_to_wait(rows, written_ms) or 0]]
        self.blocked = Blocked(first, symbols, int(written_ms[-1]), is_newest)
        self.is_waiting = True

    def unblock(self) -> None:
        self.blocked = None
        self.is_waiting = False

    def admit_or_reject(self, rows: Books, epoch: str, batch: SourceBatch) -> Books:
        """Reject the refused rows and admit the new symbols of a batch in which no row waits."""
        counts = np.bincount(rows.symbol_id, minlength=len(rows.symbols)).tolist()
        present = {name: count for name, count in zip(rows.symbols, counts, strict=True) if count}
        new = {name: count for name, count in present.items() if name not in self._symbols.served}
        for name in [name for name in new if name in self.refusals and self.must_wait(name)]:
            self.refused_rows[name] += new.pop(name)
            rows = self._reject(rows, {name}, "other_partition", self._why_refused(name), batch)
        if surplus := self._admit(rows, new, present, epoch):
            detail = "it is past the setting max_symbols"
            rows = self._reject(rows, surplus, "too_many_symbols", detail, batch)
        return rows

    def reject(self, rejected: Rejected) -> None:
        """Reject a message that gave no row. If its symbol lives elsewhere, that is the reason."""
        name = rejected.symbol
        if name in self.refusals and self.must_wait(name):
            self.refused_rows[name] += 1
            detail = f"{name}: {self._why_refused(name)}"
            rejected = rejected._replace(reason="other_partition", detail=detail)
        elif name and name not in self._symbols.served and self._lives_elsewhere(name):
            self._damaged.add(name)
        self._rejecter.reject(rejected)

    def let_in(self, symbols: Sequence[str]) -> None:
        """Let these new symbols in with their next rows."""
        self._cleared.update(symbols)
        self.is_waiting = False

    def refuse(self, refusal: Refusal) -> None:
        self.refusals[refusal.symbol] = refusal
        self.is_waiting = False

    def welcome(self, symbols: Sequence[str], written_ms: int) -> set[str]:
        """Stop refusing symbols that have moved here. Returns those that have lost messages."""
        lost = self._damaged.intersection(symbols)
        self._damaged -= lost
        for name in symbols:
            refusal = self.refusals.pop(name, NO_REFUSAL)
            self.refused_rows.pop(name, None)
            if refusal.is_lease and written_ms < refusal.until_ms + LEASE_MS:
                lost.add(name)
        self.is_waiting = False
        return lost

    def _lives_elsewhere(self, symbol: str) -> bool:
        """A symbol that this process has just admitted is not in the placements yet."""
        lived_on = self._shared.store.placements.cached.get(symbol, (self._partition,))
        symbol_tables = list(self._shared.symbol_tables.values())
        return lived_on[-1] != self._partition or any(
            symbol in each.served for each in symbol_tables
        )

    def _are_refused(self, rows: Books, written_ms: WrittenMs) -> NDArray[np.bool_]:
        refusals = [self.refusals.get(name, NO_REFUSAL) for name in rows.symbols]
        before_ns = np.array([each.before_ns for each in refusals], np.int64)[rows.symbol_id]
        until_ms = np.array([each.until_ms for each in refusals], np.int64)[rows.symbol_id]
        return np.asarray((_stamps(rows, written_ms) < before_ns) | (written_ms <= until_ms))

    def _why_refused(self, symbol: str) -> str:
        return f"it lives on {self.refusals[symbol].lives_on}; key its messages by symbol"

    def _admit(
        self, rows: Books, new: dict[str, int], spared: Collection[str], epoch: str
    ) -> set[str]:
        """Admit as many `new` symbols as fit, those with the most rows first. Returns the rest."""
        if not new:
            return set()
        shared = self._shared
        now_ns = shared.source.now_ns()
        self._cleared.difference_update(new)
        fit = shared.capacity.make_room(
            list(shared.symbol_tables.values()), len(new), spared, now_ns
        )
        surplus = set(sorted(new, key=lambda name: -new[name])[fit:])

        # A symbol's stream is named after its first message, so a repeat of it names the same.
        assert rows.origin is not None
        ids, first_rows = np.unique(rows.symbol_id, return_index=True)
        epochs = {
            name: short_name(epoch, self._partition, origin, name)
            for number, origin in zip(ids, rows.origin[first_rows].tolist(), strict=True)
            if (name := rows.symbols[number]) in new and name not in surplus
        }
        self._symbols.admit(epochs, now_ns, shared.store.placements.cached)
        return surplus

    def _reject(
        self, rows: Books, symbols: Collection[str], reason: str, detail: str, batch: SourceBatch
    ) -> Books:
        """Reject the symbols' rows, and return the others."""
        are_theirs = np.array([name in symbols for name in rows.symbols], np.bool_)[rows.symbol_id]
        self._rejecter.reject_rows(rows[are_theirs], repeat(reason), batch, detail)
        return rows[~are_theirs]


def _stamps(rows: Books, written_ms: WrittenMs) -> NDArray[np.int64]:
    """(rows,) when each took place. For a snapshot that does not say, Kafka's time counts."""
    return np.where(rows.source_ns == NO_TIME, written_ms * 10**6, rows.source_ns)
