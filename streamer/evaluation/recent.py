"""Scores of one symbol's newest events, read from the store so that serving pays nothing."""

from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from adapters import scores
from adapters.spec import Horizon
from streamer.evaluation import move_scores
from streamer.evaluation.intervals import mean_over_symbols
from streamer.evaluation.outcomes import Events, Join
from streamer.evaluation.peers import PEERS, Peers
from streamer.evaluation.rows import SymbolRows
from streamer.store.store import Store

_POINT_EVENTS = 1_000
_MOST_POINTS = 120
_PEER_EVENTS = 30_000
# A trace covers so many horizons, but no fewer and no more events than these.
_TRACE_HORIZONS = 120
_FEWEST_TRACED = 100
_MOST_TRACED = 30_000
_TRACE_POINTS = 240


class Point(msgspec.Struct):
    """The scores of a stretch of one model's events that ends at `ts`. Macro-F1 is from 0 to 1."""

    ts: int
    events: int
    served: float
    base: float
    naive: float
    model: str
    r2: dict[str, float | None]  # by the horizon's name; None if the mid never moved


class PeerScores(msgspec.Struct):
    """R² of the served model and of the desks' signals, on the same events."""

    events: int
    # By forecaster, then by the horizon's name. None where too few outcomes have matured.
    r2: dict[str, dict[str, float | None]]


class TracePoint(msgspec.Struct):
    """One forecast, and what then happened. A figure that is not known is NaN, or null in JSON."""

    ts: int
    run: int  # changes at a gap, across which no line should be drawn
    mid: float
    expected_bps: float
    sigma_bps: float
    move_bps: float  # unknown until the horizon has passed, and for an event that is not scored


class Trace(msgspec.Struct):
    """The newest forecasts at one horizon. The counts are of all of them, not only those listed."""

    horizon: str
    forecasts: list[TracePoint] = []  # spread evenly over time, oldest first
    matured: int = 0  # forecasts whose move is known
    within_band: int = 0  # of those, the ones whose error was at most `sigma_bps`
    moved: int = 0  # of those, the ones after which the mid was not the same
    right_way: int = 0  # of the latter, the ones whose expected move had the right sign


def recent_forecasts(store: Store, symbol: str, horizon: Horizon) -> Trace:
    """The symbol's newest stored forecasts beside their outcomes, for the page's chart."""
    events = _traced_events(store, symbol, horizon)
    if events is None:
        return Trace(horizon.name)
    expected, sigma = events.expected_bps[:, 0], events.sigma_bps[:, 0]
    matured = events.matured(0) & np.isfinite(expected)
    moves = np.where(matured, events.moved_bps[:, 0], np.nan)
    moved = matured & (moves != 0)

    # Each point is the last event before its moment, so none is chosen for how it turned out.
    moments = np.linspace(
        events.elapsed_ns[0], events.elapsed_ns[-1], _TRACE_POINTS, dtype=np.int64
    )
    shown = np.unique(events.elapsed_ns.searchsorted(moments, "right") - 1)
    columns = (events.ts_ns, events.fresh.cumsum(), events.mid, expected, sigma, moves)
    return Trace(
        horizon.name,
        list(map(TracePoint, *(column[shown].tolist() for column in columns))),
        matured=int(matured.sum()),
        within_band=int((np.abs(moves - expected) <= sigma).sum()),
        moved=int(moved.sum()),
        right_way=int((moves * expected > 0).sum()),
    )


def _traced_events(store: Store, symbol: str, horizon: Horizon) -> Events | None:
    """The newest events that fit on one axis of time, or None if there are none."""
    span_ns = _TRACE_HORIZONS * horizon.ns
    times = pa.schema({"ts": pa.timestamp("ns", "UTC")})
    newest = store.read("predictions", times, symbol=symbol, last=_FEWEST_TRACED)["ts"]
    newest_ns = newest.cast(pa.int64()).to_numpy()[-_FEWEST_TRACED:]
    if not len(newest_ns):
        return None
    start_ns = int(min(newest_ns.min(), newest_ns[-1] - span_ns))
    rows = SymbolRows(symbol, {"start_ns": start_ns, "last": _MOST_TRACED})
    chunks = list(Join(store, [horizon]).events(rows))
    if not chunks:
        return None
    events = Events.joined(chunks)

    # A night, or a step back in time, would squeeze all else into a corner.
    steps_ns = np.diff(events.ts_ns, prepend=events.ts_ns[0])
    breaks = np.flatnonzero(events.fresh & ((steps_ns < 0) | (steps_ns > span_ns)))
    events = events[int(breaks.max(initial=0)) :]
    events = events[~events.is_odd]
    return events if len(events) else None


def recent_scores(store: Store, symbol: str) -> list[Point]:
    """The symbol's newest scored events in stretches of a thousand, oldest first."""
    join = Join(store)
    chunks = list(join.events(SymbolRows(symbol, {"last": (_MOST_POINTS + 1) * _POINT_EVENTS})))
    if not chunks:
        return []
    events = Events.joined(chunks)
    swaps = np.flatnonzero(events.model[1:] != events.model[:-1]) + 1
    points = []
    for first, end in pairwise([0, *swaps, len(events)]):
        own = events[first:end][events.scored[first:end]]
        for start in range(len(own) % _POINT_EVENTS, len(own), _POINT_EVENTS):
            points.append(_point(join, own[start : start + _POINT_EVENTS]))
    return points[-_MOST_POINTS:]


def recent_peers(store: Store, symbol: str) -> PeerScores:
    """The peers learn from the same newest events, each forecast only from those before it."""
    join = Join(store, with_peers=True)
    peers = Peers(join)
    errors = [move_scores.move_sums(horizon, 1 + len(PEERS)) for horizon in join.horizons]
    for events in join.events(SymbolRows(symbol, {"last": _PEER_EVENTS})):
        for place, forecasts in enumerate(peers.forecasts(events) if errors else ()):
            move_scores.add_errors(errors[place], events, place, forecasts)
    r2: dict[str, dict[str, float | None]] = {name: {} for name in ("served", *PEERS)}
    for horizon, sums in zip(join.horizons, errors, strict=True):
        figures = mean_over_symbols([sums], move_scores.r2_figures(list(r2)))
        for name, own in r2.items():
            own[horizon.name] = figures[name].value if figures else None
    return PeerScores(int(max((sums.total[0] for sums in errors), default=0)), r2)


def _point(join: Join, events: Events) -> Point:
    counts = np.array([scores.confusion(events.label, call) for call in events.calls.T])
    served, base, naive = scores.macro_f1(counts).tolist()
    r2: dict[str, float | None] = {}
    for place, horizon in enumerate(join.horizons):
        counted = events.matured(place) & np.isfinite(events.expected_bps[:, place])
        moved = events.moved_bps[counted, place]
        errors = moved - events.expected_bps[counted, place]
        r2[horizon.name] = float(1 - errors @ errors / (moved @ moved)) if moved.any() else None
    return Point(int(events.ts_ns[-1]), len(events), served, base, naive, events.model[0], r2)
