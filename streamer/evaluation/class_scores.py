"""Scores of the three classes: confusion, calibration, and calls by their confidence."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES, FLAT, UP, LabelRule
from streamer.evaluation.intervals import OVERLAPS, BlockSums, Named, Statistic, Sums, with_leads
from streamer.evaluation.outcomes import Events

BANDS = 10  # of probability
_CELLS = len(CLASSES) ** 2


def confusion_sums(rule: LabelRule, forecasters: int = len(FORECASTERS)) -> BlockSums:
    """Empty sums that hold a confusion matrix for each forecaster."""
    return BlockSums(1 + forecasters * _CELLS, block_events=OVERLAPS * max(rule.delay, 10))


def count_calls(
    sums: BlockSums, events: Events, counted: NDArray[np.bool_], calls: NDArray[np.int8]
) -> None:
    """Add the `counted` events to confusion sums. `calls` is (forecasters, events)."""
    cells = [len(CLASSES) * events.label[counted] + call[counted] for call in calls]
    columns = [own == cell for own in cells for cell in range(_CELLS)]
    sums.add(events.source_ns[counted], events.day[counted], columns)


def confusion(sums: Sums) -> NDArray[np.float64]:
    """(..., forecasters, label, call) the matrices in confusion sums."""
    forecasters = sums.shape[-1] // _CELLS
    return sums[..., 1:].reshape(*sums.shape[:-1], forecasters, len(CLASSES), len(CLASSES))


def f1_figures(names: Sequence[str]) -> Statistic:
    """The macro-F1 of the forecasters in confusion sums, and the first one's leads."""
    return lambda sums: with_leads(names, scores.macro_f1(confusion(sums)))


def class_figures(sums: Sums) -> Named:
    """The macro-F1 of the FORECASTERS, and the served model's leads, `mcc` and `win_rate`."""
    served = confusion(sums)[..., 0, :, :]
    others = {"mcc": scores.mcc(served), "win_rate": scores.win_rate(served)}
    return f1_figures(FORECASTERS)(sums) | others


def calibration_sums(events: Events) -> NDArray[np.float64]:
    """(classes, BANDS, 3) scored events, their probabilities, and those that came true."""
    table = scores.calibration(
        events.label[events.scored], events.probabilities[events.scored], BANDS
    )
    table[..., 1:] *= table[..., :1]
    return table


def confidence_sums(events: Events, priced: bool) -> NDArray[np.float64]:
    """(BANDS, 4) by the probability of a scored call of up or down.

    The columns are the calls, the right ones, the move in the called direction and the spread.
    The last two are in basis points, and zero for books that hold no prices.
    """
    called = np.flatnonzero(events.scored & (events.calls[:, 0] != FLAT))
    call = events.calls[called, 0]
    band = np.minimum((events.probabilities[called, call] * BANDS).astype(np.int64), BANDS - 1)
    move_bps = np.where(call == UP, 1, -1) * events.label_bps[called]
    amounts = (None, events.label[called] == call, move_bps, events.spread_bps[called])
    sums = np.array([np.bincount(band, amount, BANDS) for amount in amounts], np.float64).T
    if not priced:
        sums[:, 2:] = 0
    return sums


def add_small_moves(sums: BlockSums, events: Events) -> None:
    """Count the events labelled up or down, and those that moved less than half the spread."""
    moved = events.scored & (events.label != FLAT)
    small = abs(events.label_bps) < events.spread_bps / 2 * (1 - 1e-6)  # a tie is not smaller
    sums.add(events.source_ns[moved], events.day[moved], [small[moved]])
