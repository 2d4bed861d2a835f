"""How to train, as plain settings: ours and the paper's."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from adapters.spec import DEFAULT_HORIZONS, LabelRule, Layer, Spec

MIN_EVENTS = 3_000  # the fewest with which an adaptation is worth trying
GROWTH = 1.4  # a new symbol or regime adapts again whenever its events have grown by this factor
MAX_EVENTS = 500_000  # the most to hand to `adapt`
MAX_BASE_EVENTS = 1_000_000  # the most, over all symbols, to hand to `train_base`


class Recipe(Struct, frozen=True, kw_only=True):
    """The settings of one training.

    It takes `epochs` passes over the windows, within `min_steps` and `max_steps`.
    """

    rank: int = 16  # of an adapter; capped for each matrix by its shorter side
    strategy: Literal["is1", "is2"] = "is1"  # Eqs. 16-18 or Eqs. 19-21
    epochs: int = 4
    # One more pass for every so many windows: a few are soon learnt by heart, and many are not.
    extra_epoch_every: int | None = None
    min_steps: int = 300
    max_steps: int = 4_000
    batch: int = 256
    learning_rate: float = 0.005
    weight_decay: float = 0.0  # AdamW's
    # The precision of a Gaussian prior, which counts less as data grows. It spares the biases and
    # W2: they are few, and set the class mix and the confidence, which differ most between markets.
    prior: float = 0.0
    # "plateau" holds out the last 10% of each history, cuts the rate when their loss stalls and
    # keeps the best epoch.
    schedule: Literal["one-cycle", "plateau"] = "one-cycle"
    balanced: bool = False  # weigh each class by 1 / its count (Eq. 25)
    mirror: bool = True  # also learn from books with bids and asks swapped; needs "features"
    biases: bool = True  # an adapter also shifts the biases
    noise: float = 0.8  # the largest deviation of the random factor on slow inputs, with a context


DEFAULT_SPEC = Spec(horizons=DEFAULT_HORIZONS, least_unit=0.5)
BASE = Recipe(epochs=10, max_steps=10_000, batch=512, learning_rate=0.004, weight_decay=0.15)
ADAPTER = Recipe(
    epochs=2, extra_epoch_every=25_000, min_steps=80, max_steps=2_400, learning_rate=0.016, prior=45
)

PAPER_BASE = Recipe(
    epochs=40,
    min_steps=0,
    max_steps=40_000,
    learning_rate=0.01,
    schedule="plateau",
    balanced=True,
    mirror=False,
    biases=False,
)
PAPER_ADAPTER = replace(PAPER_BASE, rank=4, max_steps=4_000)
PAPER_SPEC = Spec(
    (Layer("bl", 60, 10), Layer("bl", 200, 10), Layer("tabl", 3, 1)), "book", LabelRule("published")
)

# Seven convolutions without padding, which shorten the window from 10 events to 1.
CNN = (*[Layer("conv", 34, 3)] * 2, *[Layer("conv", 34, 2)] * 4, Layer("conv", 3, 2))
