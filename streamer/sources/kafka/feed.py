"""The daemon on Kafka: poll, decode, predict, send."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import repeat
from operator import ge

import numpy as np
import structlog
from numpy.typing import NDArray

from replay.wire.ipc import ARROW_MAGIC
from streamer.daemon.buffer import MAX_EVENTS
from streamer.daemon.daemon import Daemon
from streamer.daemon.partition import Partition
from streamer.errors import BrokerError, Fenced
from streamer.sources.kafka.client import RETRY_SECONDS, Consumer, Fetched, Place
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.output import Output
from streamer.sources.kafka.position import Positions
from streamer.store.store import kafka_partition

log = structlog.get_logger(__name__)
_POLL_SECONDS = 0.1
_REPORT_SECONDS = 0.5
_PROBE_SECONDS = 10.0
_BEHIND_SECONDS = 5.0
_MOST_UNCOMMITTED = 3 * MAX_EVENTS  # what an owner can have sent past its last commit
_ARROW_MESSAGES = 4


class Feed:
    """One connection to Kafka."""

    def __init__(self, daemon: Daemon, consumer: Consumer, output: Output, health: Health) -> None:
        self._daemon, self._consumer, self._output, self._health = daemon, consumer, output, health
        daemon.context.flush = output.flush
        self._positions = Positions(consumer, daemon.meter)
        self._missing: list[str] = []  # topics
        self._owned: dict[
            Place, tuple[Partition, object]
        ] = {}  # each with the token of its assignment
        self._not_before: dict[Place, float] = {}
        self._shown: dict[Place, int] = {}  # the offsets that Kafka has been told
        self._reported = self._heard = time.monotonic()

    def run(self, stopping: Callable[[], bool]) -> None:
        self._probe()
        while not stopping():
            polled = self._consumer.poll(_POLL_SECONDS)
            arrived, sought = time.perf_counter(), self._follow_assignment()
            for fetched in (
                part
                for whole in polled.fetched
                if whole.place not in sought
                for part in self._new(whole)
            ):
                if partition := self._daemon.partitions.get(kafka_partition(*fetched.place)):
                    self._serve(partition, fetched, arrived)
                    self._daemon.commit_full()
            for place in polled.out_of_range:
                if place in self._owned and place not in sought:
                    self._positions.seek(place, self._owned[place][0])
            self._daemon.tick()
            self._report(bool(polled.fetched))
        for name in list(self._daemon.partitions):
            self._daemon.release(name)
        self._show_offsets(wait=True)

    def _new(self, fetched: Fetched) -> list[Fetched]:
        partition = self._daemon.partitions.get(kafka_partition(*fetched.place))
        unread = self._positions.unread(partition, fetched) if partition else None
        return _parts(unread) if unread else []

    def _serve(self, partition: Partition, fetched: Fetched, arrived: float) -> None:
        offsets, values = fetched.offsets, fetched.values
        if any(map(ge, (partition.state.next_offset - 1, *offsets), offsets)):
            raise BrokerError(f"reading: an offset of {partition.name} came a second time")

        def message_at(offset: int) -> bytes | None:
            value = values[bisect_left(offsets, offset)] if offset >= offsets[0] else None
            return None if value is None or value.startswith(ARROW_MAGIC) else value

        decoded = partition.decoder.decode(values, fetched.keys)
        for index, reason, detail in decoded.rejects:
            partition.reject(reason, detail, offsets[index], values[index])
        if len(books := decoded.books):
            books.origin = _array(offsets)[books.origin]
            step = self._daemon.process(partition, books, message_at)
            self._output.send_predictions(step, partition.engine.models, fetched.place[1])
            self._daemon.meter.time_batch(time.perf_counter() - arrived, len(step.marks))
        partition.state.next_offset = offsets[-1] + 1
        partition.state.record_offset, partition.state.record_ms = (
            offsets[-1],
            fetched.record_ms[-1],
        )

    def _follow_assignment(self) -> list[Place]:
        """Let go of what was revoked, and claim what is assigned. What was fetched of the latter is stale."""
        assigned = self._consumer.assignment.current
        for place, (partition, token) in list(self._owned.items()):
            if partition.name not in self._daemon.partitions:
                # Taken by another process. If we have only slept through a rebalance, Kafka is about to tell us.
                self._not_before[place] = time.monotonic() + RETRY_SECONDS
                del self._owned[place]
            elif assigned.get(place) is not token:
                self._daemon.release(partition.name)
                del self._owned[place]
        if len(self._owned) == len(assigned):
            return []
        new = [
            place
            for place in assigned
            if place not in self._owned and time.monotonic() >= self._not_before.get(place, 0)
        ]
        for place in new:
            with suppress(Fenced):
                self._owned[place] = self._daemon.claim(kafka_partition(*place)), assigned[place]
                self._positions.seek(place, self._owned[place][0])
        return new

    def _report(self, heard: bool) -> None:
        now = time.monotonic()
        self._heard = now if heard else self._heard
        if now < self._reported + _REPORT_SECONDS:
            return
        self._reported = now
        self._health.last()
        for place, (partition, _) in self._owned.items():
            self._note_lag(partition, self._consumer.lag(place))
        self._show_offsets(wait=False)
        if now > self._heard + _PROBE_SECONDS:
            self._heard = now
            self._probe()

    def _probe(self) -> None:
        """A client goes as quiet without its broker, or its topic, as it does without messages."""
        if self._owned:
            self._consumer.bounds(next(iter(self._owned)))
            self._missing = []
            return
        existing = self._consumer.topics()
        missing = [
            name
            for name in self._daemon.settings.topic
            if not any(map(fnmatchcase, existing, repeat(name)))
        ]
        for name in sorted(set(missing) - set(self._missing)):
            log.warning(f"the topic {name} does not exist, or may not be read; waiting for it")
        self._missing = missing

    def _note_lag(self, partition: Partition, lag: int | None) -> None:
        state = partition.state
        state.lag, age = lag, time.time() - state.record_ms / 1000
        state.behind_seconds = age if lag and state.record_ms and age > _BEHIND_SECONDS else 0.0
        served = partition.counts["served"] - partition.at_claim.state.counts.get("served", 0)
        partition.repeating &= lag != 0 and served < _MOST_UNCOMMITTED

    def _show_offsets(self, wait: bool) -> None:
        """Only so that Kafka's tools show the lag. Where to go on from is in the store."""
        durable = {
            place: partition.durable.state.next_offset
            for place, (partition, _) in self._owned.items()
        }
        if moved := {
            place: offset
            for place, offset in durable.items()
            if offset > -1 and offset != self._shown.get(place)
        }:
            self._consumer.commit(moved, wait)
            self._shown |= moved


def _parts(fetched: Fetched) -> list[Fetched]:
    """Arrow messages a few at a time, since each may unpack to a great many books."""
    if not any(map(bytes.startswith, filter(None, fetched.values), repeat(ARROW_MAGIC))):
        return [fetched]
    return [
        fetched.part(slice(at, at + _ARROW_MESSAGES))
        for at in range(0, len(fetched.values), _ARROW_MESSAGES)
    ]


def _array(offsets: Sequence[int]) -> NDArray[np.int64]:
    return (
        np.arange(offsets.start, offsets.stop)
        if isinstance(offsets, range)
        else np.array(offsets, np.int64)
    )
