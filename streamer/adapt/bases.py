"""Which base a store begins with, and what may not contradict it."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import structlog
from msgspec.structs import replace

from adapters.model import Model
from adapters.recipe import CNN, PAPER_SPEC
from adapters.spec import LabelRule, Layer, Spec
from replay.market.books import PUBLISHED_HORIZONS, Books
from streamer import logs
from streamer.adapt.jobs import BaseTraining
from streamer.adapt.trainer import Trainer
from streamer.engine.engine import outside
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.sources.recording import Recording
from streamer.store.store import Policy, Store, read_model

log = structlog.get_logger(__name__)
PACKAGED = Path(str(files("adapters") / "base.safetensors"))
_BASE_DAYS, _ENOUGH_DAYS = 5, 7


def spec_for(settings: Settings, priced: bool, start: Spec | None = None) -> Spec:
    """`start`, or the preset's, with what the settings say of it. Books without prices select the paper's preset."""
    paper = settings.preset == "paper" or not priced
    spec = PAPER_SPEC if paper and not start else start or Spec()
    if not priced and (settings.preset == "default" or settings.input == "features"):
        raise StreamerError(
            "these books are normalised and hold no prices, so they need the paper's preset"
        )
    label = LabelRule(
        spec.label.kind if settings.preset is None else "published" if paper else "forward",
        settings.horizon or spec.label.horizon,
        spec.label.threshold_bps if settings.threshold_bps is None else settings.threshold_bps,
    )
    if label.kind == "published" and label.horizon not in PUBLISHED_HORIZONS:
        raise StreamerError(
            f"wrong setting horizon: published labels exist for {PUBLISHED_HORIZONS} only"
        )
    return Spec(_layers(settings, spec), settings.input or spec.input, label, priced)


def _layers(settings: Settings, spec: Spec) -> tuple[Layer, ...]:
    if settings.network == "cnn":
        if settings.layers:
            raise StreamerError("wrong setting layers: the CNN's layout is fixed")
        return CNN
    if not settings.layers:
        return spec.layers if spec.bilinear or settings.network is None else Spec().layers
    hidden = [part.rpartition(":") for part in settings.layers.rstrip(",").split(",")]
    sized = [
        Layer("tabl" if kind else "bl", *map(int, shape.split("x"))) for kind, _, shape in hidden
    ]
    return (*sized, Layer("tabl", 3, 1))


def contradiction(base: Model, settings: Settings) -> str | None:
    """What the settings ask that the base is not."""
    has, asked = base.spec, spec_for(settings, base.spec.priced, base.spec)
    for name, one, other in (
        ("preset", has.label.kind + " labels", asked.label.kind + " labels"),
        ("horizon", has.label.horizon, asked.label.horizon),
        ("threshold_bps", has.label.threshold_bps, asked.label.threshold_bps),
        ("input", has.input, asked.input),
        ("network or layers", _written(has), _written(asked)),
    ):
        if one != other:
            return f"the setting {name} asks for {other}, but the base {base.id} has {one}"
    return None


def _written(spec: Spec) -> str:
    return ",".join(f"{layer.kind}:{layer.features}x{layer.steps}" for layer in spec.layers)


def given_base(settings: Settings) -> tuple[Model, int]:
    return _agreeing(read_model(settings.base or PACKAGED), settings), 0


def base_for_replay(
    recording: Recording,
    settings: Settings,
    days: int | None,
    trainer: Trainer,
    stopping: Callable[[], bool],
) -> tuple[Model, int]:
    """The base, and how many of the first rows it was trained on here."""
    if settings.base:
        return given_base(settings)
    first, packaged = recording.first_batch(), read_model(PACKAGED)
    if not (reason := "--base-days asks for one" if days else _unfit(packaged, first, settings)):
        return packaged, 0
    starts, rows = recording.day_starts(days + 1 if days else _ENOUGH_DAYS)
    if days and len(starts) <= days:
        raise StreamerError(
            f"--base-days {days} leaves nothing to replay: the input has {len(starts)} days"
        )
    days = days or (_BASE_DAYS if len(starts) == _ENOUGH_DAYS else len(starts) // 2)
    log.info(
        f"training a base on the first {f'{days} days' if days else 'half of the only day'}, as {reason}"
    )
    rows = starts[days] if days else rows // 2
    return train(recording, rows, settings, trainer, stopping), rows


def _unfit(packaged: Model, books: Books, settings: Settings) -> str | None:
    if not books.priced:
        return "the books hold no prices"
    number = {symbol: place for place, symbol in enumerate(books.symbols)}
    if not outside(packaged.card.trained_on, number, books.symbol_id, books.source_ns).all():
        return "the packaged base has trained on these events"
    return contradiction(packaged, settings)


def train(
    recording: Recording,
    rows: int | None,
    settings: Settings,
    trainer: Trainer,
    stopping: Callable[[], bool],
) -> Model:
    priced = recording.first_batch().priced
    if not priced:
        log.info("these books are normalised and hold no prices, which selects --preset paper")
    spec = spec_for(settings, priced)
    trainer.start(
        BaseTraining(recording, rows, spec, spec.label.kind == "published", settings.seed),
        float("inf"),
    )
    with logs.progress("training a base") as trainer.progress:
        while (content := trainer.result(0.1)) is None:
            if stopping():
                raise KeyboardInterrupt
    return Model.from_bytes(content)


def prepare(
    store: Store,
    settings: Settings,
    first_base: Callable[[], tuple[Model, int]],
    input_name: str = "",
) -> None:
    """Give a new store its base and rules, and refuse settings that contradict those of an old one."""
    if store.policy_if_any() is None:
        base, rows = first_base()
        store.save(base)
        pause, sample = settings.pause_minutes or DEFAULT_PAUSE_MINUTES, settings.sample or "all"
        store.begin(Policy((base.id,), pause, sample, base_input=input_name, base_rows=rows))
    policy, given = store.policy(), read_model(settings.base or PACKAGED)
    if given.id in policy.bases:
        store.save(given)  # which mends a damaged copy
    elif settings.base:
        raise StreamerError(
            f"the store's base is {policy.bases[-1]}, not {settings.base}; `streamer base` replaces it"
        )
    _agreeing(store.load(policy.bases[-1]), settings)
    for name in ("pause_minutes", "sample"):
        if getattr(settings, name) not in (None, fixed := getattr(policy, name)):
            raise StreamerError(
                f"the setting {name} is {getattr(settings, name)}, but the store was made with {fixed}"
            )
    if settings.markets:
        store.amend(lambda policy: replace(policy, markets=tuple(settings.markets)))


def _agreeing(base: Model, settings: Settings) -> Model:
    _check_is_base(base)
    if cause := contradiction(base, settings):
        raise StreamerError(f"{cause}; a base governs, and `streamer train` makes another")
    return base


def install(store: Store, base: Model) -> None:
    """Make this the store's base. Every replica takes it up between two batches."""
    _check_is_base(base)
    policy = store.policy()
    old, new = store.load(policy.bases[-1]).spec, base.spec
    if replace(old, layers=()) != replace(new, layers=()):
        raise StreamerError(
            f"the new base has {new.input} and {new.label}, but the store has {old.input} and {old.label}"
        )
    if policy.pinned:
        raise StreamerError(
            f"a new base would replace the pinned model of {policy.pinned[0]}; unpin it first"
        )
    store.save(base)
    store.amend(
        lambda policy: replace(
            policy, bases=(*(name for name in policy.bases if name != base.id), base.id)
        )
    )


def _check_is_base(model: Model) -> None:
    if model.card.base:
        raise StreamerError(f"{model.id} is an adapter of {model.card.base}, not a base")
