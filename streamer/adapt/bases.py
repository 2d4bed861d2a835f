"""Which base a store begins with, how another replaces it, and what may not contradict it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from adapters.model import PACKAGED, Model, with_horizons
from adapters.recipe import BASE, MAX_BASE_EVENTS, PAPER_BASE
from adapters.spec import Spec
from adapters.training import train_base
from adapters.training.descent import Progress
from replay.market.books import Books
from replay.market.sequencer import Sampling
from streamer import logs
from streamer.adapt.proof import prove
from streamer.adapt.reservoir import Reservoir
from streamer.adapt.specs import at_asked_horizons, contradiction, spec_for
from streamer.adapt.trainer import Trainer
from streamer.engine.spans import outside
from streamer.errors import StreamerError
from streamer.settings.daemon import SHAPING_RESULTS, DaemonSettings
from streamer.settings.model import DEFAULT_PAUSE_MINUTES, ModelSettings
from streamer.sources.recording import Recording
from streamer.store.journal import store_at
from streamer.store.policy import Policy
from streamer.store.store import Store, read_model

log = structlog.get_logger(__name__)
_BASE_DAYS = 5  # a replay that must train a base does so on this many days,
_ENOUGH_DAYS = 7  # if it has this many, and else on half of them


class FirstBase(NamedTuple):
    """The base of a new store."""

    base: Model
    rows: int = 0  # how many first rows of the replayed input it was trained on


@dataclass(frozen=True)
class BaseTraining:
    """The job of a trainer process that trains a base on recorded books and trades."""

    recording: Recording
    rows: int | None  # how many of its first rows to learn from
    spec: Spec
    sample: str  # the sampling that made its events
    seed: int

    def run(self, progress: Progress) -> bytes:
        reservoir = Reservoir(MAX_BASE_EVENTS)
        for events in self.recording.usable_events(self.rows):
            reservoir.add(events)
        histories = reservoir.histories(self.spec.label, self.recording.markets, self.sample)
        if not histories:
            raise StreamerError("the input has no valid books in trading hours to train on")
        is_paper = self.spec.label.given
        base = train_base(
            histories, self.spec, PAPER_BASE if is_paper else BASE, self.seed, progress
        )
        return Model(replace(base.card, paper=is_paper), base.weights).to_bytes()


def given_base(settings: DaemonSettings) -> FirstBase:
    """The base in the settings, or else the packaged one."""
    base = read_model(settings.base or PACKAGED)
    if settings.base:
        prove(base)
    base = at_asked_horizons(base, settings)
    _check_agrees(base, settings)
    return FirstBase(base)


def base_for_replay(
    recording: Recording,
    first_batch: Books,
    settings: DaemonSettings,
    days: int | None,
    trainer: Trainer,
    stopping: Callable[[], bool],
) -> FirstBase:
    """The given or the packaged base if it suits the input, or else one of its first days."""
    reason = "--base-days asks for one" if days else _why_not_packaged(first_batch, settings)
    if settings.base or not reason:
        return given_base(settings)
    starts, rows = recording.day_starts(days + 1 if days else _ENOUGH_DAYS)
    if days and len(starts) <= days:
        raise StreamerError(
            f"--base-days {days} leaves nothing to replay: the input has {_days(len(starts))}"
        )
    days = days or (_BASE_DAYS if len(starts) == _ENOUGH_DAYS else len(starts) // 2)
    part = _days(days) if days else "half of the only day"
    log.info(f"training a base on the first {part}, as {reason}")
    rows = starts[days] if days else rows // 2
    return FirstBase(train(recording, rows, settings, trainer, stopping), rows)


def train(
    recording: Recording,
    rows: int | None,
    settings: ModelSettings,
    trainer: Trainer,
    stopping: Callable[[], bool],
) -> Model:
    """Train a base on the recording, or on its first `rows` rows."""
    priced = recording.first_batch().priced
    if not priced:
        log.info("these books are normalised and hold no prices, which selects --preset paper")
    spec = spec_for(settings, priced)
    job = BaseTraining(recording, rows, spec, _sampling_of(recording), settings.seed)
    trainer.start(job, float("inf"))
    with logs.progress("training a base") as trainer.progress:
        while (content := trainer.result(0.1)) is None:
            if stopping():
                raise KeyboardInterrupt
    base = Model.from_bytes(content)
    prove(base)
    return base


def prepare(
    store: Store,
    settings: DaemonSettings,
    first_base: Callable[[], FirstBase],
    input_name: str = "",
) -> None:
    """Give a new store its base and rules, and refuse settings that contradict an old one's."""
    if store.policy_if_any() is None:
        base, rows = first_base()
        sample = str(Sampling.parse(settings.sample or base.card.sample or "all"))
        _check_sampling(base, sample)
        store.save(base)
        pause_minutes = settings.pause_minutes or DEFAULT_PAUSE_MINUTES
        store.begin(
            Policy((base.id,), pause_minutes, sample, base_input=input_name, base_rows=rows)
        )
    policy = store.policy()
    given = read_model(settings.base or PACKAGED)
    known = [
        each for each in (given, at_asked_horizons(given, settings)) if each.id in policy.bases
    ]
    if settings.base and not known:
        raise StreamerError(
            f"the store's base is {policy.bases[-1]}, not {settings.base}; "
            "`streamer base` replaces it"
        )
    for base in known:
        store.save(base)  # which replaces a damaged copy
    _check_agrees(store.load(policy.bases[-1]), settings)
    _check_rules(policy, settings)
    store.amend(
        lambda old: replace(
            old,
            markets=tuple(settings.markets) or old.markets,
            keep_days=settings.keep_days or old.keep_days,
            keep_gb=settings.keep_gb or old.keep_gb,
            settings=shaping_results(settings),
        )
    )


def shaping_results(settings: DaemonSettings) -> dict[str, Any]:
    """The settings that a store records, as plain values."""
    values = {name: getattr(settings, name) for name in SHAPING_RESULTS}
    return dict(msgspec.json.decode(msgspec.json.encode(values)))


def packaged(store: Store) -> Model:
    """The base in this release, at the store's horizons if it has some."""
    base = read_model(PACKAGED)
    horizons = store.load(store.policy().bases[-1]).spec.horizons
    return with_horizons(base, horizons) if horizons else base


def install(store: Store, base: Model) -> None:
    """Make this the store's base. Every replica takes it up between two batches."""
    prove(base)
    policy = store.policy()
    old = store.load(policy.bases[-1]).spec
    new = base.spec
    if (old.input, old.label, old.priced) != (new.input, new.label, new.priced):
        raise StreamerError(
            f"the new base has {new.input} and {new.label}, "
            f"but the store has {old.input} and {old.label}"
        )
    _check_sampling(base, policy.sample)
    if policy.pinned and base.id != policy.bases[-1]:
        raise StreamerError(
            f"a new base would replace the pinned model of {policy.pinned[0]}; unpin it first"
        )
    store.save(base)

    def with_base(policy: Policy) -> Policy:
        earlier = (name for name in policy.bases if name != base.id)
        return replace(policy, bases=(*earlier, base.id))

    store.amend(with_base)


def _why_not_packaged(books: Books, settings: ModelSettings) -> str | None:
    if not books.priced:
        return "the books hold no prices"
    base = read_model(PACKAGED)
    number = {symbol: place for place, symbol in enumerate(books.symbols)}
    if not outside(base.card.trained_on, number, books.symbol_id, books.source_ns).all():
        return "the packaged base has trained on these events"
    return contradiction(at_asked_horizons(base, settings), settings)


def _sampling_of(recording: Recording) -> str:
    """How the recording's events were sampled. A store's journal has been sampled before."""
    stores = filter(None, map(store_at, recording.paths))
    earlier = {store.policy().sample for store in stores}
    if recording.sampling == Sampling() and len(earlier) == 1:
        return earlier.pop()
    return str(recording.sampling)


def _check_agrees(base: Model, settings: ModelSettings) -> None:
    if cause := contradiction(base, settings):
        raise StreamerError(f"{cause}; a base governs, and `streamer train` makes another")


def _check_sampling(base: Model, sample: str) -> None:
    trained = base.card.sample
    if trained is not None and Sampling.parse(trained) != Sampling.parse(sample):
        raise StreamerError(
            f"the base {base.id} was trained with the setting sample at {trained}, so it cannot "
            f"serve {sample}; `streamer train --sample {sample}` makes one that can"
        )


def _check_rules(policy: Policy, settings: ModelSettings) -> None:
    """A store's journal is made by its pause and its sampling, so they never change."""
    if settings.pause_minutes not in (None, policy.pause_minutes):
        raise StreamerError(
            f"the setting pause_minutes is {settings.pause_minutes}, "
            f"but the store was made with {policy.pause_minutes}"
        )
    if settings.sample is None:
        return
    # In a store of format 1, a period meant the first book of each.
    meanings = (str(Sampling.parse(settings.sample)), f"first:{settings.sample}")
    if policy.sample not in (*meanings, settings.sample):
        raise StreamerError(
            f"the setting sample is {settings.sample}, but the store was made with {policy.sample}"
        )


def _days(count: int) -> str:
    return "1 day" if count == 1 else f"{count} days"
