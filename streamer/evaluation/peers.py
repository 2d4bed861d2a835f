"""The signals that desks already use, each turned into an expected move by a fit to the past.

Every fit is a ridge regression that is renewed as outcomes mature, and sees no outcome before the
model's own scores could. Its target is the move over the running size of such moves, clipped, so
that a few jumps do not decide it. Its output is then scaled by the slope of past outcomes on past
forecasts, which shrinks a fit without skill to zero, as the model shrinks its own.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters import baselines
from adapters.spec import DOWN, UP, Horizon
from adapters.targets import CLIP, SCALE, follow_scales
from replay.compiling import compiled, inlined
from streamer.evaluation.outcomes import Events

PEERS = {
    "micro_price": "micro-price",
    "order_flow": "order-flow imbalance",
    "desk_regression": "desk regression",
}
FIRST_FIT = 1_000  # matured events before a peer is scored
_FIRST_TRIAL = 200  # matured events before it makes the forecasts that give its first slope
_LONGEST_REFIT = 5_000  # matured events; until then, each tenth more brings a new fit
_RIDGE_EVENTS = 500.0  # the penalty, as so many events that speak for a weight of zero
_SLOPE_FADE = 0.8  # what a new fit leaves of the evidence on the older fits' slope
_SLOPE_CLIP = 5 * CLIP  # wide, so that the slope restores the size that clipping took
_INPUTS = ("micro_price", "flow_", "")  # how the names of each peer's inputs begin

_MATURED, _NEXT_FIT = range(2)  # a fit's counters
_MOVE, _SCALE, _FORECASTS = range(3)  # the columns of an event's note


class PastFits:
    """Regressions of one symbol's moves on groups of inputs. They ignore how events are cut."""

    def __init__(self, horizons: Sequence[Horizon], groups: NDArray[np.bool_]) -> None:
        """`groups` is (fits, inputs): the inputs that each regression may use."""
        fits, inputs = groups.shape
        self._groups = groups
        self._horizons = horizons
        self._counters = np.zeros((len(horizons), 2))
        self._products = np.zeros((len(horizons), inputs + 1, inputs))  # the last row: the target
        self._weights = np.zeros((len(horizons), fits, inputs))
        self._slopes = np.zeros((len(horizons), fits, 2))  # forecast x outcome, forecast squared
        # Events that wait for an outcome. A note holds the move, its scale and each fit's forecast.
        self._elapsed_ns = np.empty(0, np.int64)
        self._inputs = np.empty((0, inputs), np.float32)
        self._notes = np.empty((len(horizons), 0, _FORECASTS + fits), np.float32)
        self._learnt = [0] * len(horizons)  # how many of them each horizon has taken in

    def forecast(
        self,
        elapsed_ns: NDArray[np.int64],
        inputs: NDArray[np.float32],
        moved_bps: NDArray[np.floating],
        scales: NDArray[np.floating],
    ) -> NDArray[np.float32]:
        """(horizons, fits, events) in bps, or NaN before the first fit.

        `moved_bps` and their running sizes `scales` are (events, horizons). Each move is held back
        until its horizon has passed.
        """
        waiting = len(self._elapsed_ns)
        forecasts = np.empty((len(self._horizons), len(self._groups), len(inputs)), np.float32)
        notes = np.zeros(
            (len(self._notes), waiting + len(inputs), self._notes.shape[2]), np.float32
        )
        notes[:, :waiting] = self._notes
        notes[:, waiting:, _MOVE] = moved_bps.T
        notes[:, waiting:, _SCALE] = scales.T
        elapsed_ns = np.concatenate([self._elapsed_ns, elapsed_ns])
        inputs = np.concatenate([self._inputs, inputs])
        for place, horizon in enumerate(self._horizons):
            self._learnt[place] = _forecast(
                (
                    self._counters[place],
                    self._products[place],
                    self._weights[place],
                    self._slopes[place],
                ),
                self._groups,
                horizon.ns,
                elapsed_ns,
                inputs,
                notes[place],
                self._learnt[place],
                forecasts[place],
            )
        done = min(self._learnt, default=len(inputs))
        self._elapsed_ns = elapsed_ns[done:]
        self._inputs = inputs[done:]
        self._notes = notes[:, done:]
        self._learnt = [learnt - done for learnt in self._learnt]
        return forecasts


class Peers:
    """The PEERS of one symbol.

    `with_classes` adds a fit of `p_up - p_down`, which stands in for the expected move of a base
    that has no horizons.
    """

    def __init__(self, horizons: Sequence[Horizon], with_classes: bool = False) -> None:
        self._state = baselines.new_state()
        self._with_classes = with_classes
        self._horizons_ns = np.array([horizon.ns for horizon in horizons], np.int64)
        self._scales = np.zeros(len(horizons), SCALE)
        groups = [[name.startswith(prefix) for name in baselines.NAMES] for prefix in _INPUTS]
        if with_classes:
            groups = [[False] * len(baselines.NAMES) + [True], *([*row, False] for row in groups)]
        self._fits = PastFits(horizons, np.array(groups))

    def forecasts(self, events: Events) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The model's expected moves (events, horizons), and the peers' (horizons, PEERS, events).

        Peers forecast the last book of each timestamp, where the journal still holds it.
        """
        rows = np.flatnonzero(~np.isnan(events.levels[:, 0]))
        levels = events.levels if len(rows) == len(events) else events.levels[rows]
        inputs = baselines.desk_inputs(self._state, events.fresh[rows], levels)
        if self._with_classes:
            lean = events.probabilities[:, UP] - events.probabilities[:, DOWN]
            inputs = np.column_stack([inputs, lean[rows]])
        final = events.final[rows]
        rows = rows[final]
        scales = follow_scales(
            self._scales, events.elapsed_ns, events.fresh, events.mid, self._horizons_ns
        )
        fitted = self._fits.forecast(
            events.elapsed_ns[rows], inputs[final], events.moved_bps[rows], scales[rows]
        )
        forecasts = np.full((*fitted.shape[:2], len(events)), np.nan, np.float32)
        forecasts[..., rows] = fitted
        if self._with_classes:
            return forecasts[:, 0].T, forecasts[:, 1:]
        return events.expected_bps, forecasts


Fit = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _forecast(
    fit: Fit,
    groups: NDArray[np.bool_],
    horizon_ns: int,
    elapsed_ns: NDArray[np.int64],
    inputs: NDArray[np.float32],
    notes: NDArray[np.float32],
    learnt: int,
    forecasts: NDArray[np.float32],
) -> int:
    """Fill `forecasts` (fits, new events) for the last events; return the next to learn from."""
    counters, products, weights, slopes = fit
    first = len(inputs) - forecasts.shape[1]
    for event in range(first, len(inputs)):
        while elapsed_ns[learnt] + horizon_ns < elapsed_ns[event]:
            if not np.isnan(notes[learnt, _MOVE]):
                _learn(counters, products, slopes, inputs, notes, learnt)
            learnt += 1
        if counters[_MATURED] >= max(counters[_NEXT_FIT], _FIRST_TRIAL):
            counters[_NEXT_FIT] = counters[_MATURED] + min(counters[_MATURED] / 10, _LONGEST_REFIT)
            _solve(products, counters[_MATURED], groups, weights)
            slopes *= _SLOPE_FADE
        scale = notes[event, _SCALE]
        for group in range(len(groups)):
            forecast = 0.0
            for column in range(inputs.shape[1]):
                forecast += weights[group, column] * inputs[event, column]
            notes[event, _FORECASTS + group] = forecast
            slope = max(slopes[group, 0], 0) / (slopes[group, 1] + 1e-30)
            ready = counters[_MATURED] >= FIRST_FIT
            forecasts[group, event - first] = min(slope, 2) * forecast * scale if ready else np.nan
    return learnt


@inlined
def _learn(
    counters: NDArray[np.float64],
    products: NDArray[np.float64],
    slopes: NDArray[np.float64],
    inputs: NDArray[np.float32],
    notes: NDArray[np.float32],
    event: int,
) -> None:
    """Take in the matured move of one event."""
    move = notes[event, _MOVE]
    scale = notes[event, _SCALE]
    counters[_MATURED] += 1
    scaled = min(max(move / scale, -_SLOPE_CLIP), _SLOPE_CLIP) if scale > 0 else 0.0
    target = min(max(scaled, -CLIP), CLIP)
    for row in range(len(products)):
        value = inputs[event, row] if row < inputs.shape[1] else target
        for column in range(inputs.shape[1]):
            products[row, column] += value * inputs[event, column]
    # Weighing by `scale` follows the errors in bps, yet no wild minute decides the slope for good.
    for group in range(len(slopes)):
        slopes[group, 0] += notes[event, _FORECASTS + group] * scaled * scale
        slopes[group, 1] += notes[event, _FORECASTS + group] ** 2 * scale


@compiled(nogil=True)
def _solve(
    products: NDArray[np.float64],
    events: float,
    groups: NDArray[np.bool_],
    weights: NDArray[np.float64],
) -> None:
    """Solve each group's normal equations by elimination. numba's own solver needs SciPy."""
    inputs = products.shape[1]
    system = np.empty((inputs, inputs + 1))
    for group in range(len(groups)):
        for row in range(inputs):
            for column in range(inputs):
                system[row, column] = products[row, column] * (
                    groups[group, row] & groups[group, column]
                )
            system[row, row] = products[row, row] * (1 + _RIDGE_EVENTS / events) + 1e-9
            system[row, inputs] = products[inputs, row] * groups[group, row]
        for pivot in range(inputs):
            for row in range(inputs):
                if row != pivot and system[row, pivot] != 0:
                    factor = system[row, pivot] / system[pivot, pivot]
                    for column in range(inputs + 1):
                        system[row, column] -= factor * system[pivot, column]
        for row in range(inputs):
            weights[group, row] = system[row, inputs] / system[row, row]
