"""Daemons in the test's own process: a replay, and a live one whose source the test plays."""

import secrets
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa

from adapters.gate import Judgement
from replay.market.books import Books
from streamer.adapt import bases
from streamer.adapt.automation import Automation
from streamer.daemon.daemon import Daemon
from streamer.daemon.source import Checkpoint, SourceBatch
from streamer.engine import records
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.sources.replaying import Replay, ReplaySource
from streamer.store.partitions import kafka_partition, topic_of
from streamer.store.requests import Request
from streamer.store.state import Position, Provenance
from streamer.store.store import Store
from tests.markets import made_up_adapter


class InlineTrainer:
    """Does each job at once, by `answer` if that is given."""

    def __init__(self, answer=None):
        self.jobs = []
        self.progress = None
        self.connection = None
        self.answer = answer or (lambda job: job.run(lambda *_: None))

    def start(self, job, deadline_seconds):
        self.jobs.append(job)

    def result(self, patience):
        try:
            return self.answer(self.jobs[-1])
        except ValueError as error:
            raise StreamerError(str(error)) from None

    def rest(self):
        pass

    close = warm_up = rest


def swapping(scale=1e-4):
    """A trainer whose every candidate, which is made up, passes the gate."""

    def answer(job):
        store = Store(job.store)
        adapter = made_up_adapter(store.load(job.base), job.lookback.symbol, job.seed, scale=scale)
        store.save(adapter)
        return Judgement("swapped", "Made up."), adapter.id

    return InlineTrainer(answer)


def keeping():
    return InlineTrainer(lambda job: (Judgement("kept", "Made up."), None))


class Local(Replay):
    def serve(self, books):
        books = books[:]
        books.origin = self.next_row + np.arange(len(books))
        self.run([books], None, lambda rows: None)


@contextmanager
def opened(path, source, trainer, alone, **given):
    settings = Settings(store=str(path), **given)
    with Store.serving(settings.store, alone) as store:
        bases.prepare(store, settings, lambda: bases.given_base(settings))
        with Daemon(store, settings, source) as daemon:
            daemon.automation = Automation(daemon, [trainer or InlineTrainer()])
            yield daemon


@contextmanager
def local(path, trainer=None, name="test", **given):
    """An unpaced replay of the input called `name`."""
    source = ReplaySource()
    with opened(path, source, trainer, True, **given) as daemon:
        yield Local(daemon, source, daemon.automation, name, lambda: False)


def submit(daemon, action, *symbols, **fields):
    name = f"asked-{secrets.token_hex(8)}"
    request = Request(name, action, "operator", symbols or ("A",), daemon.now_ns(), **fields)
    daemon.store.requests.submit(request)
    return name


def ask(replay, action, *symbols, **fields):
    """Make a request as the operator, and give its first verdict."""
    name = submit(replay.daemon, action, *symbols, **fields)
    replay.serve(Books.empty())
    return replay.daemon.store.requests.progress(name).verdicts[0]


class Live:
    """A source with the wall clock, whose partitions of the topic "books" go by their numbers."""

    def __init__(self, topics):
        self.daemon = None
        self._topics = topics
        self._sent = []

    def now_ns(self):
        return time.time_ns()

    def reads(self, partition):
        return (topic_of(partition) or [None])[0] in self._topics

    def send(self, partition, step):
        predictions = records.predictions(step)
        predictions = predictions.set_column(1, "ts", predictions["ts"].cast("int64"))
        streams = self.daemon.partitions[partition].symbols.streams
        slots = records.prediction_columns(step)["symbol"]
        if len(predictions):
            self._sent.append(predictions.append_column("stream", [[streams[s] for s in slots]]))

    def checkpoint(self, partition):
        return Checkpoint()

    def set_books(self, partition, symbols, state):
        pass

    def sent(self):
        return pa.concat_tables(self._sent).to_pylist() if self._sent else []

    def partition(self, number=0):
        name = kafka_partition(self._topics[0], number)
        return self.daemon.partitions.get(name) or self.daemon.claim(name)

    def serve(self, books, number=0, written=0, lag=0, lost=False):
        """Serve a batch that was `written` so many seconds in, with `lag` more to come."""
        partition = self.partition(number)
        books = books[:]
        first = max(partition.position.next_offset, 0)
        books.origin = first + np.arange(len(books))
        position = Position(first + len(books), None, 1 + int(1000 * written))
        partition.serve(
            SourceBatch(books, message_at=partial(Provenance, self._topics[0], number), lost=lost),
            position,
        )
        self.daemon.report_lag(partition.name, lag)

    def settle(self):
        """Do the background thread's work, and commit."""
        self.daemon.work()
        for partition in list(self.daemon.partitions.values()):
            if len(partition.deferred):
                partition.tick()
        self.daemon.automation.answer()
        for partition in list(self.daemon.partitions.values()):
            self.daemon.commit(partition)

    def release(self):
        self.daemon.release_all()


@contextmanager
def live(path, trainer=None, topics=("books",), **given):
    """A live daemon. Unless the test calls `release`, it ends as a killed one does."""
    source = Live(topics)
    with opened(path, source, trainer, False, **given) as source.daemon:
        source.daemon.meter.feed_up()
        yield source
