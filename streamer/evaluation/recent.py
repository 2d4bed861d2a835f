"""Scores of one symbol's newest events, read from the store so that serving pays nothing."""

from itertools import groupby

import msgspec
import numpy as np

from adapters import scores
from streamer.evaluation import move_scores
from streamer.evaluation.intervals import mean_over_symbols
from streamer.evaluation.outcomes import Events, Join, model_starts
from streamer.evaluation.peers import PEERS, Peers
from streamer.evaluation.rows import SymbolRows
from streamer.store.store import Store

_POINT_EVENTS = 1_000
_MOST_POINTS = 120
_PEER_EVENTS = 30_000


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


def recent_scores(store: Store, symbol: str) -> list[Point]:
    """The symbol's newest scored events in stretches of a thousand, oldest first."""
    join = Join(store)
    rows = SymbolRows(store, [symbol], last=(_MOST_POINTS + 1) * _POINT_EVENTS)
    stretches = []
    for chunk in join.chunks(rows, symbol):
        starts = list(model_starts(chunk.rows))
        ends = [row for row, _ in starts[1:]] + [len(chunk.events)]
        for (start, model), end in zip(starts, ends, strict=True):
            stretches.append((model, chunk.events[start:end]))
    points = []
    for model, parts in groupby(stretches, key=lambda stretch: stretch[0]):
        events = Events.joined([part for _, part in parts])
        events = events[events.scored]
        for start in range(len(events) % _POINT_EVENTS, len(events), _POINT_EVENTS):
            points.append(_point(join, model, events[start : start + _POINT_EVENTS]))
    return points[-_MOST_POINTS:]


def recent_peers(store: Store, symbol: str) -> PeerScores:
    """The peers learn from the same newest events, each forecast only from those before it."""
    join = Join(store, with_peers=True)
    peers = Peers(join.horizons, with_classes=not join.spec.horizons)
    errors = [move_scores.move_sums(horizon, 1 + len(PEERS)) for horizon in join.horizons]
    for chunk in join.chunks(SymbolRows(store, [symbol], last=_PEER_EVENTS), symbol):
        expected_bps, of_peers = peers.forecasts(chunk.events)
        for place, sums in enumerate(errors):
            move_scores.add_errors(
                sums, chunk.events, place, [expected_bps[:, place], *of_peers[place]]
            )
    r2: dict[str, dict[str, float | None]] = {name: {} for name in ("served", *PEERS)}
    for horizon, sums in zip(join.horizons, errors, strict=True):
        figures = mean_over_symbols([sums], move_scores.r2_figures(list(r2)))
        for name, own in r2.items():
            own[horizon.name] = figures.estimates[name].value if figures else None
    return PeerScores(int(max((sums.total()[0] for sums in errors), default=0)), r2)


def _point(join: Join, model: str, events: Events) -> Point:
    counts = np.array([scores.confusion(events.label, call) for call in events.calls.T])
    served, base, naive = scores.macro_f1(counts).tolist()
    r2: dict[str, float | None] = {}
    for place, horizon in enumerate(join.horizons):
        counted = events.matured(place) & np.isfinite(events.expected_bps[:, place])
        moved = events.moved_bps[counted, place]
        errors = moved - events.expected_bps[counted, place]
        r2[horizon.name] = float(1 - errors @ errors / (moved @ moved)) if moved.any() else None
    return Point(int(events.ts_ns[-1]), len(events), served, base, naive, model, r2)
