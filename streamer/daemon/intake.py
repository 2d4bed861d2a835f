"""Decides what becomes of rows whose symbol a partition does not serve yet."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import repeat

import numpy as np

from replay.market.books import Books, concat
from streamer.daemon.decisions import Refusal
from streamer.daemon.moving import MovingRows, rows_of
from streamer.daemon.rejecting import Rejecter
from streamer.daemon.roster import Roster, short_name
from streamer.daemon.shared import Shared
from streamer.daemon.source import BookBuilding, Rejected, Update
from streamer.daemon.state import PartitionHeader
from streamer.store.partitions import topic_of


class Intake:
    """A new symbol is admitted if there is room. One that lives elsewhere waits for `Mover`.

    Neither asks the store: a commit places new symbols, and fails if another replica was first.
    """

    def __init__(
        self,
        partition: str,
        header: PartitionHeader,
        roster: Roster,
        rejecter: Rejecter,
        shared: Shared,
        intakes: Callable[[], Iterable["Intake"]],
    ) -> None:
        """`intakes` gives those of all the process's partitions."""
        self.moving = MovingRows()
        self.builder: BookBuilding | None = None  # a source that has one sets it
        self._partition = partition
        self._header = header
        self._roster = roster
        self._rejecter = rejecter
        self._shared = shared
        self._intakes = intakes

    def sort(self, books: Books) -> Books:
        """Take in the batch's new symbols, and return the rows that can be served now."""
        served = self._roster.served
        if served.issuperset(books.symbols):
            return books
        counts = np.bincount(books.symbol_id, minlength=len(books.symbols)).tolist()
        present = {name: rows for name, rows in zip(books.symbols, counts, strict=True) if rows}
        newcomers = [name for name in present if name not in served]
        if not newcomers:
            return books
        if waiting := self._must_wait(newcomers):
            books = self._hold_rows(books, waiting)
        new = {name: present[name] for name in newcomers if name not in waiting}
        return self._admit(books, new, spared=present)

    def must_hold(self, symbol: str) -> bool:
        """True if the symbol's snapshots and updates must wait, as its book may lie elsewhere.

        This is asked before the position moves on, so any sibling with a lag may be behind.
        """
        if symbol in self._roster.served:
            return False
        return bool(self._must_wait([symbol])) or any(
            other._header.lag != 0 and is_same_topic(self._partition, other._partition)
            for other in self._intakes()
            if other is not self
        )

    def hold(self, books: Books, updates: Sequence[Update]) -> Books:
        """Keep the updates and their symbols' rows, and return the other rows."""
        if symbols := {each.symbol for each in updates if each.symbol and each.message.value}:
            books = self._hold_rows(books, symbols)
        placements = self._shared.store.placements.cached
        self.moving.add_updates(
            each  # a lost update of a symbol that nobody knows spoils no book
            for each in updates
            if each.symbol is None
            or each.symbol in self.moving.symbols
            or each.symbol in placements
        )
        return books

    def let_in(self, symbols: Collection[str]) -> Books:
        """The waiting rows of symbols that now live here. Those without a state are admitted."""
        new = {name: 1 for name in symbols if name not in self._roster.served}
        rows = self._with_books_built(self.moving.take(set(symbols)), symbols)
        return self._admit(rows, new, spared=new) if len(rows) else rows

    def turn_away(self, refusal: Refusal) -> None:
        symbol = refusal.symbol
        detail = f"it lives on {refusal.lives_on}; key its messages by symbol"
        rows = self.moving.take_some(symbol, refusal.first_rows, refusal.before_ns)
        if not len(rows):
            return
        assert rows.origin is not None
        origins = set(rows.origin.tolist())
        stand_ins = []
        for update in self.moving.take_updates(symbol):
            if update.message.value and update.message.offset in origins:
                stand_ins.append(update.message.offset)
                cause = f"{symbol}: {detail}"
                self._rejecter.reject(Rejected("other_partition", cause, update.message, symbol))
            elif symbol in self.moving.symbols:
                self.moving.add_updates([update])
        others = rows[~np.isin(rows.origin, stand_ins)]
        self._rejecter.reject_rows(others, repeat("other_partition"), detail)

    def _hold_rows(self, books: Books, symbols: Collection[str]) -> Books:
        assert books.origin is not None
        waits = rows_of(books, symbols)
        self.moving.add(books[waits], self._header.position.record_ms)
        self._rejecter.remember(books.origin[waits])
        self._shared.has_work.set()
        return books[~waits]

    def _with_books_built(self, rows: Books, symbols: Collection[str]) -> Books:
        """The rows, with the book of each update in place of the row that stood in for it."""
        built = []
        offsets = []
        for symbol in symbols:
            if (updates := self.moving.take_updates(symbol)) and self.builder:
                batch = self.builder.build(symbol, updates)
                built.append(batch.books)
                offsets += [each.message.offset for each in updates if each.message.value]
                for rejected in batch.rejects:
                    self._rejecter.reject(rejected)
        if not offsets:
            return rows
        assert rows.origin is not None
        place_of = {origin: place for place, origin in enumerate(rows.origin.tolist())}
        rows = concat([rows[~np.isin(rows.origin, offsets)], *built])
        places = [] if rows.origin is None else [place_of[each] for each in rows.origin.tolist()]
        return rows[np.argsort(places, kind="stable")]

    def _must_wait(self, newcomers: Sequence[str]) -> set[str]:
        """Those that live on another partition, or may prove to have earlier books on one."""
        intakes = list(self._intakes())
        unseen = self._shared.siblings_of([self._partition]) - self._shared.caught_up
        unseen -= {other._partition for other in intakes}
        if unseen or any(other._is_behind(self) for other in intakes):
            return set(newcomers)
        placements = self._shared.store.placements.cached
        here = (self._partition,)
        waiting = {name for name in newcomers if placements.get(name, here) != here}
        for intake in intakes:
            waiting |= intake._roster.served.intersection(newcomers)
            waiting |= intake.moving.symbols.keys() & newcomers
        return waiting

    def _is_behind(self, other: "Intake") -> bool:
        """True if this partition has unread messages from before the other's, in the same topic."""
        header = self._header
        is_earlier = header.position.record_ms < other._header.position.record_ms
        return header.lag != 0 and is_earlier and is_same_topic(self._partition, other._partition)

    def _admit(self, books: Books, new: Mapping[str, int], spared: Collection[str]) -> Books:
        """Admit as many of the `new` symbols as fit, those with the most rows first."""
        if not new:
            return books
        shared = self._shared
        now_ns = shared.source.now_ns()
        rosters = [intake._roster for intake in self._intakes()]
        fit = shared.capacity.make_room(rosters, len(new), spared, now_ns)
        refused = set(sorted(new, key=lambda name: -new[name])[fit:])

        # A symbol's stream is named after its first message, so a repeat of it names the same.
        assert books.origin is not None
        ids, first_rows = np.unique(books.symbol_id, return_index=True)
        epochs = {
            name: short_name(self._header.epoch, self._partition, origin, name)
            for number, origin in zip(ids, books.origin[first_rows].tolist(), strict=True)
            if (name := books.symbols[number]) in new and name not in refused
        }
        self._roster.admit(epochs, now_ns, shared.store.placements.cached)
        if not refused:
            return books
        rows = rows_of(books, refused)
        detail = "it is past the setting max_symbols"
        self._rejecter.reject_rows(books[rows], repeat("too_many_symbols"), detail)
        return books[~rows]


def is_same_topic(partition: str, other: str) -> bool:
    place = topic_of(partition)
    other_place = topic_of(other)
    return place is not None and other_place is not None and place[0] == other_place[0]
