"""Scores of expected moves: R² against no move, the widths, and realised moves by decile."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.conditions import QUALITIES
from adapters.scores import width_scores
from adapters.spec import Horizon
from streamer.evaluation.intervals import (
    FEWEST_EVENTS,
    BlockSums,
    Named,
    Statistic,
    Sums,
    with_leads,
)
from streamer.evaluation.outcomes import Events

# The columns of move sums. Each forecaster's squared errors follow.
_EVENTS, _MOVED, _SQUARES, _ERRORS = range(4)

# Forecasts are binned by the leading bits of a float32: 32 bins an octave, from 2**-16 to 2**16.
_BIN_SHIFT = 18
_SMALLEST_BIN = (127 - 16) << 5
_SIDE_BINS = 32 << 5
BINS = 2 * _SIDE_BINS + 1


def move_sums(horizon: Horizon, forecasters: int) -> BlockSums:
    """Empty sums for the errors of several forecasters at one horizon."""
    return BlockSums(_ERRORS + forecasters, outcome_ns=horizon.ns)


def add_errors(
    sums: BlockSums,
    events: Events,
    horizon: int,
    forecasts: NDArray[np.floating],
    among: NDArray[np.bool_] | bool = True,
) -> NDArray[np.bool_]:
    """Add the matured events for which every forecaster has a forecast, and say which they are.

    `horizon` is its place among the events' horizons. `forecasts` is (forecasters, events), in bps.
    Only the events that `among` marks can count.
    """
    counted: NDArray[np.bool_] = events.matured(horizon) & among & np.isfinite(forecasts).all(0)
    rows = np.flatnonzero(counted)
    moved = events.moved_bps[:, horizon].take(rows)
    errors = [(moved - forecast.take(rows)) ** 2 for forecast in forecasts]
    sums.add(events.source_ns.take(rows), events.day.take(rows), [moved != 0, moved**2, *errors])
    return counted


def r2_figures(names: Sequence[str]) -> Statistic:
    """The share of the squared moves that each forecaster explains, and the first one's leads."""
    return lambda sums: with_leads(names, 1 - sums[..., _ERRORS:] / sums[..., _SQUARES, None])


def first_r2(sums: Sums) -> float | None:
    """The first forecaster's R² from one row of sums; None if the mid never moved."""
    return float(1 - sums[_ERRORS] / sums[_SQUARES]) if sums[_SQUARES] else None


def share_moved(sums: Sums) -> float | None:
    """The share of the events after which the mid had moved, unless they are too few to say."""
    return float(sums[_MOVED] / sums[_EVENTS]) if sums[_EVENTS] >= FEWEST_EVENTS else None


def width_sums(horizon: Horizon) -> BlockSums:
    """Empty sums for `width_figures`."""
    return BlockSums(6, outcome_ns=horizon.ns)


def add_widths(sums: BlockSums, events: Events, horizon: int) -> NDArray[np.float64]:
    """Add the matured events that have a width at the horizon in this place.

    Returns their (qualities, 4) sums for each of QUALITIES: the events, their squared moves, their
    squared errors, and those over sigma².
    """
    counted = events.matured(horizon) & (events.sigma_bps[:, horizon] > 0)
    moved, expected, sigma = (
        each[counted, horizon].astype(np.float64)
        for each in (events.moved_bps, events.expected_bps, events.sigma_bps)
    )
    width = np.hypot(sigma, expected)
    errors = (moved - expected) ** 2
    in_sigmas = errors / sigma**2
    columns = [in_sigmas, abs(moved), abs(moved) / width, np.log(width), sigma]
    sums.add(events.source_ns[counted], events.day[counted], columns)
    place = events.quality[counted] + 1  # 0 for rows that have no quality
    amounts = (None, moved**2, errors, in_sigmas)
    return np.array([np.bincount(place, each, 1 + len(QUALITIES))[1:] for each in amounts], float).T


def width_figures(sums: Sums) -> Named:
    """The errors' root mean square in sigmas, the gain over a constant in nats, the mean sigma."""
    error_sigmas, gain = width_scores(sums[..., :5])
    return {"sigma_bps": sums[..., 5] / sums[..., 0], "error_sigmas": error_sigmas, "gain": gain}


def forecast_histogram(
    forecast: NDArray[np.float32], moved: NDArray[np.floating]
) -> NDArray[np.float64]:
    """(3, BINS) events, their forecasts and their moves, by the size of the forecast."""
    size = np.clip((abs(forecast).view(np.int32) >> _BIN_SHIFT) - _SMALLEST_BIN, 0, _SIDE_BINS)
    place = (_SIDE_BINS + np.where(forecast < 0, -size, size)).astype(np.intp)
    return np.array([np.bincount(place, amount, BINS) for amount in (None, forecast, moved)], float)


def deciles(histogram: NDArray[np.float64]) -> NDArray[np.float64]:
    """(10, 2) the mean forecast and the mean move in each tenth of the forecasts, lowest first.

    A bin that two tenths share is split in proportion. It spans at most 3% of its forecasts' size.
    """
    events, *totals = np.pad(histogram[:, histogram[0] > 0].cumsum(axis=1), ((0, 0), (1, 0)))
    edges = np.linspace(0, events[-1], 11)
    sums = [np.diff(np.interp(edges, events, total)) for total in totals]
    return np.asarray(np.stack(sums, axis=1) / edges[1])
