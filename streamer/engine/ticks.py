"""The engine one book or trade at a time, in a single compiled call.

The call takes the steps that `Engine.process` takes for a batch, through the same functions. It
leaves the rare cases to `process`: a book that must be held or releases one, and a clock's tick.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.serving import pipeline
from adapters.serving.memory import Memory
from adapters.serving.pinning import Pin, Pinner
from adapters.serving.pipeline import CALL, Batch
from adapters.spec import Spec
from replay.market import admission, checks, sampling
from replay.market.books import COLUMNS, TRADE_PRICE, TRADE_SIDE, TRADE_SIZE
from replay.market.levels import ASK, BID, fill_side
from replay.market.sequencer import Sampling, Sequencer

# `on_book` gives a class, or one of these, or a reason of the sequencer less DROPPED.
NO_CALL = -1
UNUSUAL = -2  # nothing has changed; give the row to `process`
WRONG_SHAPE = -3
DROPPED = 100

_RULES = np.dtype([(name, np.int64) for name in ("pause_ns", *Sampling.__annotations__)])
_LEVELS = types.Array(types.float64, 2, "A", readonly=True)


class _Stream(NamedTuple):
    """The sequencer's state, and room for what is passed in."""

    admission: NDArray[Any]
    numbering: NDArray[Any]
    rules: NDArray[Any]  # (1,)
    depth: NDArray[np.int64]  # (1,) of the side in hand
    trade: NDArray[np.float64]  # (3,)


class Room:
    """The arrays that a tick is served in."""

    def __init__(self, sequencer: Sequencer, spec: Spec) -> None:
        rules = np.array([(sequencer.pause_ns, *vars(sequencer.sampling).values())], _RULES)
        tables = (sequencer.admission.allocated, sequencer.numbering.allocated)
        self.stream = _Stream(*tables, rules, np.zeros(1, np.int64), np.zeros(3))
        self.batch = Batch(
            order=np.zeros(1, np.int64),
            slot=np.zeros(1, np.int32),
            seq=np.zeros(1, np.int64),
            run=np.zeros(1, np.int64),
            ts_ns=np.zeros(1, np.int64),
            source_ns=np.zeros(1, np.int64),
            levels=np.zeros((1, len(COLUMNS))),
            close_ns=np.zeros(1, np.int64),
            published=np.zeros(0, np.int8),
            excluded=np.zeros(0, np.bool_),
            **pipeline.NO_TRADES,
            **pipeline.room_for_results(1, spec),
        )

    def pin(self, memory: Pin) -> Pin:
        """One pin for the engine's memory and these arrays."""
        return np.concatenate([memory, _STREAM.pin(self.stream), _BATCH.pin(self.batch)])


_EXAMPLE = Room(Sequencer(0, Sampling()), Spec())
_STREAM = Pinner(_EXAMPLE.stream)
_BATCH = Pinner(tuple(_EXAMPLE.batch))
_stream_at = _STREAM.arrays
_batch_at = _BATCH.arrays
_STREAM_ROW = len(Memory._fields)
_BATCH_ROW = _STREAM_ROW + len(_Stream._fields)


def entry_points() -> tuple[Any, Any]:
    """`on_book` and `on_trade`, compiled once for arrays of any layout.

    They skip numba's look at the types, which is a tenth of a tick. So the caller must pass
    integers, floats and two-dimensional arrays of float64, just as declared.
    """
    where = (types.int64[:, ::1], types.int64, types.int64)
    book_call: Any = on_book
    trade_call: Any = on_trade
    return (
        book_call.compile((*where, types.int64, _LEVELS, _LEVELS)),
        trade_call.compile((*where, types.float64, types.float64, types.float64)),
    )


@compiled(_nrt=False)
def on_book(
    pin: Pin,
    slot: int,
    ts_ns: int,
    close_ns: int,
    bids: NDArray[np.float64],
    asks: NDArray[np.float64],
) -> int:
    """Serve a book whose sides are (levels, 2). Its prediction is then the symbol's latest."""
    if bids.shape[1] != 2 or asks.shape[1] != 2:
        return WRONG_SHAPE
    stream = _stream_at(pin[_STREAM_ROW:])
    arrays = _batch_at(pin[_BATCH_ROW:])
    batch = Batch(*arrays)
    _fill(batch.levels, ASK, asks, stream.depth)
    _fill(batch.levels, BID, bids, stream.depth)
    book = batch.levels[0]
    rules = stream.rules[0]
    record = stream.admission[slot]
    numbering = stream.numbering[slot]

    reason = admission.screen(record, book, ts_ns, True)
    if reason:
        return reason - DROPPED
    is_usual = admission.is_on_time(record, ts_ns, rules.pause_ns)
    if not is_usual or record.is_holding or record.has_lost or _is_due(rules, numbering, ts_ns):
        return UNUSUAL
    ts_ns = admission.accept(record, book, ts_ns)
    if rules.clock_ns:
        sampling.stand(numbering, book, ts_ns)
        return checks.SAMPLED_OUT - DROPPED
    changed = rules.changed != 0
    if not sampling.pick(numbering, book, ts_ns, False, changed, rules.every, rules.period_ns):
        return checks.SAMPLED_OUT - DROPPED

    batch.slot[0] = slot
    batch.seq[0] = numbering.next_seq - 1
    batch.run[0] = numbering.run
    batch.ts_ns[0] = ts_ns
    batch.source_ns[0] = ts_ns
    batch.close_ns[0] = close_ns
    pipeline.serve(pin, arrays)
    return int(batch.classes[0, CALL])


@compiled(_nrt=False)
def on_trade(pin: Pin, slot: int, ts_ns: int, price: float, size: float, side: float) -> int:
    """Take a trade or a signal, and give NO_CALL unless it is dropped or unusual."""
    stream = _stream_at(pin[_STREAM_ROW:])
    stream.trade[TRADE_PRICE] = price
    stream.trade[TRADE_SIZE] = size
    stream.trade[TRADE_SIDE] = side
    reason = checks.trade_fault(stream.trade, ts_ns)
    if reason:
        return reason - DROPPED
    if _is_due(stream.rules[0], stream.numbering[slot], ts_ns):
        return UNUSUAL
    pipeline.take_trade(pin, slot, ts_ns, price, size, side)
    return NO_CALL


@inlined
def _fill(
    books: NDArray[np.float64], side: int, levels: NDArray[np.float64], depth: NDArray[np.int64]
) -> None:
    depth[0] = len(levels)
    fill_side(books, side, depth, levels[:, 0], levels[:, 1])


@inlined
def _is_due(rules: Any, numbering: Any, ts_ns: int) -> bool:
    """True if a row at this time makes a clock tick or start."""
    return bool(rules.clock_ns and (ts_ns > numbering.due_ns or not numbering.has_clock))
