"""Reading one partition of one topic, whose log may have changed since the store last saw it."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import lt
from typing import NamedTuple

import numpy as np

from replay.wire.ipc import ARROW_MAGIC, declared_rows
from streamer import clock
from streamer.errors import BrokerError
from streamer.sources.kafka.client import Fetched, Member, Reader, TopicPartition
from streamer.store.state import Position

_MAX_QUEUED_BYTES = 16 << 20
_ARROW_ROWS = 65_536  # to a batch, since a small message may unpack to a great many
_CAUGHT_UP_SECONDS = 1.0


class Clients(NamedTuple):
    """What all cursors of one connection read with."""

    member: Member
    reader: Reader
    is_compacted: Callable[[str], bool]  # of a topic


class Loss(NamedTuple):
    """Messages that can no longer be read."""

    detail: str
    offset: int  # the first of them
    messages: int | None  # None if unknown
    position: Position  # from which reading goes on


class Cursor:
    """Queues a partition's unread messages in order, with a Loss wherever some are missing."""

    def __init__(self, partition: TopicPartition, position: Position, clients: Clients) -> None:
        self.partition = partition
        self.position = position  # after all that was taken
        self.queue: deque[Fetched | Loss] = deque()
        self.fetched_at = clock.monotonic()
        self._clients = clients
        self._tail = position  # after all that was queued
        self._known_end = 0  # of the log, when that was last asked for
        self._end_at_pause = 0
        self._caught_up_at = -np.inf
        self._queued_bytes = 0
        self._is_paused = False

    def seek(self) -> None:
        """Start fetching, or go on after Kafka has said that the next offset does not exist.

        Where it can, it fetches the last message again, to see whether the log is still the same.
        """
        first, self._known_end = self._clients.member.bounds(self.partition)
        tail = self._tail
        if tail.next_offset < 0:  # it is new to the store: begin at its start, or at the time given
            offset = self._first_since(tail.record_ms) if tail.record_ms else first
            self.position = self._tail = Position(offset, None, tail.record_ms)
            self._read_from(offset)
        elif tail.next_offset > self._known_end:
            self._find_by_time(f"the partition now ends at {self._known_end}")
        elif tail.next_offset < first:
            self._lose(first, f"the partition now begins at {first}", first - tail.next_offset)
            self._read_from(first)
        else:
            can_check = tail.record_offset == tail.next_offset - 1 >= first
            self._read_from(tail.next_offset - can_check)

    def add(self, fetched: Fetched) -> None:
        """Queue newly fetched messages. Fetching pauses while too many of them pile up."""
        self.fetched_at = clock.monotonic()
        if fetched.offsets[0] == self._tail.record_offset:
            if fetched.record_ms[0] != self._tail.record_ms:
                self._find_by_time("the message before it has changed")
                return
            fetched = fetched.part(1)
        offsets = fetched.offsets
        if not offsets:
            return
        rises = isinstance(offsets, range) or all(map(lt, offsets, offsets[1:]))
        if offsets[0] < self._tail.next_offset or not rises:
            raise BrokerError(f"reading: an offset of {self.partition[0]} came a second time")
        is_piling_up = self._queued_bytes > _MAX_QUEUED_BYTES
        start = 0
        for gap in self._compacted_gaps(fetched):
            self._enqueue(fetched.part(start, gap))
            missing = offsets[gap] - self._tail.next_offset
            self._lose(offsets[gap], "the topic's cleanup.policy is compact", missing)
            start = gap
        self._enqueue(fetched.part(start) if start else fetched)
        if is_piling_up:
            self._end_at_pause = self._tail.next_offset + self._unfetched()
            self._clients.reader.stop_reading(self.partition)
            self._is_paused = True

    def skip(self, next_offset: int) -> None:
        """Pass over a record batch that cannot be unpacked."""
        if next_offset > self._tail.next_offset:
            missing = next_offset - self._tail.next_offset
            self._lose(next_offset, "its batch is damaged or too large to unpack", missing)
        self._read_from(self._tail.next_offset)

    def take_loss(self) -> Loss | None:
        if not self.queue or not isinstance(loss := self.queue[0], Loss):
            return None
        self.queue.popleft()
        self.position = loss.position
        return loss

    def peek(self, until_ms: float = np.inf) -> Fetched:
        """The next messages, up to the first with a later timestamp than this. They stay queued."""
        if not self.queue or isinstance(fetched := self.queue[0], Loss):
            return Fetched((), (), (), ())
        if until_ms == np.inf:
            return fetched
        written_ms = np.maximum.accumulate(list(fetched.record_ms))
        return fetched.part(0, int(written_ms.searchsorted(until_ms, "right")))

    def take(self, fetched: Fetched) -> None:
        """Move past these messages, which are all or the first of those that `peek` gave."""
        count = len(fetched.offsets)
        head = self.queue.popleft()
        assert isinstance(head, Fetched)
        if count < len(head.offsets):
            self.queue.appendleft(head.part(count))
        self.position = _position_after(fetched)
        self._queued_bytes = self._queued_bytes - _size(fetched) if self.queue else 0
        if self._is_paused and self._queued_bytes < _MAX_QUEUED_BYTES // 2:
            self._read_from(self._tail.next_offset)

    def has_fetched_all(self) -> bool:
        return not self._unfetched()

    def next_ms(self) -> int:
        """The timestamp of the next message, or 0 if none has been fetched."""
        return head.record_ms[0] if self.queue and isinstance(head := self.queue[0], Fetched) else 0

    def known_until_ms(self) -> float:
        """A timestamp up to which `peek` gives every message. Later ones may be unfetched."""
        if self.queue and isinstance(head := self.queue[0], Fetched):
            return max(head.record_ms) if len(self.queue) > 1 or self._unfetched() else np.inf
        return self.position.record_ms if self.queue or self._unfetched() else np.inf

    def lag(self) -> int:
        """How many messages have not been taken yet."""
        queued = sum(len(each.offsets) for each in self.queue if isinstance(each, Fetched))
        unfetched = self._unfetched()
        if not unfetched:
            self._caught_up_at = clock.monotonic()
        return queued + unfetched

    def _unfetched(self) -> int:
        if self._is_paused:
            return max(self._end_at_pause - self._tail.next_offset, 1)
        return self._clients.reader.lag(self.partition, self._known_end)

    def _find_by_time(self, sign: str) -> None:
        """Go on by Kafka's timestamp, since the stored offset means nothing in a changed log."""
        offset = self._first_since(self._tail.record_ms)
        self._lose(offset, f"{sign}, so the topic was made anew or cut short", None)
        self._read_from(offset)

    def _first_since(self, record_ms: int) -> int:
        # The end is asked for first, or a message that came in between would be passed over.
        _, self._known_end = self._clients.member.bounds(self.partition)
        found = self._clients.member.first_since(self.partition, record_ms)
        return self._known_end if found is None else found

    def _read_from(self, offset: int) -> None:
        self._is_paused = False
        self._clients.reader.read_from(self.partition, offset)

    def _lose(self, next_offset: int, cause: str, messages: int | None) -> None:
        gone = self._tail.next_offset
        detail = f"offset {gone} is gone: {cause}; going on from {next_offset}"
        self._tail = Position(next_offset, None, self._tail.record_ms)
        self.queue.append(Loss(detail, gone, messages, self._tail))

    def _compacted_gaps(self, fetched: Fetched) -> list[int]:
        """The messages before which compaction may have removed others.

        Transactions leave gaps in the offsets too. So a gap counts only in a compacted topic, and
        not at the very end of its log, which Kafka never compacts.
        """
        offsets = fetched.offsets
        if offsets[-1] - self._tail.next_offset + 1 == len(offsets):
            return []
        at_the_end = clock.monotonic() < self._caught_up_at + _CAUGHT_UP_SECONDS
        if at_the_end or not self._clients.is_compacted(self.partition[0]):
            return []
        steps = np.diff(offsets, prepend=self._tail.next_offset - 1)
        return list(np.flatnonzero(steps > 1))

    def _enqueue(self, fetched: Fetched) -> None:
        if not fetched.offsets:
            return
        if any(map(bytes.startswith, filter(None, fetched.values), repeat(ARROW_MAGIC))):
            self.queue.extend(_arrow_batches(fetched))
        else:
            self.queue.append(fetched)
        self._queued_bytes += _size(fetched)
        self._tail = _position_after(fetched)


def _arrow_batches(fetched: Fetched) -> Iterator[Fetched]:
    start = 0
    rows = 0
    for end, value in enumerate(fetched.values, 1):
        rows += declared_rows(value) if value and value.startswith(ARROW_MAGIC) else 1
        if rows >= _ARROW_ROWS or end == len(fetched.values):
            yield fetched.part(start, end)
            start = end
            rows = 0


def _position_after(fetched: Fetched) -> Position:
    last = int(fetched.offsets[-1])
    return Position(last + 1, last, fetched.record_ms[-1])


def _size(fetched: Fetched) -> int:
    """In bytes, with some for each message, so that empty ones count too."""
    return sum(map(len, filter(None, fetched.values))) + 200 * len(fetched.values)
