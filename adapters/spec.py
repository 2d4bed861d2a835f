"""What a base fixes for good: its architecture, its input and its label rule."""

from typing import Literal

from msgspec import Struct

WINDOW = 10  # events
WIDTH = 40  # inputs per event
DOWN, FLAT, UP = range(3)
NO_LABEL = -1
CLASSES = ("down", "flat", "up")


class Layer(Struct, frozen=True):
    """A layer and the shape that it gives. A "conv" layer has `features` filters, each `steps` events long."""

    kind: Literal["bl", "tabl", "conv"]
    features: int
    steps: int


class LabelRule(Struct, frozen=True):
    """The mean of the next `horizon` mids against the current mid, or FI-2010's published label for that horizon."""

    kind: Literal["forward", "published"] = "forward"
    horizon: int = 10
    threshold_bps: float = 0.2


TABL = (Layer("bl", 64, 3), Layer("bl", 64, 2), Layer("tabl", 3, 1))


class Spec(Struct, frozen=True):
    layers: tuple[Layer, ...] = TABL
    input: Literal["features", "book"] = "features"
    label: LabelRule = LabelRule()
    priced: bool = True  # False for a base of books that came normalised

    @property
    def bilinear(self) -> bool:
        """Whether the compiled kernel can serve it."""
        return all(layer.kind != "conv" for layer in self.layers)
