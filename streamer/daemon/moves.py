"""Decides whether a symbol whose rows come on another partition has moved there.

A symbol lives on one partition at a time. When a topic gains partitions or a feed fails over, it
takes its state along, but only once its old partition has been read past the time of the move. A
few stray books never take it.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from adapters.spec import WINDOW
from replay.market.hours import MINUTE_NS
from streamer.daemon.decisions import Answers, Arrival, Decision, Departure, Refusal
from streamer.daemon.loading import load_adapters
from streamer.daemon.moving import Wait
from streamer.daemon.partition import Partition
from streamer.daemon.roster import on_new_base
from streamer.daemon.shared import Shared
from streamer.daemon.siblings import Siblings, has_passed, is_first
from streamer.daemon.snapshots import (
    FRESH_SECONDS,
    PartitionView,
    Placements,
    Snapshots,
    StoredPartition,
    newest_holder,
)
from streamer.daemon.state import Symbols
from streamer.store.commits import CommitLog

# Producers disagree by up to half of this about the time of a move. A symbol that still has books
# on its own partition in the second half has not moved.
_GRACE_SECONDS = 3.0
_SLOWEST_NS = 10 * 10**9
_HANDOVER_SECONDS = 15.0  # for another replica to let a symbol go; then it is fenced


class Incumbent(NamedTuple):
    """A symbol on the partition where it lives."""

    events: int
    last_ns: int
    is_newcomer: bool  # it came from the asking partition, and has not filled a window since
    has_grown: bool  # it has had books since that partition was read past the waiting ones


class Ruling(NamedTuple):
    """What becomes of a symbol's waiting rows. With neither field set, they go on waiting."""

    moves: bool = False
    stray_rows: int | None = None  # so many first rows are rejected, and all that are too old


def rule(wait: Wait, incumbent: Incumbent, latest_ns: int, is_overdue: bool) -> Ruling:
    """The ruling on a symbol's waiting rows, once its own partition has been read past them.

    A first book up to `latest_ns` is a plausible next one.
    """
    if wait.books and (not incumbent.events or incumbent.is_newcomer):
        return Ruling(moves=True)
    if incumbent.last_ns <= wait.earliest_ns < wait.first_ns - _GRACE_SECONDS * 1e9:
        return Ruling(stray_rows=wait.rows_before_earliest)  # a real move may follow them
    if incumbent.has_grown or (is_overdue and not wait.books):
        return Ruling(stray_rows=wait.first_rows)
    if wait.first_ns < incumbent.last_ns:
        return Ruling(stray_rows=0)
    # After a gap no prediction is made before a window has filled, so waiting for one costs none.
    is_convincing = wait.first_ns <= latest_ns or wait.books >= WINDOW or is_overdue
    return Ruling(moves=wait.books > 0 and is_convincing)


class Mover:
    """Settles the waiting rows of this process's partitions. It reads and writes the store."""

    def __init__(
        self,
        shared: Shared,
        partitions: Mapping[str, Partition],
        snapshots: Snapshots,
        view_of: Callable[[str], PartitionView | None],
        decide: Callable[[Partition, Decision], None],
    ) -> None:
        self._shared = shared
        self._store = shared.store
        self._partitions = partitions
        self._snapshots = snapshots
        self._view_of = view_of
        self._decide = decide
        self._siblings = Siblings(shared, partitions, snapshots)
        self._obeyed: dict[Partition, Placements] = {}  # those that it has been checked against
        self._placed_at: dict[str, float] = {}  # by symbol: since when it waits to be let go
        self._looked: dict[str, tuple[int, int]] = {}  # by partition: when, and at how many books
        # The symbol's events when its partition was first seen to have passed a wait.
        self._events_at_pass: dict[tuple[str, str, int], int] = {}

    def work(self) -> None:
        partitions = list(self._partitions.values())
        self._let_go(partitions)
        self._siblings.survey()
        waits = {partition: partition.waits() for partition in partitions}
        self._placed_at = {
            symbol: since
            for symbol, since in self._placed_at.items()
            if any(symbol in waiting for waiting in waits.values())
        }
        self._events_at_pass = {
            key: self._events_at_pass[key]
            for partition in partitions
            for symbol, wait in waits[partition].items()
            if (key := (partition.name, symbol, wait.since_ns)) in self._events_at_pass
        }
        for partition in partitions:
            if waits[partition] and self._is_due(partition, waits[partition]):
                self._settle(partition, waits[partition])

    def _let_go(self, partitions: Sequence[Partition]) -> None:
        """Commit the last state of symbols that another partition has asked for."""
        placements = self._store.announced_placements()
        for partition in partitions:
            is_checked = self._obeyed.get(partition) is placements
            if not is_checked and (symbols := partition.displaced(placements)):
                self._decide(partition, Departure(symbols))
        self._obeyed = dict.fromkeys(partitions, placements)

    def _is_due(self, partition: Partition, waits: dict[str, Wait]) -> bool:
        """Strays may wait for hours, so the store is asked less often the older they are."""
        now_ns = time.time_ns()
        age_ns = now_ns - max(wait.since_ns for wait in waits.values())
        books = sum(wait.books for wait in waits.values())
        looked_ns, books_then = self._looked.get(partition.name, (0, 0))
        if books == books_then and now_ns - looked_ns < min(age_ns / 10 - 1e9, _SLOWEST_NS):
            return False
        self._looked[partition.name] = (now_ns, books)
        return True

    def _settle(self, partition: Partition, waits: dict[str, Wait]) -> None:
        placements = self._store.announced_placements()
        by_origin: dict[str | None, dict[str, Wait]] = {}
        for symbol, wait in waits.items():
            by_origin.setdefault(self._lives_on(symbol, placements), {})[symbol] = wait
        for lives_on, asking in by_origin.items():
            if lives_on is None:
                self._admit(partition, asking)
            elif lives_on == partition.name or not self._shared.source.reads(lives_on):
                self._move(partition, list(asking), lives_on)
            elif view := self._view_of(lives_on):
                self._move(partition, self._judge(partition, asking, lives_on, view), lives_on)

    def _lives_on(self, symbol: str, placements: Placements) -> str | None:
        """A symbol that this process has just admitted is not placed yet."""
        own = (name for name, each in list(self._partitions.items()) if symbol in each.served)
        return placements[symbol][-1] if symbol in placements else next(own, None)

    def _admit(self, partition: Partition, waits: dict[str, Wait]) -> None:
        """Admit the new symbols of which no other partition can have earlier rows."""
        siblings = self._siblings.of(partition)
        placements = self._store.placements.read()  # a sibling may have admitted some meanwhile
        first_here = [
            symbol
            for symbol, wait in waits.items()
            if is_first(symbol, wait, partition.name, siblings)
            and self._lives_on(symbol, placements) is None
        ]
        if first_here:
            self._decide(partition, Arrival(first_here, None, {}, None))

    def _judge(
        self, partition: Partition, waits: dict[str, Wait], lives_on: str, view: PartitionView
    ) -> list[str]:
        """Refuse the rows that are strays, and return the symbols that move."""
        pause_ns = int(self._store.policy().pause_minutes * MINUTE_NS)
        now_ns = time.time_ns()
        silent_ns = 1e9 * self._shared.settings.silent_seconds
        moving: dict[str, Callable[[Wait], bool]] = {}  # each with the test of its rivals
        for symbol, wait in waits.items():
            if not has_passed(view.header, wait, _GRACE_SECONDS / 2):
                continue
            incumbent = self._incumbent(partition, symbol, wait, view)
            if not has_passed(view.header, wait, _GRACE_SECONDS):
                continue
            latest_ns = min(incumbent.last_ns + pause_ns, now_ns + int(_GRACE_SECONDS * 1e9))
            is_overdue = partition.intake.moving.is_full or (
                not wait.books and now_ns > wait.since_ns + silent_ns
            )
            ruling = rule(wait, incumbent, latest_ns, is_overdue)
            if ruling.moves:
                moving[symbol] = partial(_would_move, incumbent, latest_ns)
            elif ruling.stray_rows is not None:
                refusal = Refusal(symbol, lives_on, ruling.stray_rows, incumbent.last_ns)
                self._decide(partition, refusal)
        siblings = self._siblings.of(partition, lives_on) if moving else []
        return [
            symbol
            for symbol, would_move in moving.items()
            if is_first(symbol, waits[symbol], partition.name, siblings, would_move)
        ]

    def _incumbent(
        self, partition: Partition, symbol: str, wait: Wait, view: PartitionView
    ) -> Incumbent:
        if (record := view.records.get(symbol)) is None:
            return Incumbent(0, 0, False, False)
        slot = view.slot_of[symbol]
        events = int(view.readings.next_seq[slot])
        at_pass = self._events_at_pass.setdefault((partition.name, symbol, wait.since_ns), events)
        came_from = self._store.placements.cached.get(symbol, ())[-2:-1]
        is_newcomer = came_from == (partition.name,) and events < record.arrived_seq + WINDOW
        return Incumbent(events, int(view.readings.last_ns[slot]), is_newcomer, events > at_pass)

    def _move(self, partition: Partition, symbols: Sequence[str], origin: str) -> None:
        """Move the symbols here. After a crash at any step, the next owner goes on with it."""
        if not symbols:
            return
        # 1. Name the new partition, unless another one has just done so.
        if origin != partition.name:
            if own := self._partitions.get(origin):
                self._decide(own, Answers())  # which places any that are still new there
            self._store.placements.amend(partial(_moved, symbols, origin, partition.name))
            self._store.announce()
        placements = self._store.placements.cached
        placed = [
            symbol for symbol in symbols if placements.get(symbol, ("",))[-1] == partition.name
        ]
        # 2. Wait until their old partitions have committed their last state.
        held_back: set[str] = set()
        for name in {name for symbol in placed for name in placements[symbol]} - {partition.name}:
            held_back.update(self._held_back(name, placed, placements))
        placed = [symbol for symbol in placed if symbol not in held_back]
        # 3. Take that state.
        lived_on = {name for symbol in placed for name in placements[symbol]}
        stored = {name: each for name in lived_on if (each := self._snapshots.of(name))}
        by_holder: dict[str | None, list[str]] = {}
        for symbol in placed:
            holder = newest_holder(symbol, placements[symbol], stored)
            by_holder.setdefault(holder, []).append(symbol)
        for holder, names in by_holder.items():
            if holder:
                self._bring(partition, names, holder, stored[holder], placements)
            else:
                self._decide(partition, Arrival(names, None, {}, None))

    def _held_back(self, old: str, symbols: Sequence[str], placements: Placements) -> list[str]:
        """Those of the symbols that the old partition may still serve.

        Its owner is given time to let them go, since a fence would interrupt its other symbols.
        """
        if not self._shared.source.reads(old):
            return []
        stored = self._snapshots.of(old, FRESH_SECONDS)
        departures = stored.departures if stored else {}
        staying = []
        for symbol in symbols:
            stays = [moves for moves, name in enumerate(placements[symbol]) if name == old]
            if stays and departures.get(symbol) != stays[-1]:
                staying.append(symbol)
        if not staying:
            return []
        now = time.monotonic()
        since = min(self._placed_at.setdefault(symbol, now) for symbol in staying)
        if own := self._partitions.get(old):
            self._decide(own, Departure(staying))
        elif now < since + _HANDOVER_SECONDS:
            return staying
        else:
            CommitLog(self._store, old).claim()  # its owner starts again, without them
        return []

    def _bring(
        self,
        partition: Partition,
        names: list[str],
        holder: str,
        stored: StoredPartition,
        placements: Placements,
    ) -> None:
        assert stored.symbols is not None
        symbols = stored.symbols.select(names)
        now_ns = self._shared.source.now_ns()
        next_seqs = symbols.states.readings().next_seq.tolist()
        records = []
        for record, seq in zip(symbols.records, next_seqs, strict=True):
            moves = len(placements[record.name]) - 1
            arrived = replace(record, moves=moves, arrived_seq=seq, departed=False)
            if symbols.states.base != partition.base.id:
                arrived = on_new_base(arrived, partition.base, seq, now_ns)
            records.append(arrived)
        adapters, damaged = load_adapters(self._store, partition.base, records)
        symbols = Symbols(records, symbols.states)
        unserved = (stored.snapshot.source_state, stored.snapshot.suspect)
        self._decide(partition, Arrival(names, symbols, adapters, holder, *unserved))
        if damaged:
            self._decide(partition, Answers(damaged))


def _would_move(incumbent: Incumbent, latest_ns: int, wait: Wait) -> bool:
    return rule(wait, incumbent, latest_ns, is_overdue=False).moves


def _moved(
    symbols: Sequence[str], origin: str, target: str, placements: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    still_there = (symbol for symbol in symbols if placements.get(symbol, ("",))[-1] == origin)
    return placements | {symbol: (*placements[symbol], target) for symbol in still_there}
