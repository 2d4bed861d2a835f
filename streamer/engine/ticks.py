"""The engine one book, trade or signal at a time, in a single compiled call that allocates nothing.

The call takes the steps that `Engine.process` takes for a batch, through the same functions. Its
batch has two rows: the book that the symbol may be holding, and the new row. `Forecaster` makes
these calls from Python, and `streamer export` makes a C library of them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined, spliced
from adapters.numerics import Floats, Record
from adapters.serving import pipeline
from adapters.serving.bundling import Bundle, Bundler, viewer
from adapters.serving.memory import Memory
from adapters.serving.pipeline import Batch, Integers
from adapters.spec import Spec
from replay.market import admission, sampling, signals
from replay.market.books import COLUMNS, NO_TIME, TRADE_SIDE
from replay.market.checks import HELD, SAMPLED_OUT, SERVED, copy_book
from replay.market.hours import NEVER_NS
from replay.market.levels import ASK, BID, fill_levels
from replay.market.repeats import PAST
from replay.market.sampling import MOST_IDLE_PERIODS, RUN, SEQ, TICK_NS
from replay.market.sequencer import Sampling, Sequencer

# A call gives a class, or one of these, or a reason of the sequencer less DROPPED.
NO_CALL = -1  # the row was taken, but gives no prediction
WRONG_SHAPE = -2
DROPPED = 100

_HELD_ROW, _NEW_ROW = range(2)
_RULES = np.dtype(
    [(name, np.int64) for name in ("pause_ns", "longest_ns", *Sampling.__annotations__)]
)
_LEVELS = types.Array(types.float64, 2, "A", readonly=True)


class Stream(NamedTuple):
    """The sequencer's state by slot, its rules, and the columns of the two rows."""

    admission: NDArray[Any]
    numbering: NDArray[Any]
    signal_names: Integers  # as `signals.as_words` gives them
    rules: NDArray[Any]  # (1,)
    slot: NDArray[np.int32]  # always 0, as the steps are given only the symbol's own records
    ts_ns: Integers
    levels: Floats
    trade: Floats
    is_trade: NDArray[np.bool_]
    accepted: Integers  # this and the next four are what `admission.judge_rows` fills
    opens_run: NDArray[np.bool_]
    reasons: NDArray[np.int8]
    clock_ns: Integers
    held_row: Integers
    ticks: Integers  # this and the next are what `sampling.run_clocks` fills
    trade_seq: Integers
    no_pasts: NDArray[Any]
    no_losses: NDArray[np.bool_]


class Room:
    """The arrays that a row is served in."""

    def __init__(self, sequencer: Sequencer, spec: Spec) -> None:
        rules = (
            sequencer.pause_ns,
            sequencer.longest_silence_ns,
            *vars(sequencer.sampling).values(),
        )
        events = MOST_IDLE_PERIODS + 2 if sequencer.sampling.clock_ns else 2
        self.stream = Stream(
            admission=sequencer.admission.allocated,
            numbering=sequencer.numbering.allocated,
            signal_names=signals.as_words(sequencer.signal_names.allocated["names"]),
            rules=np.array([rules], _RULES),
            slot=np.zeros(2, np.int32),
            ts_ns=np.zeros(2, np.int64),
            levels=np.zeros((2, len(COLUMNS))),
            trade=np.full((2, 3), np.nan),
            is_trade=np.zeros(2, np.bool_),
            accepted=np.zeros(2, np.int64),
            opens_run=np.zeros(2, np.bool_),
            reasons=np.zeros(2, np.int8),
            clock_ns=np.zeros(2, np.int64),
            held_row=np.zeros(1, np.int64),
            ticks=np.zeros((4, events), np.int64),
            trade_seq=np.zeros(2, np.int64),
            no_pasts=np.zeros((0, 2), PAST),
            no_losses=np.zeros(0, np.bool_),
        )
        results = pipeline.room_for_results(events, spec)
        self.batch = Batch(
            order=np.arange(events),
            slot=np.zeros(events, np.int32),
            seq=np.zeros(events, np.int64),
            run=np.zeros(events, np.int64),
            ts_ns=np.zeros(events, np.int64),
            source_ns=np.zeros(events, np.int64),
            levels=np.zeros((events, len(COLUMNS))),
            close_ns=np.zeros(events, np.int64),
            published=np.zeros(0, np.int8),
            excluded=np.zeros(0, np.bool_),
            **pipeline.NO_TRADES,
            **{name: np.zeros_like(each) for name, each in results.items()},
        )

    def bundle(self, memory: Bundle) -> Bundle:
        """One bundle for the engine's memory and these arrays."""
        return np.concatenate([memory, _STREAM.bundle(self.stream), _BATCH.bundle(self.batch)])


_EXAMPLE = Room(Sequencer(0, Sampling()), Spec())
_STREAM = Bundler(_EXAMPLE.stream)
_BATCH = Bundler(tuple(_EXAMPLE.batch))
_memory_at = pipeline.BUNDLER.arrays
_stream_at = _STREAM.arrays
_batch_at = _BATCH.arrays
_integers_at = viewer(np.zeros(1, np.int64))
_STREAM_ROW = len(Memory._fields)
_BATCH_ROW = _STREAM_ROW + len(Stream._fields)
BUNDLE_ROWS = _BATCH_ROW + len(Batch._fields)


def entry_points() -> tuple[Any, Any]:
    """The calls for a book and for a trade or signal, compiled once for arrays of any layout.

    They skip numba's look at the types, which is a tenth of a tick. So the caller must pass
    integers, floats and arrays just as they are declared here.
    """
    where = (types.int64[:, ::1], types.int64, types.int64)
    book_call: Any = _on_book
    trade_call: Any = _on_trade
    return (
        book_call.compile((*where, _LEVELS, _LEVELS)),
        trade_call.compile((*where, types.float64, types.float64, types.float64)),
    )


@compiled(_nrt=False)
def _on_book(bundle: Bundle, slot: int, ts_ns: int, bids: Floats, asks: Floats) -> int:
    if bids.shape[1] != 2 or asks.shape[1] != 2:
        return WRONG_SHAPE
    return on_book(bundle, slot, ts_ns, bids, asks)


@compiled(_nrt=False)
def _on_trade(bundle: Bundle, slot: int, ts_ns: int, price: float, size: float, side: float) -> int:
    return on_trade(bundle, slot, ts_ns, price, size, side)


@spliced
def on_book(bundle: Bundle, slot: int, ts_ns: int, bids: Floats, asks: Floats) -> int:
    """Serve a book whose sides are (levels, 2). Its prediction is then the symbol's latest."""
    stream = _stream_at(bundle[_STREAM_ROW:])
    fill_levels(stream.levels, _NEW_ROW, ASK, asks[:, 0], asks[:, 1])
    fill_levels(stream.levels, _NEW_ROW, BID, bids[:, 0], bids[:, 1])
    stream.trade[_NEW_ROW, TRADE_SIDE] = np.nan
    events = _take_row(bundle, slot, ts_ns)
    reason = int(stream.reasons[_NEW_ROW])
    if reason == HELD and not stream.numbering[slot].next_seq:
        return NO_CALL  # a symbol's first book is held, although nothing is wrong with its time
    if reason not in (SERVED, SAMPLED_OUT):
        return reason - DROPPED
    # Under a clock, a trade or a signal may have ended a tick, which their calls cannot return.
    memory = _memory_at(bundle)
    latest = memory.latest[slot]
    is_owed = latest.unreturned == memory.serving[slot].model_number
    latest.unreturned = 0
    if events or (is_owed and latest.seq >= stream.numbering[slot].run):
        return int(latest.call)
    return SAMPLED_OUT - DROPPED


@spliced
def on_trade(bundle: Bundle, slot: int, ts_ns: int, price: float, size: float, side: float) -> int:
    """Take a trade, or a signal's value, number and kind. Gives NO_CALL unless it is dropped."""
    stream = _stream_at(bundle[_STREAM_ROW:])
    trade = stream.trade[_NEW_ROW]
    trade[0], trade[1], trade[2] = price, size, side
    if _take_row(bundle, slot, ts_ns):
        memory = _memory_at(bundle)
        memory.latest[slot].unreturned = memory.serving[slot].model_number
    if stream.reasons[_NEW_ROW] != SERVED:
        return int(stream.reasons[_NEW_ROW]) - DROPPED
    pipeline.take_trade(bundle, slot, ts_ns, price, size, side)
    return NO_CALL


@spliced
def on_signal(
    bundle: Bundle, slot: int, ts_ns: int, name: Integers, value: float, kind: float
) -> int:
    """Take a signal by its name, as `signals.as_words` gives it."""
    known = _stream_at(bundle[_STREAM_ROW:]).signal_names[slot]
    return on_trade(bundle, slot, ts_ns, value, signals.number_of(known, name, value, kind), kind)


@inlined
def on_gap(bundle: Bundle, slot: int) -> None:
    """Make the symbol's next book open a run."""
    _stream_at(bundle[_STREAM_ROW:]).admission[slot].has_lost = True


@spliced
def _take_row(bundle: Bundle, slot: int, ts_ns: int) -> int:
    """Judge the new row, serve the events that it brings about, and count them."""
    stream = _stream_at(bundle[_STREAM_ROW:])
    arrays = _batch_at(bundle[_BATCH_ROW:])
    batch = Batch(*arrays)
    accepted = stream.accepted[: _admit(stream, slot, ts_ns)]
    if stream.rules[0].clock_ns:
        events = _run_clock(stream, batch, slot, accepted)
    else:
        events = _pick(stream, batch, slot, accepted)
    if not events:
        return 0
    serving = _memory_at(bundle).serving[slot]
    for event in range(events):
        batch.slot[event] = slot
        batch.source_ns[event] = batch.ts_ns[event]
        batch.close_ns[event] = _close_ns(serving, batch.ts_ns[event])
    pipeline.serve(bundle, (batch.order[:events],) + arrays[1:])  # noqa: RUF005  # numba has no *
    return events


@inlined
def _admit(stream: Stream, slot: int, ts_ns: int) -> int:
    """Judge the two rows, and count those that are accepted. The new one may be held in turn."""
    record = stream.admission[slot]
    if record.is_holding:
        stream.ts_ns[_HELD_ROW] = record.held.ts_ns
        copy_book(stream.levels[_HELD_ROW], record.held.levels)
    stream.ts_ns[_NEW_ROW] = ts_ns
    rows = (stream.slot, stream.ts_ns, stream.ts_ns, stream.levels, stream.trade, stream.no_losses)
    out = (stream.accepted, stream.opens_run, stream.reasons, stream.clock_ns, stream.held_row)
    own = stream.admission[slot : slot + 1]
    pause_ns = stream.rules[0].pause_ns
    count, _ = admission.judge_rows(own, stream.no_pasts, rows, 1, True, pause_ns, out)
    if stream.reasons[_NEW_ROW] == HELD:
        record.held.ts_ns = ts_ns
        record.held.recorded_ns = NO_TIME
        copy_book(record.held.levels, stream.levels[_NEW_ROW])
    stream.is_trade[_NEW_ROW] = not np.isnan(stream.trade[_NEW_ROW, TRADE_SIDE])
    return count


@inlined
def _pick(stream: Stream, batch: Batch, slot: int, accepted: Integers) -> int:
    """Put the books that the sampling picks into the batch, and count them."""
    rules = stream.rules[0]
    record = stream.numbering[slot]
    events = 0
    for row in accepted:
        book = stream.levels[row]
        ts_ns = stream.clock_ns[row]
        fresh = stream.opens_run[row]
        if not stream.is_trade[row] and sampling.pick(
            record, book, ts_ns, fresh, rules.changed != 0, rules.every, rules.period_ns
        ):
            batch.seq[events] = record.next_seq - 1
            batch.run[events] = record.run
            batch.ts_ns[events] = ts_ns
            copy_book(batch.levels[events], book)
            events += 1
    return events


@inlined
def _run_clock(stream: Stream, batch: Batch, slot: int, accepted: Integers) -> int:
    """Put the ticks that the rows show to be over into the batch, and count them.

    They always fit, as a book that was held opens a run, and so ends no period.
    """
    rules = stream.rules[0]
    own = stream.numbering[slot : slot + 1]
    rows = (stream.slot, stream.clock_ns, stream.levels, stream.is_trade, stream.opens_run)
    out = (stream.ticks, batch.levels, stream.trade_seq)
    clock = (rules.clock_ns, rules.longest_ns)
    _, events = sampling.run_clocks(own, accepted, rows, stream.reasons, clock, out)
    for event in range(events):
        batch.seq[event] = stream.ticks[SEQ, event]
        batch.run[event] = stream.ticks[RUN, event]
        batch.ts_ns[event] = stream.ticks[TICK_NS, event]
    return events


@inlined
def _close_ns(serving: Record, ts_ns: int) -> int:
    """What `Market.closes` gives, from the `Market.edges` that the SERVING record points at."""
    edges = _integers_at(serving.edges, (serving.edge_count,))
    passed = 0
    end = len(edges)
    while passed < end:
        middle = (passed + end) // 2
        if edges[middle] <= ts_ns:
            passed = middle + 1
        else:
            end = middle
    if passed % 2:
        return ts_ns
    return int(edges[passed]) if passed < len(edges) else NEVER_NS
