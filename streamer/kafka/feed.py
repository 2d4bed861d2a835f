"""The daemon on Kafka: poll, decode, predict, send."""

import gc
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import repeat
from operator import ge

import numpy as np
import structlog
from msgspec.structs import replace
from numpy.typing import NDArray

from replay.messages.ipc import ARROW_MAGIC
from streamer.daemon.buffer import MAX_EVENTS
from streamer.daemon.daemon import Daemon
from streamer.daemon.meter import Meter
from streamer.daemon.partition import Partition
from streamer.errors import BrokerError, Fenced, StreamerError
from streamer.kafka.client import Consumer, Fetched, Library, Place
from streamer.kafka.output import Output
from streamer.settings import Settings
from streamer.store.store import Store, kafka_partition, topic_of

log = structlog.get_logger(__name__)
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_REPORT_SECONDS = 0.5
_PROBE_SECONDS = 10.0  # a client that has lost its broker only goes quiet, so a quiet one is asked a question
_BEHIND_SECONDS = 5.0
_MOST_UNCOMMITTED = 3 * MAX_EVENTS  # what an owner can have sent past its last commit
_ARROW_MESSAGES = 4


def reads(settings: Settings) -> Callable[[str], bool]:
    """Whether a partition of the store belongs to one of the topics."""
    if any(fnmatchcase(settings.output_topic, topic) for topic in settings.topic):
        raise StreamerError(f"wrong setting topic: it takes in the output topic, {settings.output_topic}")
    return lambda name: (place := topic_of(name)) is not None and any(fnmatchcase(place[0], t) for t in settings.topic)


def join_group(store: Store, group: str) -> None:
    """Two groups on one store would take each other's partitions for ever."""
    if (fixed := store.amend(lambda policy: replace(policy, group=policy.group or group)).group) != group:
        raise StreamerError(f"the setting group is {group}, but the store belongs to the consumer group {fixed}")


def serve(daemon: Daemon, library: Library, stopping: Callable[[], bool]) -> None:
    """Until asked to stop. After trouble with the broker, each partition goes on from its last commit."""
    settings, last_cause = daemon.settings, ""
    while not stopping():
        try:
            with (
                closing(library.producer(settings, settings.output_topic)) as producer,
                closing(library.consumer(settings)) as consumer,
            ):
                log.info("connected", brokers=settings.brokers, topics=settings.topic, output=settings.output_topic)
                daemon.meter.connected, last_cause = True, ""
                output = Output(producer, settings.format == "arrow", partial(_waited, daemon.meter, stopping))
                Feed(daemon, consumer, output).run(stopping)
        except BrokerError as error:
            if last_cause != (last_cause := str(error)) and not stopping():
                log.warning(f"{error}; trying again")
            daemon.meter.connected = False
            for name in list(daemon.partitions):
                daemon.drop(name)
            daemon.tick()
            gc.collect()  # a client that failed to connect keeps its sockets in a cycle of references
            time.sleep(_RETRY_SECONDS)


def _waited(meter: Meter, stopping: Callable[[], bool], confirmed: bool) -> None:
    """The client keeps trying for minutes. Meanwhile the daemon is alive but not ready, and can be stopped."""
    if meter.connected and not confirmed:
        log.warning("Kafka does not confirm the predictions; reading waits until it does")
    elif confirmed and not meter.connected:
        log.info("Kafka has confirmed the predictions")
    meter.connected, meter.alive_at = confirmed, time.monotonic()
    if stopping() and not confirmed:
        log.info("the next owner repeats what was not committed")
        raise BrokerError("Kafka has not confirmed the last predictions")


class Feed:
    """One connection to Kafka."""

    def __init__(self, daemon: Daemon, consumer: Consumer, output: Output) -> None:
        self._daemon, self._consumer, self._output = daemon, consumer, output
        daemon.context.flush = output.flush
        self._owned: dict[Place, tuple[Partition, object]] = {}  # each with the token of its assignment
        self._not_before: dict[Place, float] = {}
        self._shown: dict[Place, int] = {}  # the offsets that Kafka has been told
        self._reported = self._heard = time.monotonic()

    def run(self, stopping: Callable[[], bool]) -> None:
        while not stopping():
            polled = self._consumer.poll(_POLL_SECONDS)
            arrived, sought = time.perf_counter(), self._follow_assignment()
            for fetched in (part for whole in polled.fetched if whole.place not in sought for part in _parts(whole)):
                if partition := self._daemon.partitions.get(kafka_partition(*fetched.place)):
                    self._serve(partition, fetched, arrived)
                    self._daemon.commit_full()
            for place in polled.out_of_range:
                if place in self._owned and place not in sought:
                    self._seek(place, self._owned[place][0])
            self._daemon.tick()
            self._report(bool(polled.fetched))
        for name in list(self._daemon.partitions):
            self._daemon.release(name)
        self._show_offsets(wait=True)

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
        partition.state.record_ms = fetched.record_ms

    def _follow_assignment(self) -> list[Place]:
        """Let go of what was revoked, and claim what is assigned. What was fetched of the latter is stale."""
        assigned = self._consumer.assignment.current
        for place, (partition, token) in list(self._owned.items()):
            if partition.name not in self._daemon.partitions:
                # Taken by another process. If we have only slept through a rebalance, Kafka is about to tell us.
                self._not_before[place] = time.monotonic() + _RETRY_SECONDS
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
                self._seek(place, self._owned[place][0])
        return new

    def _seek(self, place: Place, partition: Partition) -> None:
        """To the partition's next offset or, if Kafka no longer has that, to the first message that is new to us."""
        state, (first, end) = partition.state, self._consumer.bounds(place)
        offset = max(state.next_offset, first)
        if offset > end:  # the topic was made anew, or its log cut short
            found = self._consumer.first_after(place, state.record_ms)
            offset = end if found is None else found
        if 0 <= state.next_offset != offset:
            lost = max(offset - state.next_offset, 0)
            detail = f"offset {state.next_offset} is not in Kafka, which has {first} to {end}; going on from {offset}"
            log.error("offsets lost", topic=place[0], partition=place[1], messages=lost, detail=detail)
            self._daemon.meter.lost_offsets += max(lost, 1)
            partition.reject("offsets_lost", detail, state.next_offset, None)
            partition.engine.sequencer.lose()
            partition.decoder.lose()
        state.next_offset = offset
        self._consumer.seek(place, offset)

    def _report(self, heard: bool) -> None:
        now = time.monotonic()
        self._heard = now if heard else self._heard
        if now < self._reported + _REPORT_SECONDS:
            return
        self._reported = now
        for place, (partition, _) in self._owned.items():
            self._note_lag(partition, self._consumer.lag(place))
        self._show_offsets(wait=False)
        if self._owned and now > self._heard + _PROBE_SECONDS:
            self._heard = now
            self._consumer.bounds(next(iter(self._owned)))

    def _note_lag(self, partition: Partition, lag: int | None) -> None:
        state = partition.state
        state.lag, age = lag, time.time() - state.record_ms / 1000
        state.behind_seconds = age if lag and state.record_ms and age > _BEHIND_SECONDS else 0.0
        served = partition.counts["served"] - partition.at_claim.state.counts.get("served", 0)
        partition.repeating &= lag != 0 and served < _MOST_UNCOMMITTED

    def _show_offsets(self, wait: bool) -> None:
        """Only so that Kafka's tools show the lag. Where to go on from is in the store."""
        durable = {place: partition.durable.state.next_offset for place, (partition, _) in self._owned.items()}
        if moved := {
            place: offset for place, offset in durable.items() if offset > -1 and offset != self._shown.get(place)
        }:
            self._consumer.commit(moved, wait)
            self._shown |= moved


def _parts(fetched: Fetched) -> Iterator[Fetched]:
    """Arrow messages a few at a time, since each may unpack to a great many books."""
    if not any(map(bytes.startswith, filter(None, fetched.values), repeat(ARROW_MAGIC))):
        yield fetched
        return
    for start in range(0, len(fetched.values), _ARROW_MESSAGES):
        rows = slice(start, start + _ARROW_MESSAGES)
        yield fetched._replace(offsets=fetched.offsets[rows], keys=fetched.keys[rows], values=fetched.values[rows])


def _array(offsets: Sequence[int]) -> NDArray[np.int64]:
    return np.arange(offsets.start, offsets.stop) if isinstance(offsets, range) else np.array(offsets, np.int64)
