"""How one book follows its snapshots and updates: steps 2 and 3 of the builder."""

from bisect import insort
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from operator import attrgetter

import msgspec

from replay.market.books import NO_TIME
from replay.market.ladder import Ladder
from replay.market.messages import FETCHED, NO_NUMBER, UPDATE, Messages

NO_SNAPSHOT, GAP, STALE = "no_snapshot", "sequence_gap", "stale_update"
_MAX_FETCHED = 64  # snapshots of one book that wait for its updates
_RECENT_UPDATES = 10_000
_RECENT_LEVELS = 2**19


class MessageRow(msgspec.Struct, gc=False):
    """One message of a batch: the fields by which it is judged, and the row that has its levels."""

    kind: int
    previous: int
    sequence: int
    levels: int  # how many it holds
    ts_ns: int
    batch: Messages
    row: int


class BuildPlan:
    """What is to be done with each message of a batch, decided before any level is changed.

    A message from an earlier batch that is applied again gets a further row, after the batch's own.
    """

    def __init__(self, messages: Messages) -> None:
        self.parts = [messages]
        self.applied: dict[FullBook, list[int]] = defaultdict(list)
        self.given: list[int] = []  # the rows that give a book or a trade, in order
        self.after_loss: list[int] = []  # those of them that open a run
        self.unused: dict[int, str] = {}  # the first reason for which each gave no row

    def again(self, message: MessageRow, place: int) -> int:
        """A new row for this message, with the `origin` of the row at `place`."""
        origin = self.parts[0][place : place + 1].origin
        self.parts.append(replace(message.batch[message.row : message.row + 1], origin=origin))
        return len(self.parts[0]) + len(self.parts) - 2


class Recent:
    """The latest updates of all books, kept in case a fetched snapshot comes late.

    Each keeps its whole batch in memory, so they are limited by the count of levels too.
    """

    def __init__(self) -> None:
        self.updates: deque[tuple[int, FullBook, MessageRow]] = deque(maxlen=_RECENT_UPDATES)
        self.levels_seen = 0  # an update's first item is this count at its time

    def advance(self, levels: int) -> None:
        while self.updates and self.updates[0][0] < self.levels_seen - _RECENT_LEVELS:
            self.updates.popleft()
        self.levels_seen += levels


@dataclass(slots=True, eq=False)
class FullBook:
    """A full book, and how far its messages have come."""

    ladder: Ladder = field(default_factory=Ladder)
    is_known: bool = False  # whether the ladder is right
    sequence: int = NO_NUMBER  # of the last message applied
    depth: int = 0  # the levels in its last snapshot
    has_lost: bool = False  # whether updates are missing since the last row that it gave
    applied: int = 0  # messages
    newest: int = NO_NUMBER  # the last update's number, whether or not it was applied
    fetched: list[MessageRow] = field(default_factory=list)  # snapshots that wait, by number

    def lose(self) -> None:
        self.is_known = False
        self.has_lost = True

    def follow(self, message: MessageRow, plan: BuildPlan, recent: Recent) -> None:
        """Apply a snapshot or an update, or note why it cannot be applied."""
        reason = None
        if message.kind == UPDATE:
            self.newest = message.sequence
            if message.sequence != NO_NUMBER:
                recent.updates.append((recent.levels_seen, self, message))
            reason = _misfit(self.sequence, message) if self.is_known else NO_SNAPSHOT
        if reason:
            plan.unused.setdefault(message.row, reason)
            if reason != STALE:
                self.lose()
        elif message.kind == FETCHED and self._is_out_of_step(message):
            self._keep_for_later(message, plan)
        else:
            self._take(message, message.row, plan)
        while self.fetched and self.fetched[0].sequence < self.newest:
            self._restart(self.fetched.pop(0), message.row, plan, recent)

    def _take(
        self, message: MessageRow, row: int, plan: BuildPlan, gives_book: bool = True
    ) -> None:
        plan.applied[self].append(row)
        self.is_known = True
        self.sequence = message.sequence
        self.applied += 1
        if message.kind != UPDATE:
            self.depth = message.levels
        if gives_book and message.ts_ns != NO_TIME:
            plan.given.append(row)
            if self.has_lost:
                plan.after_loss.append(row)
            self.has_lost = False

    def _is_out_of_step(self, snapshot: MessageRow) -> bool:
        """Whether a fetched snapshot must wait for updates. A timed poll without any need not."""
        if snapshot.sequence == NO_NUMBER:
            return False
        if not self.is_known or self.sequence == NO_NUMBER:
            return snapshot.sequence < self.newest
        is_poll = self.newest == NO_NUMBER and snapshot.ts_ns != NO_TIME
        return not is_poll or snapshot.sequence < self.sequence

    def _keep_for_later(self, snapshot: MessageRow, plan: BuildPlan) -> None:
        """Keep a snapshot until the updates pass it. If it is timed and new, it is a book too."""
        row = snapshot.row
        if snapshot.ts_ns != NO_TIME and snapshot.sequence >= self.newest:
            plan.given.append(row)
        elif self.newest == NO_NUMBER:
            plan.unused.setdefault(row, "bad_time")
        alone = snapshot.batch[row : row + 1]
        alone = Messages.of(alone, FETCHED, snapshot.levels, alone.packed()[0].copy())
        kept = msgspec.structs.replace(snapshot, batch=alone, row=0)
        insort(self.fetched, kept, key=attrgetter("sequence"))
        del self.fetched[:-_MAX_FETCHED]

    def _restart(self, snapshot: MessageRow, place: int, plan: BuildPlan, recent: Recent) -> None:
        """Go back to a fetched snapshot, if the updates since are all there.

        Even a book that is up to date gains by it: the levels beyond its first snapshot are known
        only where they have changed since.
        """
        chain = [snapshot]
        for _, book, update in recent.updates:
            if book is self and update.sequence > chain[-1].sequence:
                if _misfit(chain[-1].sequence, update):
                    return
                chain.append(update)
        was_known = self.is_known
        if chain[-1].sequence >= max(self.newest, self.sequence if was_known else 0):
            for message in chain:
                is_news = not was_known and message is not snapshot
                self._take(message, plan.again(message, place), plan, gives_book=is_news)


def _misfit(held: int, update: MessageRow) -> str | None:
    """Why the update cannot be applied to a book that is at number `held`, if it cannot."""
    if update.previous == held or NO_NUMBER in (held, update.previous, update.sequence):
        return None
    if update.sequence <= held:
        return STALE
    # Sizes are absolute, so the part of an update that the book already holds does no harm.
    return None if update.previous < held else GAP
