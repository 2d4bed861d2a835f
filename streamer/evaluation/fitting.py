"""Ridge regressions of one symbol's moves, renewed as outcomes mature and so fitted on the past.

Each forecast mixes two fits, in the proportion that would have done best so far.

The robust fit learns the move over the running size of such moves, clipped, so that a few jumps do
not decide it. Its output is scaled by the slope of past outcomes on past outputs, which shrinks a
fit without skill to zero. The plain fit learns the move in basis points. It is the better one
where what can be foreseen does not grow with the volatility, as after a jump in a quiet market.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.numerics import Record
from adapters.spec import Horizon
from adapters.targets import CLIP
from replay.compiling import compiled, inlined

FIRST_FIT = 1_000  # matured events before a fit gives forecasts
_FIRST_TRIAL = 200  # matured events before the trial forecasts that give its first slope
_LONGEST_REFIT = 5_000  # matured events; until then, each tenth more brings a new fit
_RIDGE_EVENTS = 500.0  # the penalty, as so many events that speak for a weight of zero
_SLOPE_FADE = 0.8  # what a new fit leaves of the evidence on the older fits' slope
_SLOPE_CLIP = 5 * CLIP  # wide, so that the slope restores the size that clipping took
_STEEPEST = 2.0
# The inputs' own products cost most and settle soonest. After each such number of matured events,
# one event more is skipped between those that are summed.
_THINNING_EVENTS = 2_000
_MOST_SKIPPED = 15
_MOST_INPUTS = 24
_MOST_FITS = 4
# What is kept of each forecast until its outcome comes: the robust fit's output before any scaling,
# and the two fits' forecasts in bps. The first two also name the fits.
_ROBUST, _PLAIN, _ROBUST_BPS = range(3)

_FITS = np.dtype(  # of one horizon
    [
        ("gram", np.float64, (_MOST_INPUTS, _MOST_INPUTS)),  # the lower half of input x input
        ("moments", np.float64, (2, _MOST_INPUTS)),  # sums of input x target, robust and plain
        ("weights", np.float64, (2, _MOST_FITS, _MOST_INPUTS)),
        ("agreement", np.float64, _MOST_FITS),  # sums of forecast x outcome
        ("squares", np.float64, _MOST_FITS),  # sums of the forecasts' squares
        ("plain_agreement", np.float64, _MOST_FITS),  # sums of (plain - robust) x robust's error
        ("plain_squares", np.float64, _MOST_FITS),  # sums of (plain - robust)²
        ("noise", np.float64, _MOST_FITS),  # sums of robust's error² x the outcomes that overlap it
        ("matured", np.int64),
        ("next_fit", np.float64),
        ("next_row", np.int64),  # the first waiting event whose outcome has not been taken in
    ],
    align=True,
)


class PastFits:
    """A regression on each group of inputs, for each horizon. It ignores how events are cut."""

    def __init__(self, horizons: Sequence[Horizon], groups: NDArray[np.bool_]) -> None:
        """`groups` is (fits, inputs): the inputs that each regression may use."""
        self._groups = groups
        self._horizons_ns = [horizon.ns for horizon in horizons]
        self._fits = np.zeros(len(horizons), _FITS)
        # The events that wait for an outcome, then those being forecast.
        self._elapsed_ns = np.empty(0, np.int64)
        self._inputs = np.empty((0, groups.shape[1]), np.float32)
        self._moved_bps = np.empty((0, len(horizons)))
        self._scales = np.empty((0, len(horizons)))
        self._outputs = np.empty((0, len(horizons), len(groups), 3), np.float32)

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
        events = len(inputs)
        done = self._fits["next_row"].min(initial=len(self._inputs))
        self._fits["next_row"] -= done
        self._elapsed_ns = np.concatenate([self._elapsed_ns[done:], elapsed_ns])
        self._moved_bps = np.concatenate([self._moved_bps[done:], moved_bps])
        self._scales = np.concatenate([self._scales[done:], scales])
        self._inputs = np.concatenate([self._inputs[done:], inputs])
        self._outputs = np.pad(self._outputs[done:], ((0, events), (0, 0), (0, 0), (0, 0)))

        forecasts = np.empty((len(self._fits), len(self._groups), events), np.float32)
        for place, horizon_ns in enumerate(self._horizons_ns):
            outcomes = (self._moved_bps[:, place], self._scales[:, place], self._outputs[:, place])
            fits = self._fits[place]
            _forecast(
                fits,
                self._groups,
                horizon_ns,
                self._elapsed_ns,
                self._inputs,
                *outcomes,
                forecasts[place],
            )
        return forecasts


@compiled(nogil=True)
def _forecast(
    fits: Record,
    groups: NDArray[np.bool_],
    horizon_ns: int,
    elapsed_ns: NDArray[np.int64],
    inputs: NDArray[np.float32],
    moved_bps: NDArray[np.float64],
    scales: NDArray[np.float64],
    outputs: NDArray[np.float32],
    forecasts: NDArray[np.float32],
) -> None:
    """Fill one horizon's `forecasts` (fits, new events), which are those of the last rows."""
    first = len(inputs) - forecasts.shape[1]
    for event in range(first, len(inputs)):
        while elapsed_ns[fits.next_row] + horizon_ns < elapsed_ns[event]:
            row = fits.next_row
            if not np.isnan(moved_bps[row]):
                _learn(fits, inputs[row], outputs[row], moved_bps[row], scales[row], event - row)
            fits.next_row += 1
        if fits.matured >= max(fits.next_fit, _FIRST_TRIAL):
            _refit(fits, groups)
        for fit in range(len(groups)):
            output = plain = 0.0
            for column in range(inputs.shape[1]):
                output += fits.weights[_ROBUST, fit, column] * inputs[event, column]
                plain += fits.weights[_PLAIN, fit, column] * inputs[event, column]
            slope = _slope(fits.agreement[fit], fits.squares[fit], _STEEPEST)
            robust = slope * output * scales[event]
            outputs[event, fit, _ROBUST] = output
            outputs[event, fit, _PLAIN] = plain
            outputs[event, fit, _ROBUST_BPS] = robust
            # A prior keeps the plain fit's share near 0 until luck cannot explain its lead.
            doubt = fits.noise[fit] / max(fits.matured, 1)
            share = _slope(fits.plain_agreement[fit], fits.plain_squares[fit] + doubt, 1.0)
            forecast = robust + share * (plain - robust)
            forecasts[fit, event - first] = forecast if fits.matured >= FIRST_FIT else np.nan


@inlined
def _slope(agreement: float, squares: float, steepest: float) -> float:
    """A least-squares slope through zero, kept between 0 and `steepest`."""
    return min(max(agreement, 0.0) / (squares + 1e-30), steepest)


@inlined
def _learn(
    fits: Record,
    inputs: NDArray[np.float32],
    outputs: NDArray[np.float32],
    move: float,
    scale: float,
    overlapping: int,
) -> None:
    """Take in the matured move of one event, which so many events' outcomes overlap."""
    fits.matured += 1
    scaled = min(max(move / scale, -_SLOPE_CLIP), _SLOPE_CLIP) if scale > 0 else 0.0
    target = min(max(scaled, -CLIP), CLIP)
    for row in range(len(inputs)):
        fits.moments[_ROBUST, row] += inputs[row] * target
        fits.moments[_PLAIN, row] += inputs[row] * move
    stride = 1 + min(fits.matured // _THINNING_EVENTS, _MOST_SKIPPED)
    if fits.matured % stride == 0:
        for row in range(len(inputs)):
            for column in range(row + 1):
                fits.gram[row, column] += stride * np.float64(inputs[row]) * inputs[column]
    # Weighing by `scale` follows the errors in bps, yet no wild minute decides the slope for good.
    for fit in range(len(outputs)):
        fits.agreement[fit] += outputs[fit, _ROBUST] * scaled * scale
        fits.squares[fit] += outputs[fit, _ROBUST] ** 2 * scale
        apart = outputs[fit, _PLAIN] - outputs[fit, _ROBUST_BPS]
        error = move - outputs[fit, _ROBUST_BPS]
        fits.plain_agreement[fit] += apart * error
        fits.plain_squares[fit] += apart**2
        fits.noise[fit] += error**2 * overlapping


@compiled(nogil=True)
def _refit(fits: Record, groups: NDArray[np.bool_]) -> None:
    """Solve each group's normal equations by elimination, as numba's own solver needs SciPy."""
    fits.next_fit = fits.matured + min(fits.matured / 10, _LONGEST_REFIT)
    for fit in range(len(groups)):
        fits.agreement[fit] *= _SLOPE_FADE
        fits.squares[fit] *= _SLOPE_FADE
        used = np.flatnonzero(groups[fit])
        system = np.empty((len(used), len(used) + 2))  # with a right side for each target
        for row in range(len(used)):
            for column in range(len(used)):
                system[row, column] = fits.gram[used[max(row, column)], used[min(row, column)]]
            system[row, row] = system[row, row] * (1 + _RIDGE_EVENTS / fits.matured) + 1e-9
            for target in (_ROBUST, _PLAIN):
                system[row, len(used) + target] = fits.moments[target, used[row]]
        for pivot in range(len(used)):
            for row in range(len(used)):
                factor = 0.0 if row == pivot else system[row, pivot] / system[pivot, pivot]
                for column in range(pivot, len(used) + 2):
                    system[row, column] -= factor * system[pivot, column]
        for row in range(len(used)):
            for target in (_ROBUST, _PLAIN):
                weight = system[row, len(used) + target] / system[row, row]
                fits.weights[target, fit, used[row]] = weight
