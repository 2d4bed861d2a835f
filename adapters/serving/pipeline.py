"""The way of an event through serving: its inputs, the forward pass, its forecasts and scores.

A batch is served symbol by symbol, in groups of consecutive events. A symbol's state and weights
are then fetched once for the group, and its windows share their first projection.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters import blend, conditions, inputs, labels, signals
from adapters.compiling import compiled, inlined, spliced, subroutine
from adapters.conditions import ODD, OK, RESUMED, TRADES_STOPPED, USUAL, WARMING_UP
from adapters.context import STOPPED, on_trade
from adapters.numerics import Floats32, Record, Row, copy_record
from adapters.serving import calls, clock_offset, kernel, move_scores, scoreboard, windows
from adapters.serving.bundling import Bundle, Bundler
from adapters.serving.kernel import GROUP, KEPT, STRIDE
from adapters.serving.memory import Memory, example_memory
from adapters.serving.scoreboard import BASE, FORECASTERS, NAIVE, SERVED
from adapters.spec import CLASSES, FLAT, NO_LABEL, WIDTH, WINDOW, Spec

Integers = NDArray[np.int64]
Forward = Callable[[Floats32], Floats32]  # from (windows, 10, width) to (windows, outputs)

# The columns of `Batch.classes`. CALL and QUALITY are the event's own. The others are the outcome
# of the earlier event whose label it brings: that label, each forecaster's call, and if it counts.
CALL, QUALITY, LABEL, CALLS = range(4)
SCORED = CALLS + len(FORECASTERS)
_CLASSES = len(CLASSES)
_ASK, _BID = 0, 2  # the best prices in a book
_NEVER_NS = np.iinfo(np.int64).max
_WARM_OUTCOMES = 1_000  # matured events at the shortest horizon, until which a symbol is warming up

NO_TRADES: dict[str, NDArray[Any]] = {  # the fields of a Batch without any
    "trade_order": np.empty(0, np.int64),
    "trade_slot": np.empty(0, np.int32),
    "trade_seq": np.empty(0, np.int64),
    "trade_ns": np.empty(0, np.int64),
    "trades": np.empty((0, 3)),
}
BUNDLER = Bundler(example_memory())
_memory_at = BUNDLER.arrays


class Batch(NamedTuple):
    """Events and trades to serve, and room for the results. An optional array may have no rows."""

    order: Integers  # the events to serve, by slot and then by `seq`
    slot: NDArray[np.int32]  # (events,)
    seq: Integers
    run: Integers
    ts_ns: Integers
    source_ns: Integers  # when it took place
    levels: NDArray[np.float64]  # (events, 40)
    close_ns: Integers  # optional; the end of its session
    published: NDArray[np.int8]  # optional; its label
    excluded: NDArray[np.bool_]  # optional; it is not to be scored

    trade_order: Integers  # the trades to take, by slot and then by arrival
    trade_slot: NDArray[np.int32]  # (trades,)
    trade_seq: Integers  # of the event that it precedes
    trade_ns: Integers
    trades: NDArray[np.float64]  # (trades, 3) as `take_trade` takes them; signals among them

    # (events, 3 + 2 × horizons) probabilities, then expected moves and then their widths, in bps
    forecasts: Floats32
    classes: NDArray[np.int8]  # (events, SCORED + 1), NO_LABEL where there is none
    labelled_ns: Integers  # the time of the event that it labels
    move_bps: Floats32  # that event's move


def room_for_results(events: int, spec: Spec) -> dict[str, NDArray[Any]]:
    """The last four fields of a Batch."""
    return {
        "forecasts": np.empty((events, spec.outputs + len(spec.horizons)), np.float32),
        "classes": np.empty((events, SCORED + 1), np.int8),
        "labelled_ns": np.empty(events, np.int64),
        "move_bps": np.empty(events, np.float32),
    }


@compiled(nogil=True, _nrt=False)
def serve(bundle: Bundle, arrays: Any) -> None:
    """Serve a Batch, given as a plain tuple, which numba takes in twice as fast."""
    memory = _memory_at(bundle)
    batch = Batch(*arrays)
    done = 0
    trade = 0
    while True:
        count, trade = _describe_group(bundle, arrays, done, trade)
        if not count:
            return
        slot = batch.slot[batch.order[done]]
        serving = memory.serving[slot]
        for model in range(1 + serving.is_adapted):
            weights = serving.weights if model == SERVED else memory.rules[0].base_weights
            kernel.forward(
                memory.plan,
                weights,
                memory.strip,
                count,
                memory.projected[slot, model],
                memory.is_projected[slot],
                memory.scratch,
                memory.outputs[model],
            )
        memory.is_projected[slot] = True
        _finish_group(bundle, arrays, done, count)
        done += count


def serve_by_torch(
    bundle: Bundle, memory: Memory, batch: Batch, forwards: Callable[[int], list[Forward]]
) -> None:
    """Serve a Batch with networks that the kernel lacks: a slot's own, then any base beside it."""
    done = 0
    trade = 0
    while True:
        count, trade = _describe(bundle, (*batch,), done, trade)
        if not count:
            return
        rows = np.arange(count)[:, None] + np.arange(WINDOW)
        stacked = memory.strip[rows, :WIDTH]
        for model, forward in enumerate(forwards(int(batch.slot[batch.order[done]]))):
            outputs = forward(stacked)
            memory.outputs[model, :count, : outputs.shape[1]] = outputs
        _finish(bundle, (*batch,), done, count)
        done += count


@subroutine
def take_trade(
    bundle: Bundle, slot: Any, ts_ns: int, price: float, size: float, side: float
) -> None:
    """Take a trade. A signal comes this way too, with its value, its number and its kind."""
    memory = _memory_at(bundle)
    if side >= signals.PLAIN:
        latest = memory.latest[slot]
        latest.signals = max(latest.signals, int(size) + 1)
        signals.on_value(memory.signals[slot, int(size)], price, side)
        return
    clock_offset.on_trade(memory.clock_offset[slot], ts_ns, price, side)
    if memory.rules[0].has_context:
        on_trade(memory.context[slot], ts_ns, price, size, side)


@spliced
def _describe_group(bundle: Bundle, arrays: Any, first: int, trade: int) -> tuple[int, int]:
    """Put the inputs of the next group on the strip. Returns its size, and the trades taken.

    After the last event, this takes the trades that are left.
    """
    memory = _memory_at(bundle)
    batch = Batch(*arrays)
    if first == len(batch.order):
        return 0, _take_trades(bundle, batch, trade, len(memory.window), 0)
    slot = batch.slot[batch.order[first]]
    window = memory.window[slot]
    windows.copy_rows(memory.strip, window.rows)
    count = 0
    for event in batch.order[first : first + GROUP]:
        if batch.slot[event] != slot:
            break
        trade = _take_trades(bundle, batch, trade, slot, batch.seq[event])
        if batch.seq[event] == batch.run[event]:
            window.events = 0
        _describe_event(bundle, slot, batch.source_ns[event], batch.levels[event], count)
        window.events += 1
        count += 1
    windows.copy_rows(window.rows, memory.strip[count:])
    return count, trade


@spliced
def _describe_event(
    bundle: Bundle, slot: int, ts_ns: int, book: NDArray[np.float64], place: int
) -> None:
    """Put an event's inputs and its NOTE at this place of the group."""
    memory = _memory_at(bundle)
    rules = memory.rules[0]
    window = memory.window[slot]
    state = memory.conditions[slot]
    context = memory.context[slot]
    fresh = window.events == 0
    mark = RESUMED if fresh else USUAL
    if rules.is_live:
        mark = conditions.on_book(state, ts_ns, fresh, book[_BID], book[_ASK])
    row = memory.strip[KEPT + place, : STRIDE if rules.has_context else WIDTH]
    note = memory.notes[place]
    features = memory.features[slot]
    note.unit_bps = inputs.on_event(features, context, memory.z_score, ts_ns, book, mark, row)
    if rules.hides_inputs:
        for column in range(len(row)):
            row[column] *= not rules.is_hidden[column]
    note.has_signals = memory.latest[slot].signals > 0 and mark != ODD
    if note.has_signals:
        _describe_signals(bundle, slot, ts_ns, (book[_BID] + book[_ASK]) / 2, mark != USUAL, place)
    note.age = window.events
    note.mark = mark
    note.has_stale_rows = state.stale_rows > 0
    note.is_upheaval = conditions.is_upheaval(state)
    note.quality = conditions.quality_of(state)
    if note.quality == OK and rules.has_context and context.trade_flow == STOPPED:
        note.quality = TRADES_STOPPED
    if mark != ODD:
        windows.follow_moments(window, row)
        clock_offset.on_book(memory.clock_offset[slot], ts_ns, book[_BID], book[_ASK])


@subroutine
def _describe_signals(
    bundle: Bundle, slot: Any, ts_ns: int, mid: float, opens_run: bool, place: int
) -> None:
    """Put the terms of the symbol's signals at this place of the group."""
    memory = _memory_at(bundle)
    latest = memory.latest[slot]
    described = memory.described_signals[place]
    described.count = latest.signals
    for number in range(latest.signals):
        signal = memory.signals[slot, number]
        state = signals.on_event(signal, ts_ns, mid, opens_run, described.terms[number])
        described.is_reference[number] = signal.is_reference
        described.is_flowing[number] = state == signals.FLOWING
        latest.signal_states[number] = state


@spliced
def _take_trades(bundle: Bundle, batch: Batch, taken: int, slot: int, seq: int) -> int:
    """Take the trades of earlier slots, and those of this slot that precede event `seq`."""
    while taken < len(batch.trade_order):
        row = batch.trade_order[taken]
        owner = np.int64(batch.trade_slot[row])
        if owner > slot or (owner == slot and batch.trade_seq[row] > seq):
            break
        trade = batch.trades[row]
        take_trade(bundle, owner, batch.trade_ns[row], trade[0], trade[1], trade[2])
        taken += 1
    return taken


@spliced
def _finish_group(bundle: Bundle, arrays: Any, first: int, count: int) -> None:
    """Turn the outputs of a group into predictions, and score the outcomes that it brings."""
    memory = _memory_at(bundle)
    batch = Batch(*arrays)
    slot = batch.slot[batch.order[first]]
    serving = memory.serving[slot]
    rules = memory.rules[0]
    moment = memory.event[0]
    event = 0
    for place in range(count):
        event = batch.order[first + place]
        note = memory.notes[place]
        served = memory.outputs[SERVED, place]
        base = memory.outputs[BASE if serving.is_adapted else SERVED, place]
        classes = batch.classes[event]
        for column in range(SCORED + 1):
            classes[column] = NO_LABEL
        _read_moment(moment, batch, event, note, serving, rules, memory.scoreboard[slot])

        # 1. This event labels the call that was made `delay` events ago.
        pending = memory.pending[slot, note.age % memory.pending.shape[1]]
        naive = _bring_label(bundle, batch, event, note, pending)

        # 2. Its own calls take that place in the ring.
        if note.age >= KEPT:
            pending.ts_ns = batch.ts_ns[event]
            pending.published = batch.published[event] if rules.labels_are_given else FLAT
            pending.is_scorable = moment.is_scorable and pending.published != NO_LABEL
            pending.is_spoilt = note.mark == ODD
            calls.note(pending, memory.calls[slot], served, base, serving, rules, naive)
            classes[CALL] = pending.calls[SERVED]
        for output in range(_CLASSES):
            batch.forecasts[event, output] = served[output]

        # 3. The heads become expected moves with their widths, and earlier ones mature.
        classes[QUALITY] = note.quality
        if memory.blend.shape[1]:
            row = memory.strip[KEPT + place, : STRIDE if rules.has_context else WIDTH]
            moment.signals.count = 0
            if note.has_signals:
                copy_record(moment.signals, memory.described_signals[place])
            _forecast_moves(bundle, slot, row, served, base, batch.forecasts[event])
            is_young = memory.blend[slot, 0].sample.matured_events < _WARM_OUTCOMES
            if is_young and note.quality in (OK, TRADES_STOPPED):
                classes[QUALITY] = WARMING_UP
    _note_latest(memory.latest[slot], batch, event)


@inlined
def _read_moment(
    moment: Record,
    batch: Batch,
    event: int,
    note: Record,
    serving: Record,
    rules: Record,
    board: Record,
) -> None:
    """Fill `moment`, an EVENT of `adapters.blend`."""
    book = batch.levels[event]
    moment.ts_ns = batch.source_ns[event]
    moment.close_ns = batch.close_ns[event] if len(batch.close_ns) else _NEVER_NS
    moment.mid = (book[_ASK] + book[_BID]) / 2
    moment.spread_bps = conditions.spread_bps(book[_BID], book[_ASK])
    moment.unit_bps = note.unit_bps
    moment.least_unit = rules.least_unit
    moment.mark = note.mark
    moment.is_ready = note.age >= KEPT and not note.has_stale_rows
    moment.is_upheaval = note.is_upheaval
    moment.is_adapted = serving.is_adapted
    moment.model_number = serving.model_number
    is_excluded = len(batch.excluded) > 0 and batch.excluded[event]
    is_behind = moment.ts_ns < board.learnt_ns  # so the blend has learnt from its future
    is_fair = not (is_excluded or is_behind or note.mark == ODD)
    in_base = serving.base_first_ns <= moment.ts_ns <= serving.base_last_ns
    is_trained_on = in_base or moment.ts_ns <= serving.adapter_last_ns
    moment.is_scorable = is_fair and not is_trained_on


@spliced
def _bring_label(bundle: Bundle, batch: Batch, event: int, note: Record, pending: Record) -> int:
    """Score the `pending` call by the label that this event brings. Returns the naive call."""
    memory = _memory_at(bundle)
    rules = memory.rules[0]
    slot = batch.slot[event]
    board = memory.scoreboard[slot]
    delay = memory.pending.shape[1]
    mid = memory.event[0].mid
    if note.mark == ODD:  # its mid has a part in the label of every call that waits
        for waiting in memory.pending[slot]:
            waiting.is_scorable = False
            waiting.is_spoilt = True
    label, move_bps = labels.on_mid(memory.mids[slot], note.age == 0, mid, rules.threshold_bps)
    naive = label
    if rules.labels_are_given:
        naive, _ = labels.on_mid(memory.last_mids[slot], note.age == 0, mid, 0.0)
        label = pending.published
    batch.move_bps[event] = move_bps
    batch.labelled_ns[event] = pending.ts_ns
    if note.age >= KEPT + delay:
        _note_outcome(batch.classes[event], pending, label)
        scoreboard.count_label(board, memory.watch[slot, 0], pending, label, delay)
        rate = max(0.001, 1 / (note.age - delay - KEPT + 1))
        board.delay_ns += rate * (batch.ts_ns[event] - pending.ts_ns - board.delay_ns)
        board.learnt_ns = max(board.learnt_ns, batch.source_ns[event])
        if rules.is_live and not (pending.is_spoilt or note.is_upheaval):
            given = (pending.probabilities[BASE], pending.calls[NAIVE], pending.calls[BASE])
            calls.learn(memory.calls[slot], *given, label)
    return FLAT if naive == NO_LABEL else naive


@spliced
def _forecast_moves(
    bundle: Bundle, slot: int, row: Row, served: Row, base: Row, forecasts: Row
) -> None:
    """Write the expected moves and widths of `memory.event` to its row of `Batch.forecasts`."""
    memory = _memory_at(bundle)
    event = memory.event[0]
    horizons_ns = memory.rules[0].horizons_ns
    scores = memory.move_scores[slot]
    stacks = memory.stacks[slot if event.signals.count else 0]
    state = (memory.variances[slot], memory.blend[slot], scores, stacks)
    blend.forecast(event, horizons_ns, state, row, served, base, forecasts[_CLASSES:])
    for head in range(len(scores)):
        watch = memory.watch[slot, 1 + head]
        move_scores.on_event(scores[head], watch, horizons_ns[head], event.ts_ns)


@inlined
def _note_outcome(classes: NDArray[np.int8], pending: Record, label: int) -> None:
    classes[LABEL] = label
    classes[SCORED] = pending.is_scorable
    for forecaster in range(len(FORECASTERS)):
        classes[CALLS + forecaster] = pending.calls[forecaster]


@inlined
def _note_latest(latest: Record, batch: Batch, event: int) -> None:
    latest.ts_ns = batch.ts_ns[event]
    latest.seq = batch.seq[event]
    latest.bid = batch.levels[event, _BID]
    latest.ask = batch.levels[event, _ASK]
    latest.call = batch.classes[event, CALL]
    latest.is_set = latest.call != NO_LABEL
    latest.was_ever_set |= latest.is_set
    latest.is_current = True
    latest.quality = batch.classes[event, QUALITY]
    forecasts = batch.forecasts[event]
    horizons = (len(forecasts) - _CLASSES) // 2
    for output in range(_CLASSES + horizons):
        latest.forecasts[output] = forecasts[output] if latest.is_set else 0
    for head in range(horizons):
        latest.sigmas[head] = forecasts[_CLASSES + horizons + head]


@compiled(_nrt=False)
def _describe(bundle: Bundle, arrays: Any, first: int, trade: int) -> tuple[int, int]:
    return _describe_group(bundle, arrays, first, trade)


@compiled(_nrt=False)
def _finish(bundle: Bundle, arrays: Any, first: int, count: int) -> None:
    _finish_group(bundle, arrays, first, count)
