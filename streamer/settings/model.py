"""What a new base is like, and which books it takes as events."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from replay.market.hours import Market
from streamer.settings.fields import SettingsGroup, about, from_json
from streamer.settings.reading import ReadingSettings

DEFAULT_PAUSE_MINUTES = 30.0


def _sampling(value: str) -> str:
    from replay.market.sequencer import Sampling

    Sampling.parse(value)
    return value


def _horizons(value: str) -> str:
    from adapters.spec import parse_horizons

    parse_horizons(value)
    return value


def _layers(value: str) -> str:
    if not re.fullmatch(r"((tabl:)?[1-9]\d{0,2}x[1-9]\d?(,|$)){1,8}", value):
        raise ValueError("must be up to eight layers of at most 999x99, such as 60x10,tabl:120x5")
    return value


class SeedSettings(SettingsGroup):
    """The seed of everything random."""

    seed: int = about("Varies all that training draws at random.", 0, ge=0, lt=2**31)


class NetworkSettings(SeedSettings):
    """The network, input and labels of a new base."""

    network: Literal["tabl", "cnn"] | None = about("The architecture of a new base: tabl or cnn.")
    layers: Annotated[str, AfterValidator(_layers)] | None = about(
        "The hidden layers of a new TABL base, as features x steps, such as 60x10,tabl:120x5."
    )
    input: Literal["features", "book"] | None = about(
        "What a new base reads: features, which fit any market, or book, the paper's z-scored "
        "levels."
    )
    horizon: int | None = about(
        "A class label compares the mid with the mean of this many later mids. 10 in a new base.",
        ge=1,
        le=1000,
    )
    threshold_bps: float | None = about(
        "A larger change, in basis points, is labelled up or down. 0.2 in a new base.", ge=0
    )


class EventSettings(SettingsGroup):
    """Which books are events, and when markets are open."""

    sample: Annotated[str, AfterValidator(_sampling)] | None = about(
        "Which books become events: all, changed, one in N (such as 10), or the book at each tick"
        " of a clock (such as 100ms). A new store takes its base's, or else all."
    )
    pause_minutes: float | None = about(
        "After more minutes than this without a book, a symbol begins a new run. 30 in a new "
        "store.",
        gt=0,
        le=10**6,
    )
    markets: Annotated[list[Market], BeforeValidator(from_json)] = about(
        "The time zone and trading hours of each group of symbols.", []
    )


class ModelSettings(EventSettings, NetworkSettings):
    """Everything that training a base depends on."""

    preset: Literal["default", "paper"] | None = about(
        "With paper, a new base takes the paper's network, input, published labels and training."
    )
    horizons: Annotated[str, AfterValidator(_horizons)] | None = about(
        "How far ahead the expected moves look, or none. 100ms,1s,5s,30s in a new store."
    )


class TrainSettings(ReadingSettings, ModelSettings):
    """The settings of `train`."""
