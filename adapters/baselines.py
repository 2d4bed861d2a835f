"""The inputs of the desk regression, which is what a desk forecasts with before it has a network.

They are the micro-price's distance from the mid, the size imbalance to four depths, and the
order-flow imbalance of levels 1 to 5 faded over 1, 10 and 100 events. Each is divided by its
running deviation, so that one ridge regression suits any market.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.numerics import Floats, Record, bounded, warming

_DEPTHS = (1, 3, 5, 10)
_FLOW_LEVELS = 5
_SPANS = (1, 10, 100)  # events
NAMES = (
    "micro_price",
    *(f"imbalance_{depth}" for depth in _DEPTHS),
    *(f"flow_level_{level + 1}_over_{span}" for level in range(_FLOW_LEVELS) for span in _SPANS),
)
_COLUMNS = len(NAMES)
_FIRST_FLOW = 1 + len(_DEPTHS)
_LEFT = 1 - 1 / np.array(_SPANS)  # of a sum of flows after one event
_LIMIT = 5.0  # deviations

_DESK = np.dtype(
    [
        ("events", np.float64),
        ("book", np.float64, 4 * _FLOW_LEVELS),  # of the event before
        ("raw", np.float64, _COLUMNS),
        ("squares", np.float64, _COLUMNS),
    ]
)


def new_state() -> NDArray[Any]:
    """What `desk_inputs` remembers of one symbol between calls."""
    return np.zeros(1, _DESK)


@compiled(nogil=True)
def desk_inputs(
    state: NDArray[Any], fresh: NDArray[np.bool_], levels: Floats
) -> NDArray[np.float32]:
    """(events, 20) the columns in NAMES for one symbol's next events. `state` moves on."""
    desk = state[0]
    inputs = np.empty((len(levels), _COLUMNS), np.float32)
    for event in range(len(levels)):
        _follow_sizes(desk, levels[event])
        _follow_flows(desk, levels[event], fresh[event] or not desk.events)
        desk.events += 1
        rate = warming(desk.events, 0.0005)
        for column in range(_COLUMNS):
            value = desk.raw[column]
            desk.squares[column] += rate * (value * value + 1e-60 - desk.squares[column])
            inputs[event, column] = bounded(value / np.sqrt(desk.squares[column]), _LIMIT)
    return inputs


@inlined
def _follow_sizes(desk: Record, book: Floats) -> None:
    asks = bids = 0.0
    column = 1
    for level in range(_DEPTHS[-1]):
        asks += _present(book[4 * level + 1])
        bids += _present(book[4 * level + 3])
        if level + 1 == _DEPTHS[column - 1]:
            desk.raw[column] = bounded((bids - asks) / (bids + asks), 1.0)
            column += 1
    desk.raw[0] = desk.raw[1] * (book[0] - book[2]) / (book[0] + book[2])


@inlined
def _follow_flows(desk: Record, book: Floats, fresh: bool) -> None:
    """Order-flow imbalance as Cont, Kukanov and Stoikov define it, level by level."""
    for level in range(_FLOW_LEVELS):
        ask, bid = 4 * level, 4 * level + 2
        flow = _joined(book[bid], book[bid + 1], desk.book[bid], desk.book[bid + 1])
        flow -= _joined(-book[ask], book[ask + 1], -desk.book[ask], desk.book[ask + 1])
        for span in range(len(_SPANS)):
            column = _FIRST_FLOW + len(_SPANS) * level + span
            faded = _LEFT[span] * desk.raw[column]
            desk.raw[column] = 0.0 if fresh else flow + (faded if abs(faded) > 1e-30 else 0.0)
    for column in range(4 * _FLOW_LEVELS):
        desk.book[column] = book[column]


@inlined
def _joined(price: float, size: float, old_price: float, old_size: float) -> float:
    """The size that joined a level on which a higher price is better; 0 if it is absent."""
    return (size if price >= old_price else 0.0) - (old_size if price <= old_price else 0.0)


@inlined
def _present(size: float) -> float:
    return size if size > 0 else 0.0
