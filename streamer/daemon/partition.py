"""One partition while this process owns it: its engine, its uncommitted output and its commits."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import structlog
from msgspec.structs import replace

from adapters.recipe import MIN_EVENTS
from replay.market.books import Books
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import FATES, LOST, NEXT_SEQ, REJECTED, Sampling, Sequenced
from replay.market.slots import present
from replay.wire.decoder import Decoder, encode_json
from streamer.daemon import activity
from streamer.daemon.buffer import Buffer
from streamer.daemon.homes import Arrival, Homes
from streamer.daemon.meter import Meter
from streamer.daemon.state import Served, Snapshot, State, Symbol
from streamer.engine.engine import Engine, Step, learnt
from streamer.engine.records import Reject
from streamer.store.commits import Commit, Commits
from streamer.store.store import REPLAY, Policy, Store, topic_of

log = structlog.get_logger(__name__)
MessageAt = Callable[
    [int], bytes | None
]  # the JSON message at an offset of the batch in hand, if it is one


@dataclass
class Context:
    """What the partitions of a process share."""

    store: Store
    homes: Homes
    meter: Meter
    lock: "threading.RLock"  # held while a partition changes, and by whoever copies its state
    writer: Executor
    has_room: Callable[[], bool]  # for another symbol
    clock: Callable[[], int]
    zone: tzinfo  # of times in messages that give none
    flush: Callable[[], None] = lambda: None  # returns once all predictions sent so far are safe


class Partition:
    def __init__(self, name: str, context: Context) -> None:
        """Claim the partition, and go on from its latest commit. Every symbol starts on the base; see `swaps`."""
        self.name, self._context, store = name, context, context.store
        self.lock = context.lock
        self.commits = Commits(store, name)
        last, policy = self.commits.claim(), store.policy()
        self.durable = (
            Snapshot.from_bytes(last.state) if last.state else Snapshot(State(policy.bases[-1]), {})
        )
        self.at_claim = self.durable
        self.state = replace(self.durable.state, symbols=list(self.durable.state.symbols))
        self.state.owner = f"{socket.gethostname()}:{os.getpid()}"
        self.counts = Counter(self.state.counts)
        self.repeating = (
            name != REPLAY and not last.final
        )  # it may be serving what an earlier owner has sent
        self.decoder = Decoder(self.state.builder, zone=context.zone)
        pause_ns = int(policy.pause_minutes * MINUTE_NS)
        self.engine = Engine(store.load(self.state.base), pause_ns, Sampling.parse(policy.sample))
        activity.declare(self.engine.slots)
        for slot, symbol in enumerate(self.state.symbols):
            self.engine.slots.add(
                symbol.name, {name: array[slot] for name, array in self.durable.arrays.items()}
            )
        self.engine.sequencer.held = self.engine.slots.numbered(self.durable.held)
        self.served = {
            symbol for symbol in self.engine.slots.names if context.homes.lives_on(symbol, name)
        }
        self.unloaded = set(self.served)  # their adapters are not in the engine yet
        self.buffer = Buffer()
        self._housework = Commit()  # the files and verdicts that the next commit is to bring
        self.committed_at = time.monotonic()
        self._writing: Future[Snapshot] | None = None
        self._compacting: Future[Snapshot] | None = None  # the commit that brings compacted files
        self.policy: Policy | None = None  # the last that it was brought into line with

    def record(self, symbol: str) -> Symbol:
        return self.state.symbols[self.engine.slots.number[symbol]]

    def update(self, symbol: str, **changes: object) -> None:
        self.state.symbols[self.engine.slots.number[symbol]] = replace(
            self.record(symbol), **changes
        )

    def next_seq(self, symbol: str) -> int:
        return int(self.engine.slots.arrays["clock"][self.engine.slots.number[symbol], NEXT_SEQ])

    def durable_seq(self, symbol: str) -> int:
        """How many of the symbol's events are in the journal."""
        self.is_writing()
        slot = self.durable.slots.get(symbol)
        return 0 if slot is None else self.durable.next_seq(slot)

    def discard(self, adapter: str) -> None:
        """Delete its file with the next commit."""
        store = self._context.store
        self.add_housework(Commit(dropped=[str(store.model_path(adapter).relative_to(store.path))]))

    def add_housework(self, more: Commit) -> None:
        planned = self._housework
        self._housework = Commit(
            b"",
            [*planned.files, *more.files],
            [*planned.dropped, *more.dropped],
            [*planned.verdicts, *more.verdicts],
        )

    def has_housework(self) -> bool:
        """Whether files are about to change, so that this is no time to plan a compaction."""
        if self._compacting and self._compacting.done():
            self._compacting = None
        return bool(self._housework.files or self._compacting)

    def admit(self, books: Books, message_at: MessageAt) -> Books:
        """The books of the symbols that live here, or may from now on."""
        for symbol in present(books, among=set(books.symbols) - self.served):
            own = books.symbol_id == books.symbols.index(symbol)
            if refusal := self._settle(symbol, int(books.source_ns[own][0])):
                self._reject_books(books[own], [refusal] * int(own.sum()), message_at)
                books = books[~own]
        return books

    def process(self, books: Books, message_at: MessageAt) -> Step:
        step, sequenced = self.engine.process(books)
        self.count("served", len(step.marks))
        self.buffer.add(step)
        if len(sequenced.fates) or len(self.engine.sequencer.held) or self.state.held_messages:
            self._account(sequenced, message_at)
        return step

    def count(self, fate: str, books: int) -> None:
        self.counts[fate] += books
        self._context.meter.fates[fate] += books

    def reject(self, reason: str, detail: str, offset: int, value: bytes | None) -> None:
        topic, number = topic_of(self.name) or (None, None)
        self.count(reason, 1)
        if self.counts[reason].bit_count() == 1:  # the 1st, 2nd, 4th, ... of its kind
            log.warning(
                "rejected",
                reason=reason,
                detail=detail,
                topic=topic,
                partition=number,
                offset=offset,
            )
        self.buffer.reject(Reject(time.time_ns(), reason, detail, topic, number, offset, value))

    def snapshot(self) -> Snapshot:
        state = replace(self.state, symbols=list(self.state.symbols), counts=dict(self.counts))
        state.waiting, state.written_ns = sorted(self.decoder.waiting), time.time_ns()
        slots = self.engine.slots
        return Snapshot(
            state, {name: slots[name].copy() for name in slots.arrays}, self.engine.sequencer.held
        )

    def flush(self) -> None:
        """Until the last commit is durable, and Kafka has all that was sent."""
        self.wait()
        self._context.flush()

    def commit(self, final: bool = False) -> None:
        """Start a commit, which the writer finishes while serving goes on."""
        self.flush()
        activity.mark_days(self.engine.slots, self._context.store.policy().markets)
        self.state.builder = self.decoder.dump()
        snapshot, commit = self.snapshot(), replace(self._housework, final=final)
        buffer, symbols, models = (
            self.buffer,
            tuple(self.engine.slots.names),
            self.engine.model_ids(),
        )
        self.buffer, self._housework, self.committed_at = Buffer(), Commit(), time.monotonic()

        def write() -> Snapshot:
            self.commits.commit(
                replace(commit, state=snapshot.to_bytes()),
                buffer.tables(symbols, models, self.engine.delay),
            )
            if step := buffer.step():
                self._context.meter.count_scores(symbols, step)
            return snapshot

        self._writing = self._context.writer.submit(write)
        if commit.files:
            self._compacting = self._writing

    def wait(self) -> None:
        """Until the commit under way is durable. If it failed, so does every later one."""
        if self._writing:
            self.durable = self._writing.result()
            self._writing = None

    def is_writing(self) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def _settle(self, symbol: str, ts_ns: int) -> tuple[str, str] | None:
        """Take the symbol in, or give the reason for refusing it."""
        if not self._context.has_room():
            return "too_many_symbols", f"{symbol} is past the setting max_symbols"
        arrival = self._context.homes.settle(symbol, self.name, ts_ns)
        if isinstance(arrival, str):
            return "other_partition", f"{symbol} lives on {arrival}; key its messages by symbol"
        slot = self.engine.slots.add(symbol, arrival.arrays)
        self.state.symbols[slot : slot + 1] = [self._record_of(symbol, arrival)]
        self.served.add(symbol)
        if arrival.record:
            came_from = arrival.record.homes[-1][0]
            self.engine.slots["clock"][slot, LOST] |= came_from != REPLAY
            self.unloaded.add(symbol)
            log.info("symbol moved", symbol=symbol, came_from=came_from, partition=self.name)
        return None

    def _record_of(self, symbol: str, arrival: Arrival) -> Symbol:
        seq, base = self.next_seq(symbol), self.engine.base
        on_base = (Served(base.id, seq, self._context.clock()),)
        if arrival.record is None:
            known = learnt(base, symbol)
            return Symbol(
                symbol,
                ((self.name, 0),),
                on_base,
                retry_seq=MIN_EVENTS * (known.first_ns > known.last_ns),
            )
        record = replace(arrival.record, homes=(*arrival.record.homes, (self.name, seq)))
        return (
            record
            if arrival.base == base.id
            else replace(record, models=on_base, retry_seq=seq + MIN_EVENTS)
        )

    def _account(self, sequenced: Sequenced, message_at: MessageAt) -> None:
        """Count what was dropped, keep what was faulty, and keep the messages of held books in case they prove so."""
        kept, fates = self.state.held_messages, sequenced.fates

        def message(offset: int) -> bytes | None:
            return kept.get(offset) or message_at(offset)

        for fate, count in enumerate(np.bincount(fates)[:REJECTED].tolist()):
            self.count(FATES[fate], count)
        if (faulty := fates >= REJECTED).any():
            books = sequenced.dropped[faulty]
            causes = zip(fates[faulty], books.symbol_id, strict=True)
            self._reject_books(
                books, [(FATES[fate], books.symbols[slot]) for fate, slot in causes], message
            )
        held = self.engine.sequencer.held.origin
        offsets = [] if held is None else held.tolist()
        self.state.held_messages = {
            offset: value for offset in offsets if (value := message(offset))
        }

    def _reject_books(
        self, books: Books, causes: Sequence[tuple[str, str]], message_at: MessageAt
    ) -> None:
        """A book that had no message to itself is kept as a JSON event."""
        assert books.origin is not None
        for cause, offset, as_json in zip(
            causes, books.origin.tolist(), encode_json(books), strict=True
        ):
            self.reject(*cause, offset, message_at(offset) or as_json)
