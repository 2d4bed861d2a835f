"""What a base fixes for good: its architecture, its input and its targets."""

import re
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

WINDOW = 10  # events
WIDTH = 40  # inputs for each event of the window
CONTEXT = 24  # inputs on clock time and trades, read for the newest event only
DOWN, FLAT, UP = range(3)
NO_LABEL = -1
CLASSES = ("down", "flat", "up")
MAX_HORIZONS = 8
LONGEST_HORIZON_MS = 3_600_000


class Layer(Struct, frozen=True):
    """A layer and the shape of its output.

    A "conv" layer has `features` filters, each `steps` events long.
    """

    kind: Literal["bl", "tabl", "conv"]
    features: int
    steps: int


class LabelRule(Struct, frozen=True):
    """The target of the three classes.

    A "forward" label sets the mean of the next `horizon` mids against the current mid. A
    "published" one is FI-2010's own for that horizon.
    """

    kind: Literal["forward", "published"] = "forward"
    horizon: int = 10
    threshold_bps: float = 0.2

    @property
    def given(self) -> bool:
        """True if the labels come with the data, and cannot be computed from its books."""
        return self.kind == "published"

    @property
    def delay(self) -> int:
        """Events until a label matures. FI-2010 counts ten exchange events for each of its own."""
        return self.horizon // 10 if self.given else self.horizon

    @property
    def name(self) -> str:
        return f"{self.kind} labels"

    @property
    def description(self) -> str:
        """One sentence that tells a reader what the classes mean."""
        if self.given:
            return f"The labels are those that FI-2010 publishes for a horizon of {self.horizon}."
        return (
            f"An event is up or down if the mean of the next {self.horizon} mids is more than "
            f"{self.threshold_bps:g} basis points from its own mid, and otherwise flat."
        )

    @property
    def naive_name(self) -> str:
        """The rule without a model that scores are set beside."""
        return "Repeat the last move" if self.given else "Repeat the newest label"

    @property
    def caveat(self) -> str | None:
        """What a reader of scores on these labels must be told."""
        if not self.given:
            return None
        return (
            "FI-2010's published labels mostly describe the past, "
            "so repeating the last move scores well on them."
        )


class Horizon(Struct, frozen=True, order=True):
    """A target in clock time: the move from an event's mid to the mid that stands `ms` later.

    It matures with the first event of the same run that comes after that moment.
    """

    ms: int

    @property
    def ns(self) -> int:
        return self.ms * 1_000_000

    @property
    def name(self) -> str:
        return f"{self.ms}ms" if self.ms % 1000 else f"{self.ms // 1000}s"

    @property
    def field(self) -> str:
        """The name of its forecast in a prediction."""
        return f"expected_bps_{self.name}"

    @property
    def sigma_field(self) -> str:
        """The name of that forecast's width."""
        return f"sigma_bps_{self.name}"


def parse_horizons(text: str) -> tuple[Horizon, ...]:
    """The horizons in a text such as "250ms,2s", shortest first. "none" gives none."""
    if text.strip() == "none":
        return ()
    horizons = set()
    for part in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,8})(ms|s)", part.strip())
        if not match:
            raise ValueError("must be whole numbers of ms or s, such as 250ms,2s, or none")
        horizons.add(Horizon(int(match[1]) * (1000 if match[2] == "s" else 1)))
    if len(horizons) > MAX_HORIZONS or max(horizons).ms > LONGEST_HORIZON_MS:
        raise ValueError(
            f"must be at most {MAX_HORIZONS} horizons, none over {LONGEST_HORIZON_MS // 1000}s"
        )
    return tuple(sorted(horizons))


DEFAULT_HORIZONS = parse_horizons("100ms,1s,5s,30s")
TABL = (Layer("bl", 64, 3), Layer("bl", 64, 2), Layer("tabl", 3, 1))


class Spec(Struct, frozen=True):
    """A network, its input and its targets. The defaults are what model format 1 implies."""

    layers: tuple[Layer, ...] = TABL
    input: Literal["features", "book"] = "features"
    label: LabelRule = LabelRule()
    priced: bool = True  # False for a base of books that came normalised
    horizons: tuple[Horizon, ...] = ()
    # The heads' unit is at least this share of a usual move of the mid. Where a tick is tiny, such
    # a move is a hundred spreads, and heads that count in spreads would not carry over to there.
    least_unit: float = 0.0

    @property
    def targets(self) -> tuple[LabelRule | Horizon, ...]:
        """What the network forecasts, in the order of its outputs."""
        return (self.label, *self.horizons)

    @property
    def horizons_ns(self) -> NDArray[np.int64]:
        return np.array([horizon.ns for horizon in self.horizons], np.int64)

    @property
    def outputs(self) -> int:
        """One for each class, then one head for each horizon."""
        return len(CLASSES) + len(self.horizons)

    @property
    def network(self) -> tuple[Layer, ...]:
        """The layers as they are built: the last one also holds the heads."""
        *hidden, last = self.layers
        return (*hidden, replace(last, features=last.features + len(self.horizons)))

    @property
    def bilinear(self) -> bool:
        """True if the compiled kernel can serve the network."""
        return all(layer.kind != "conv" for layer in self.layers)

    @property
    def has_context(self) -> bool:
        """True if the first layer also reads the newest event's inputs on time and trades."""
        return bool(self.horizons) and self.input == "features" and self.bilinear

    @property
    def width(self) -> int:
        """The inputs of one event: those of the window, then any context."""
        return WIDTH + CONTEXT * self.has_context

    @property
    def live(self) -> bool:
        """True if a live feed holds all that the model needs."""
        return self.priced and not self.label.given
