"""Which model should serve, judged on events that none of them has learnt from.

One model leads another by the loss that training lowers: the classes' log-loss plus the heads'
squared error. Neighbouring events share their outcomes, so every standard error comes from blocks
of events that are several horizons long.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from adapters import scores
from adapters.spec import WINDOW, LabelRule, Spec

Floats = NDArray[np.float64]
Outcome = Literal["swapped", "kept", "reverted", "skipped"]

SHARE = 0.15  # of a history is judged on, within the next two bounds
MIN_SLICE = 500  # events
MAX_SLICE = 30_000
MIN_BLOCKS = 6
HARM_ERRORS = 1.5  # standard errors by which a score must fall to stop a change of model
_LABELS_PER_BLOCK = 5  # label horizons
_HORIZONS_PER_BLOCK = 2  # clock horizons


class Figures(Struct, frozen=True):
    """One model's scores on the gate's slice."""

    log_loss: float  # nats
    macro_f1: float  # 0 to 1
    mcc: float
    r2: float | None = None  # of the raw heads on scaled moves, over the horizons that were judged


class Judgement(Struct, frozen=True):
    """A verdict and its grounds. `gain` is the serving model's loss less the candidate's."""

    outcome: Outcome
    reason: str
    trained_events: int = 0
    gate_events: int = 0
    candidate: Figures | None = None
    serving: Figures | None = None
    base: Figures | None = None
    gain: float | None = None
    standard_error: float | None = None  # of the gain


class Forecast(NamedTuple):
    """What one model said of the gate's slice."""

    outputs: NDArray[np.float32]  # (events, outputs) probabilities, then moves in running sizes
    call: NDArray[np.floating]  # (3,) the model's `call` weights

    @property
    def calls(self) -> NDArray[np.int8]:
        return scores.calls(self.outputs[:, :3], self.call)


class Lead(NamedTuple):
    """How much better one model's score is than another's on the same events."""

    gain: float
    error: float

    @property
    def is_clear(self) -> bool:
        return self.gain > self.error

    @property
    def is_harm(self) -> bool:
        return self.gain < -HARM_ERRORS * self.error

    def __str__(self) -> str:
        return f"{self.gain:.4f} ± {self.error:.4f}"


@dataclass(frozen=True)
class Truth:
    """What happened in the gate's slice."""

    labels: scores.Classes  # (events,)
    moves: NDArray[np.float32]  # (events, horizons) in running sizes; NaN where not judged
    trust: Floats  # (horizons,) the weight of each head's squared error, beside the log-loss
    block: int  # the fewest events in a block

    @staticmethod
    def of(
        labels: scores.Classes,
        moves: NDArray[np.float32],
        ts_ns: NDArray[np.int64],
        spec: Spec,
    ) -> "Truth":
        """Leaves out a horizon that is too long for the slice, or over which nothing moved."""
        block = label_block(spec.label)
        moves = moves.copy()
        spanned = scores.events_per_horizon(ts_ns, spec.horizons_ns)
        for column in range(len(spec.horizons)):
            needed = int(_HORIZONS_PER_BLOCK * spanned[column])
            if 2 * MIN_BLOCKS * needed > len(labels) or not np.nan_to_num(moves[:, column]).any():
                moves[:, column] = np.nan
            else:
                block = max(block, needed)
        return Truth(labels, moves, scores.trust(spanned), block)

    def figures(self, forecast: Forecast) -> Figures:
        counts = scores.confusion(self.labels, forecast.calls)
        squares = float(np.nansum(self.moves**2))
        return Figures(
            scores.log_loss(self.labels, forecast.outputs),
            float(scores.macro_f1(counts)),
            float(scores.mcc(counts)),
            1 - float(self._squared_errors(forecast).sum()) / squares if squares else None,
        )

    def lead(self, model: Forecast, over: Forecast) -> Lead:
        """The lead in the whole loss."""
        classes, moves = self._gains(model, over)
        return self._mean(classes + moves)

    def harm(self, model: Forecast, over: Forecast) -> str | None:
        """The score that would be clearly worse if `model` took the place of `over`, if any."""
        classes, moves = self._gains(model, over)
        counts = [
            scores.block_confusions(self.labels, forecast.calls, self.block)
            for forecast in (model, over)
        ]
        leads = {
            "MCC": Lead(*scores.difference(scores.mcc, *counts)),
            "macro-F1": Lead(*scores.difference(scores.macro_f1, *counts)),
            "log-loss": self._mean(classes),
            "expected move": self._mean(moves),
        }
        return next((name for name, lead in leads.items() if lead.is_harm), None)

    def _gains(self, model: Forecast, over: Forecast) -> tuple[Floats, Floats]:
        """Each (events,): the lead in log-loss, and that in the heads' weighted squared error."""
        losses = [scores.losses(self.labels, forecast.outputs) for forecast in (model, over)]
        moves = self._squared_errors(over) - self._squared_errors(model)
        return losses[1] - losses[0], moves @ self.trust

    def _squared_errors(self, forecast: Forecast) -> Floats:
        """(events, horizons)"""
        errors = np.where(np.isnan(self.moves), 0, forecast.outputs[:, 3:] - self.moves)
        return np.asarray(errors**2, np.float64)

    def _mean(self, gains: Floats) -> Lead:
        return Lead(float(gains.mean()), scores.block_error(gains, self.block))


def label_block(rule: LabelRule) -> int:
    """The fewest events in a block, for which the labels of two blocks hardly overlap."""
    return max(scores.BLOCK, _LABELS_PER_BLOCK * rule.delay)


def gap(rule: LabelRule) -> int:
    """The events at the start of the slice that are not judged, as training has seen their past."""
    return max(WINDOW, rule.horizon)


def slice_start(events: int, gate_from: int, rule: LabelRule) -> int:
    """Where a history is cut: the candidate learns before it, and is judged from it on."""
    fewest = max(MIN_SLICE, (MIN_BLOCKS + 2) * label_block(rule))
    return max(events - max(min(int(SHARE * events), MAX_SLICE), fewest), gate_from, 0)


def judge(
    truth: Truth, candidate: Forecast, serving: Forecast | None, base: Forecast, trained_events: int
) -> Judgement:
    """The verdict on a candidate. `serving` is None while the base itself serves."""
    current = serving or base
    lead = truth.lead(candidate, current)
    base_lead = truth.lead(base, current)
    harm = truth.harm(candidate, current)
    outcome: Outcome = "kept"
    if lead.is_clear and lead.gain > base_lead.gain and not harm:
        outcome = "swapped"
        reason = f"The candidate lowers the loss by {lead}."
    elif base_lead.is_clear and not truth.harm(base, current):
        outcome = "reverted"
        reason = f"The base beats the served adapter's loss by {base_lead}, so it serves again."
    elif not lead.is_clear:
        reason = f"The candidate's gain in loss, {lead}, is not above its standard error."
    elif harm:
        reason = f"The candidate lowers the loss by {lead}, but its {harm} is clearly worse."
    else:
        reason = (
            "The candidate is no better than the base, which does not clearly beat the adapter."
        )
    return Judgement(
        outcome,
        reason,
        trained_events,
        len(truth.labels),
        truth.figures(candidate),
        truth.figures(current),
        truth.figures(base),
        *lead,
    )
