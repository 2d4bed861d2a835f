"""Tells a stretch that repeats stored rows from one whose time merely goes back."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import groupby, islice
from typing import NamedTuple

from replay.market.sampling import MOST_IDLE_PERIODS, Sampling
from streamer.daemon.lookup import Stored

NEW, REPEAT, UNDECIDED = range(3)
_MOST_MISSED = 4  # stored events that a sampled stretch may pass without repeating two


class NewestBook(NamedTuple):
    """The last book that the engine accepted, which the sampling may have left out."""

    fingerprint: int
    is_stored: bool


class Comparison:
    """Follows one symbol's books, or its trades, through the stored ones up to `end_ns`.

    Two rows in a row that equal two stored rows in a row confirm a repeat, and so does reaching the
    last stored row. Within the last stamp nothing less counts, as a book may return to an earlier
    state and two trades may be identical.
    """

    def __init__(self, stored: Stored, end_ns: int, at_new_source: bool, are_books: bool) -> None:
        self.stored = stored
        self.end_ns = end_ns
        self.last_ns = -(2**63)  # of the last row that was decided
        self.is_over = False
        self._may_open_at_end = at_new_source
        self._are_books = are_books
        self._cursor: int | None = None  # the stored row that a confirmed stretch repeats next

    def load(self, stored: Stored) -> None:
        """Go on with the stored rows that follow those in hand."""
        self._cursor = None if self._cursor is None else 0
        self.stored = stored

    def decide(self, times: list[int], prints: list[int]) -> list[int]:
        """NEW, REPEAT or UNDECIDED for each row. Undecided ones are the last, and come again."""
        outcomes: list[int] = []
        while len(outcomes) < len(times):
            row = len(outcomes)
            if times[row] < self.stored.expired_ns:
                decided = [REPEAT]
            else:
                decided = self._stretch(times, prints, row)
            outcomes += decided
            if decided[0] == NEW:
                for new in range(row, len(outcomes)):
                    self._note_new(times[new], prints[new])
            else:
                self.is_over = False
            if decided[0] != UNDECIDED:
                self.last_ns = times[len(outcomes) - 1]
                self._may_open_at_end = False
        return outcomes

    def _stretch(self, times: list[int], prints: list[int], row: int) -> list[int]:
        """The outcomes for the row, and for as many after it as are decided with it."""
        if self._cursor is not None:
            if self._equals(self._cursor, times[row], prints[row]):
                self._cursor += 1
                return [REPEAT]
            if self._are_books and self._equals(self._cursor - 1, times[row], prints[row]):
                return [REPEAT]
        at_end = times[row] >= self.end_ns
        if at_end and not self._may_open_at_end:
            return [NEW]
        for start in self._places(times[row], prints[row]):
            end, cursor = self._follow(times, prints, row, start)
            has_returned = end < len(times) and times[end] >= self.end_ns
            if self._is_last(cursor) or (not at_end and (cursor - start > 1 or has_returned)):
                self._cursor = cursor
                return [REPEAT] * (end - row)
            if end == len(times):
                return [UNDECIDED] * (end - row)
        return [NEW]

    def _follow(self, times: list[int], prints: list[int], row: int, at: int) -> tuple[int, int]:
        """The first row, and the first stored row, at which the two differ."""
        start = at
        while row < len(times):
            if self._equals(at, times[row], prints[row]):
                at += 1
            elif not (self._are_books and self._equals(at - 1, times[row], prints[row])):
                break
            row += 1
            if self._is_last(at) and at > start:
                break
        return row, at

    def _places(self, ts_ns: int, fingerprint: int) -> Iterable[int]:
        times = self.stored.times
        same_stamp = range(bisect_left(times, ts_ns), bisect_right(times, ts_ns))
        return (at for at in same_stamp if self.stored.prints[at] == fingerprint)

    def _equals(self, at: int, ts_ns: int, fingerprint: int) -> bool:
        stored = self.stored
        is_stored = 0 <= at < len(stored.times)
        return is_stored and stored.prints[at] == fingerprint and stored.times[at] == ts_ns

    def _is_last(self, cursor: int) -> bool:
        return cursor == len(self.stored.times) and self.stored.goes_on_ns is None

    def _note_new(self, ts_ns: int, fingerprint: int) -> None:
        """A row past the end is about to be stored, and a later one of its batch may repeat it."""
        self.is_over |= ts_ns > self.end_ns
        if ts_ns >= self.end_ns and self.stored.goes_on_ns is None:
            self.stored.times.append(ts_ns)
            self.stored.prints.append(fingerprint)
            self.end_ns = ts_ns
            self._cursor = None


class SampledComparison(Comparison):
    """The same for books that were sampled, of which the journal has only some.

    A stretch that holds two of the next few stored books is a repeat up to the end. One that
    would give more than a few events without passing a stored one lies in a gap, and is new.
    Within the last stamp, a repeat ends with the newest book that the engine has accepted.
    """

    def __init__(
        self, stored: Stored, end_ns: int, sampling: Sampling, newest: NewestBook | None
    ) -> None:
        """If the newest book is not known, all of the last stamp belongs to a repeat."""
        super().__init__(stored, end_ns, at_new_source=False, are_books=True)
        self._sampling = sampling
        self._gap = range(0)  # times of which the journal is known to have nothing
        self._newest = newest
        self._repeated_at_end = 0  # how many of `_known_at_end` the stretch has repeated

    def _stretch(self, times: list[int], prints: list[int], row: int) -> list[int]:
        if times[row] > self.end_ns or (times[row] == self.end_ns and self._cursor is None):
            return [NEW]
        if times[row] == self.end_ns and self._newest is not None:
            return self._within_last_stamp(times, prints, row, self._known_at_end(self._newest))
        self._repeated_at_end = 0
        if self._cursor is not None:
            return [REPEAT]
        if times[row] in self._gap:
            return [NEW]
        first = bisect_left(self.stored.times, times[row])
        beyond = self._beyond_upcoming(first)
        upcoming = set(self.stored.prints[first:beyond])
        repeated: set[int] = set()
        passed = first  # stored events
        steps = 0  # towards events of its own, since the last of those
        for end in range(row, len(times)):
            goes_back_again = end > row and times[end] < times[end - 1]
            if times[end] > self.end_ns or goes_back_again:
                if repeated or (not upcoming and end - row > 1):
                    return self._confirm(times, row, end)
                return [NEW] * (end - row)
            repeated |= upcoming & {prints[end]}
            if len(repeated) > 1:
                return self._confirm(times, row, end + 1)
            at = bisect_left(self.stored.times, times[end])
            if at > beyond:  # this row may yet open a repeat
                return [NEW] * (end - row)
            steps = steps + self._is_step(times, prints, end) if end > row and at == passed else 0
            passed = at
            if steps > _MOST_MISSED * self._sampling.every:
                self._gap = range(times[end], self.stored.next_after(times[end] - 1) or self.end_ns)
                return [NEW] * (end + 1 - row)
        return [UNDECIDED] * (len(times) - row)

    def _confirm(self, times: list[int], row: int, end: int) -> list[int]:
        """These rows are a repeat, but for those of the last stamp, which are decided next."""
        self._cursor = 0
        return [REPEAT] * (bisect_left(times, self.end_ns, row, end) - row)

    def _within_last_stamp(
        self, times: list[int], prints: list[int], row: int, known: list[int]
    ) -> list[int]:
        """Rows before the next known book were sampled out. If it never comes, they are new."""
        if self._repeated_at_end == len(known):
            return [NEW]
        for end in range(row, len(times)):
            if times[end] != self.end_ns:
                return [NEW] * (end - row)
            if prints[end] == known[self._repeated_at_end]:
                self._repeated_at_end += 1
                return [REPEAT] * (end + 1 - row)
        return [UNDECIDED] * (len(times) - row)

    def _known_at_end(self, newest: NewestBook) -> list[int]:
        """The fingerprints of the books that the last stamp is known to have had, in order."""
        if self._sampling.clock_ns:  # a tick of this stamp may hold the book of an earlier one
            return [newest.fingerprint]
        times = self.stored.times
        same_stamp = slice(bisect_left(times, self.end_ns), bisect_right(times, self.end_ns))
        known = self.stored.prints[same_stamp].tolist()
        return known if newest.is_stored else [*known, newest.fingerprint]

    def _note_new(self, ts_ns: int, fingerprint: int) -> None:
        if ts_ns >= self.end_ns:
            self._newest = NewestBook(fingerprint, is_stored=True)
        super()._note_new(ts_ns, fingerprint)

    def _beyond_upcoming(self, first: int) -> int:
        """Where the next few stored books end. One that stood for many ticks counts once."""
        prints = self.stored.prints[first : first + _MOST_MISSED * (MOST_IDLE_PERIODS + 1)]
        return first + sum(len(list(same)) for _, same in islice(groupby(prints), _MOST_MISSED))

    def _is_step(self, times: list[int], prints: list[int], row: int) -> bool:
        """True if the row brings the sampling closer to an event than the one before it did."""
        if period_ns := self._sampling.period_ns or self._sampling.clock_ns:
            return times[row] // period_ns != times[row - 1] // period_ns
        is_changed = prints[row] != prints[row - 1]
        return is_changed or (not self._sampling.changed and times[row] != times[row - 1])
