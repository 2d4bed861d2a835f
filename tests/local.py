"""A daemon in the test's own process, with a clock that the test sets."""

import secrets
from contextlib import contextmanager

import numpy as np

from adapters.gate import Judgement
from replay.market.books import Books
from streamer.adapt import bases
from streamer.daemon.daemon import Daemon
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.sources.replaying import EventClock, Replay
from streamer.store.requests import Request
from streamer.store.store import REPLAY, Store
from tests.markets import made_up_adapter


class InlineTrainer:
    """Does each job at once, by `answer` if that is given."""

    def __init__(self, answer=None):
        self.jobs, self._answer = [], answer or (lambda job: job.run(lambda *_: None))

    def start(self, job, seconds):
        self.jobs.append(job)

    def result(self, patience):
        try:
            return self._answer(self.jobs[-1])
        except ValueError as error:
            raise StreamerError(str(error)) from None

    def rest(self):
        pass

    stop = rest


class Local(Replay):
    def serve(self, books):
        books = books[:]
        books.origin = self.partition.state.next_offset + np.arange(len(books))
        self.run([books], None, lambda rows: None)


@contextmanager
def local(path, trainer=None, **given):
    settings, clock = Settings(store=path, **given), EventClock()
    with Store.serving(path, alone=True) as store:
        bases.prepare(store, settings, lambda: bases.given_base(settings))
        with Daemon(store, settings, trainer or InlineTrainer(), clock, REPLAY.__eq__) as daemon:
            yield Local(daemon, clock, "test", lambda: False)


def swapping(scale=1e-4):
    def answer(job):
        store = Store(job.store)
        store.save(
            adapter := made_up_adapter(
                store.load(job.base), job.reach.symbol, job.seed, scale=scale
            )
        )
        return Judgement("swapped", "Made up."), adapter.id

    return InlineTrainer(answer)


def ask(replay, action, *symbols):
    """The operator's request, and its first verdict."""
    name = f"asked-{secrets.token_hex(8)}"
    replay.daemon.requests.submit(
        Request(name, action, "operator", symbols or ("A",), replay.daemon.clock())
    )
    replay.serve(Books.empty())
    return replay.daemon.requests.progress(name).verdicts[0]
