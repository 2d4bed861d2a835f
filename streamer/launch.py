"""The daemon put together, for Kafka and for replays."""

import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from replay.market.books import Books
from streamer import logs
from streamer.adapt import bases
from streamer.adapt.trainer import Trainer
from streamer.daemon.daemon import Daemon
from streamer.daemon.warmup import tune_interpreter, warm_up
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.settings.http import DEFAULT_LISTEN
from streamer.sources.kafka import client, connections
from streamer.sources.recording import Recording
from streamer.sources.replaying import EventClock, Replay
from streamer.store.store import REPLAY, Store
from streamer.web import server

log = structlog.get_logger(__name__)


class Stop:
    """Whether SIGTERM or Ctrl-C has come. A second one ends the process at once, which loses nothing either."""

    def __init__(self) -> None:
        self._asked = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._ask)

    def __call__(self) -> bool:
        return self._asked

    def _ask(self, number: int, _: object) -> None:
        self._asked = True
        signal.signal(number, signal.SIG_DFL)


@dataclass
class Launch:
    """What is open before the base is known."""

    settings: Settings
    store: Store
    trainer: Trainer
    stop: Stop
    stack: ExitStack
    listener: server.Listener | None

    def daemon(
        self, clock: Callable[[], int], is_read: Callable[[str], bool], warm: bool
    ) -> Daemon:
        """HTTP answers first, so that the health checks do while `warm` compiles."""
        daemon = self.stack.enter_context(
            Daemon(self.store, self.settings, self.trainer, clock, is_read)
        )
        if self.listener:
            self.stack.enter_context(server.serving(daemon, self.listener))
        if warm:
            warm_up(self.store.load(self.store.policy().bases[-1]))
        tune_interpreter()
        return daemon

    def replay(self, name: str, paced: bool) -> Replay:
        clock = EventClock()
        return Replay(self.daemon(clock, REPLAY.__eq__, warm=paced), clock, name, self.stop)


@contextmanager
def launched(settings: Settings, alone: bool, in_real_time: bool) -> Iterator[Launch]:
    listen, stop = settings.listen or (DEFAULT_LISTEN if in_real_time else None), Stop()
    try:
        with ExitStack() as stack:
            listener = stack.enter_context(server.bind(listen)) if listen else None
            store = stack.enter_context(Store.serving(settings.store, alone))
            yield Launch(
                settings, store, stack.enter_context(Trainer(in_real_time)), stop, stack, listener
            )
    except OSError as error:
        cause = (error.strerror or str(error)).rpartition("] ")[2]
        advice = "all that is committed is safe, and a restart goes on from there"
        raise StreamerError(
            f"the store {settings.store} cannot be used: {cause}; {advice}"
        ) from None


def run(settings: Settings) -> None:
    library, is_read = client.library(settings), connections.reads(settings)
    with launched(settings, alone=False, in_real_time=True) as launch:
        bases.prepare(launch.store, settings, lambda: bases.given_base(settings))
        connections.join_group(launch.store, settings.group)
        base = launch.store.load(launch.store.policy().bases[-1])
        if base.spec.label.kind == "published" or not base.spec.priced:
            raise StreamerError(
                "a live feed has no published labels; train a base with --input book for the paper's input"
            )
        log.info("starting; the first start on a machine compiles the serving code", base=base.id)
        connections.serve(launch.daemon(time.time_ns, is_read, warm=True), library, launch.stop)
    log.info("stopped")


def replay(
    paths: Iterable[Path], settings: Settings, base_days: int | None, speed: float | None
) -> bool:
    """Whether it reached the end."""
    if base_days and settings.base:
        raise StreamerError("give --base or --base-days, not both")
    recording = Recording.of(paths, settings)
    recording.first_batch()  # a wrong file is refused before a store is made
    with launched(settings, alone=True, in_real_time=bool(speed)) as launch:
        name, store = recording.fingerprint(), launch.store
        if (
            base_days
            and (policy := store.policy_if_any())
            and not (policy.base_input == name and policy.base_rows)
        ):
            raise StreamerError(
                f"--base-days asks for a new base, but the store has {policy.bases[-1]}"
            )
        bases.prepare(
            store,
            settings,
            lambda: bases.base_for_replay(
                recording, settings, base_days, launch.trainer, launch.stop
            ),
            name,
        )
        replaying = launch.replay(name, paced=bool(speed))
        batches: Iterable[Books] = recording.books(replaying.partition.state.next_offset)
        with logs.progress("replaying") as progress:
            replaying.run(batches, speed, lambda rows: progress(rows, None))
        return not launch.stop()
