"""Puts a daemon together with its store, trainers, HTTP server and source."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from adapters.model import Model
from adapters.recipe import MIN_EVENTS
from streamer import logs
from streamer.adapt import bases
from streamer.adapt.automation import Automation
from streamer.adapt.trainer import Trainer
from streamer.daemon.daemon import Daemon
from streamer.daemon.source import Source
from streamer.daemon.warmup import tune_interpreter, warm_up
from streamer.errors import StreamerError
from streamer.processes import Stop
from streamer.settings.daemon import DaemonSettings, ReplaySettings, RunSettings
from streamer.settings.http import DEFAULT_LISTEN
from streamer.settings.model import TrainSettings
from streamer.sources.recording import Recording
from streamer.sources.replaying import Replay, ReplaySource
from streamer.store.guarding import check_out, write_whole
from streamer.store.partitions import REPLAY
from streamer.store.policy import Policy
from streamer.store.snapshots import Snapshots
from streamer.store.store import Store
from streamer.web import server

log = structlog.get_logger(__name__)
_MOST_TRAINERS = 4  # by default; each takes about half a gigabyte
_MOST_LIVE_TRAINERS = 2


@dataclass
class Launch:
    """The store, the port and the trainers, which are open before the daemon can be made."""

    settings: DaemonSettings
    store: Store
    trainers: list[Trainer]
    stop: Callable[[], bool]
    owns_process: bool
    stack: ExitStack
    listener: server.Listener | None

    def daemon(self, source: Source, warm: bool) -> tuple[Daemon, Automation]:
        """Make the daemon. HTTP starts first, so that health checks pass while `warm` compiles."""
        daemon = self.stack.enter_context(Daemon(self.store, self.settings, source))
        automation = daemon.automation = Automation(daemon, self.trainers)
        if self.listener:
            self.stack.enter_context(server.serving(daemon, self.listener))
        if warm:
            warm_up(self.store, daemon.base)
        if self.owns_process:
            tune_interpreter()
        return daemon, automation

    def replay(self, name: str, paced: bool) -> Replay:
        source = ReplaySource()
        daemon, automation = self.daemon(source, warm=paced)
        return Replay(daemon, source, automation, name, self.stop)


@contextmanager
def launched(
    settings: DaemonSettings, alone: bool, in_real_time: bool, owns_process: bool = True
) -> Iterator[Launch]:
    """Open the port and the store, and close everything when the block ends.

    In a user's own process, signals and the interpreter's settings are left alone.
    """
    listen = settings.listen or (DEFAULT_LISTEN if in_real_time else None)
    stop = Stop() if owns_process else lambda: False
    most = _MOST_LIVE_TRAINERS if in_real_time else _MOST_TRAINERS
    count = settings.trainers or min(_cores(), most)
    try:
        with ExitStack() as stack:
            listener = stack.enter_context(server.bind(listen)) if listen else None
            store = stack.enter_context(Store.serving(settings.store, alone))
            trainers = [
                stack.enter_context(closing(Trainer(in_real_time, settings.trainer_gb)))
                for _ in range(count)
            ]
            yield Launch(settings, store, trainers, stop, owns_process, stack, listener)
    except OSError as error:
        cause = (error.strerror or str(error)).rpartition("] ")[2]
        advice = "all that is committed is safe, and a restart goes on from there"
        raise StreamerError(
            f"the store {settings.store} cannot be used: {cause}; {advice}"
        ) from None


def run(settings: RunSettings) -> None:
    """Serve Kafka, or an exchange, until a signal comes."""
    if settings.exchange:
        from streamer.sources.exchange.source import ExchangeSource as LiveSource
    else:
        from streamer.sources.kafka.source import KafkaSource as LiveSource  # type: ignore[assignment]

    source = LiveSource(settings)
    with launched(settings, alone=bool(settings.exchange), in_real_time=True) as launch:
        store = launch.store

        def live_base() -> bases.FirstBase:
            first = bases.given_base(settings)
            _check_live(first.base.spec.live)
            return first

        bases.prepare(store, settings, live_base)
        base = store.load(store.policy().bases[-1])
        _check_live(base.spec.live)
        log.info("starting", store=store.location, base=base.id)
        if base.spec.label == bases.packaged(store).spec.label and not base.spec.horizons:
            log.info("this base leaves expected_bps_* null; `streamer base --packaged` replaces it")
        daemon, _ = launch.daemon(source, warm=True)
        daemon.start_background()
        source.run(daemon, launch.stop)
    log.info("stopped")


def replay(
    paths: Iterable[Path],
    settings: ReplaySettings,
    base_days: int | None,
    speed: float | None,
    signals: Path | None = None,
    owns_process: bool = True,
) -> bool:
    """Serve recorded books, trades and signals, and tell whether their end was reached."""
    if base_days and settings.base:
        raise StreamerError("give --base or --base-days, not both")
    recording = Recording.of(paths, settings, signals)
    first_batch = recording.first_batch()  # a wrong file is refused before a store is made
    with launched(
        settings, alone=True, in_real_time=bool(speed), owns_process=owns_process
    ) as launch:
        store = launch.store
        name = recording.fingerprint()
        earlier = store.policy_if_any()
        if earlier:
            _check_goes_on(store, earlier, settings, name, base_days)
        if settings.adapt and len(first_batch) >= MIN_EVENTS and not speed:
            for trainer in launch.trainers[: len(first_batch.symbols)]:
                trainer.warm_up()
        choice = (recording, first_batch, settings, base_days, launch.trainers[0], launch.stop)
        first_base = partial(bases.base_for_replay, *choice)
        bases.prepare(store, settings, first_base, name)
        replaying = launch.replay(name, paced=bool(speed))
        with logs.progress("replaying") as progress:
            batches = recording.books(replaying.next_row)
            replaying.run(batches, speed, lambda rows: progress(rows, None))
        if earlier and not replaying.daemon.meter.books["served"] and not launch.stop():
            store.amend(
                lambda old: replace(old, settings=earlier.settings, markets=earlier.markets)
            )
            _check_same_settings(earlier, settings)
            log.warning("the input has nothing new, so these are the scores that the store had")
        return not launch.stop()


def train(
    paths: Sequence[Path], settings: TrainSettings, days: int | None, out: Path | None
) -> Model:
    """Train a base on the recorded rows, or on their first days, and write it whole to `out`."""
    if out:
        check_out(out, paths)
    recording = Recording.of(paths, settings)
    with closing(Trainer(in_background=False)) as trainer:
        trainer.warm_up()
        starts = recording.day_starts(days + 1)[0] if days else []
        rows = starts[days] if days and len(starts) > days else None
        base = bases.train(recording, rows, settings, trainer, lambda: False)
    if out:
        write_whole(out, base.to_bytes())
    return base


def _check_live(is_live: bool) -> None:
    if not is_live:
        raise StreamerError(
            "a live feed has no published labels; "
            "train a base with --input book for the paper's input"
        )


def _check_goes_on(
    store: Store, policy: Policy, settings: DaemonSettings, name: str, base_days: int | None
) -> None:
    """Refuse new settings for a store that has this base or this input already.

    The replay would print the old scores, which the user would take for the new settings'.
    """
    if base_days and not (policy.base_input == name and policy.base_rows):
        raise StreamerError(
            f"--base-days asks for a new base, but the store has {policy.bases[-1]}"
        )
    last = Snapshots(store).of(REPLAY)
    if last and last.header.position.input == name:
        _check_same_settings(policy, settings)


def _check_same_settings(policy: Policy, settings: DaemonSettings) -> None:
    asked = bases.shaping_results(settings)
    changes = [
        f"{name} at {_shown(value)}, not {_shown(asked[name])}"
        for name, value in policy.settings.items()
        if asked.get(name, value) != value
    ]
    if settings.markets and tuple(settings.markets) != policy.markets:
        changes.append("markets at other trading hours")
    if changes:
        raise StreamerError(
            f"the store has replayed this input already, with the setting {changes[0]}; "
            "give --store a new folder to try other settings"
        )


def _shown(value: object) -> object:
    return "its default" if value is None else value


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
