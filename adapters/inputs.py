"""The one definition of a network's input, the same in serving and in training.

Serving calls `on_trade` and `on_event` row by row, and `inputs_of` calls them over a history.
Neither can see a later book or trade.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined, spliced
from adapters.conditions import ODD, USUAL, Marks, marks_of
from adapters.context import CONTEXT_MEMORY, TRADE_COLUMNS, Context, on_context, on_trade
from adapters.features import FEATURE_MEMORY, Feature, on_book
from adapters.history import NO_TRADES, History
from adapters.model import Model
from adapters.numerics import LIMIT, Floats, Record, Row, bounded
from adapters.spec import CONTEXT, WIDTH

Inputs = NDArray[np.float32]  # (events, width)

NAMES = tuple(name.lower() for name in (*Feature._fields, *Context._fields))
_COLUMNS = np.arange(WIDTH + CONTEXT)
_SIGNED = (_COLUMNS < Feature.STILLNESS) | (
    (_COLUMNS >= WIDTH) & (_COLUMNS < Context.THINNER_QUEUE)
)
# (64,) factors that turn an event's inputs into those with bids and asks swapped, or no trades.
MIRROR = np.where(_SIGNED, -1, 1).astype(np.float32)
WITHOUT_TRADES = np.where(np.isin(_COLUMNS, TRADE_COLUMNS), 0, 1).astype(np.float32)
# (64,) the inputs that change little over hundreds of events.
IS_SLOW = np.isin(
    _COLUMNS,
    [
        *(Feature.SLOW_DRIFT, Feature.SLOW_MOVE_RATE, Feature.VOLATILITY, Feature.DEEP_FLOW),
        *(Feature.DEPTH, Feature.DEPTH_IMBALANCE, Feature.MEAN_IMBALANCE),
        *(Feature.SLOPE_IMBALANCE, Feature.LARGE_COST, Context.VARIANCE_PER_EVENT),
        *(Context.EVENTS_30S, Context.VARIANCE_30S),
    ],
)
_GROUPED: dict[str, list[int]] = {
    "recent price moves": [
        *range(Feature.MOVE, Feature.BEST_IMBALANCE),
        *(Context.RETURN_300MS, Context.RETURN_3S, Context.QUOTE_MOVES, Context.AGE_IMBALANCE),
    ],
    "best queues": [
        *(Feature.BEST_IMBALANCE, Feature.BEST_SIZE),
        *(Context.MICRO_PRICE, Context.QUEUE_IMBALANCE, Context.THINNER_QUEUE),
    ],
    "deeper levels": [
        *range(Feature.CLOSE_IMBALANCE, Feature.ADDED_IMBALANCE),
        *(Feature.CLOSE_SIZE, Feature.DEPTH, Feature.LARGE_COST),
        *(Context.SECOND_IMBALANCE, Context.MEDIUM_COST_IMBALANCE),
    ],
    "order flow": [
        *range(Feature.ADDED_IMBALANCE, Feature.STILLNESS),
        *range(Feature.ADDED_BEST, WIDTH),
        *(Context.BEST_FLOW_30MS, Context.FLOW_3S),
    ],
    "trades": list(TRADE_COLUMNS),
}
# The columns by what they tell of. Each is in one group.
GROUPS = _GROUPED | {
    "pace and spread": sorted(set(range(WIDTH + CONTEXT)).difference(*_GROUPED.values()))
}


def z_score(base: Model) -> Floats:
    """(2, 40) the mean and the scale of a "book" input. Features have no rows here."""
    names = ("input.mean", "input.scale") if base.spec.input == "book" else ()
    return np.array([base.weights[name] for name in names], np.float64).reshape(-1, WIDTH)


@spliced
def on_event(
    memory: Record,
    context: Record,
    z_score: Floats,
    ts_ns: int,
    book: Floats,
    mark: int,
    row: Row,
) -> float:
    """Write the inputs of a book with this mark of `adapters.conditions` to `row`.

    Returns the book's unit in bps: about half the usual spread and gap between levels. A "book"
    input has none, and neither has an odd book, whose inputs are zero and leave no trace.
    """
    if mark == ODD:
        for column in range(len(row)):
            row[column] = 0
        return 0.0
    if len(z_score):
        _on_raw_book(z_score, book, row)
        return 0.0
    on_book(memory, book, mark != USUAL, row)
    if len(row) > WIDTH:
        on_context(context, memory, ts_ns, mark != USUAL, row)
    return float(0.5e4 * memory.unit / memory.mid)


@inlined
def _on_raw_book(z_score: Floats, book: Floats, row: Row) -> None:
    """Write the paper's input, the z-scored book, to `row`. An absent level counts as the mean."""
    for column in range(WIDTH):
        row[column] = bounded((book[column] - z_score[0, column]) / z_score[1, column], LIMIT)


def inputs_of(base: Model, history: History) -> Inputs:
    """(events, width) the inputs of a whole history."""
    return inputs_and_units(base, history, marks_of(history, base.spec))[0]


def inputs_and_units(base: Model, history: History, marks: Marks) -> tuple[Inputs, Floats]:
    """The inputs, and (events,) each book's unit in bps."""
    inputs = np.empty((len(history), base.spec.width), np.float32)
    units = np.empty(len(history))
    trades = history.trades or NO_TRADES
    state = (np.zeros(1, FEATURE_MEMORY), np.zeros(1, CONTEXT_MEMORY), z_score(base))
    books = (history.ts_ns, marks, history.levels)
    _describe(*state, *books, trades.before, trades.ts_ns, trades.values, inputs, units)
    return inputs, units


@compiled(nogil=True, _nrt=False)
def _describe(
    memories: NDArray[Any],
    contexts: NDArray[Any],
    z_score: Floats,
    ts_ns: NDArray[np.int64],
    marks: Marks,
    levels: Floats,
    trade_before: NDArray[np.int64],
    trade_ns: NDArray[np.int64],
    trades: Floats,
    inputs: Inputs,
    units: Floats,
) -> None:
    memory, context = memories[0], contexts[0]
    trade = 0
    for event, book in enumerate(levels):
        while trade < len(trades) and trade_before[trade] <= event:
            on_trade(context, trade_ns[trade], trades[trade, 0], trades[trade, 1], trades[trade, 2])
            trade += 1
        row = inputs[event]
        units[event] = on_event(memory, context, z_score, ts_ns[event], book, marks[event], row)
