"""Which model should serve, judged on events that none of them has learnt from."""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from adapters import scores

Outcome = Literal["swapped", "kept", "reverted", "skipped"]

SHARE = 0.15  # of a history, within the next two bounds
MIN_SLICE = 500  # events
MAX_SLICE = 30_000


class Figures(Struct, frozen=True):
    log_loss: float  # nats
    macro_f1: float  # 0 to 1
    mcc: float
    r2: float | None = None  # of the expected move, the mean over the horizons


class Judgement(Struct, frozen=True):
    """`gain` is the serving model's log-loss less the candidate's, and `standard_error` is that of the gain."""

    outcome: Outcome
    reason: str
    trained_events: int = 0
    gate_events: int = 0
    candidate: Figures | None = None
    serving: Figures | None = None
    base: Figures | None = None
    gain: float | None = None
    standard_error: float | None = None


class Forecast(NamedTuple):
    """What one model said of the gate's slice."""

    probabilities: NDArray[np.float32]  # (events, 3)
    call: NDArray[np.floating]  # (3,) the model's `call` weights

    def figures(self, truth: scores.Classes) -> Figures:
        counts = scores.confusion(truth, scores.calls(self.probabilities, self.call))
        loss = scores.log_loss(truth, self.probabilities)
        return Figures(loss, float(scores.macro_f1(counts)), float(scores.mcc(counts)))


class Lead(NamedTuple):
    """How much lower one model's log-loss is than another's, on the same events."""

    gain: float
    error: float

    @staticmethod
    def of(model: Forecast, over: Forecast, truth: scores.Classes) -> "Lead":
        differences = scores.losses(truth, over.probabilities) - scores.losses(
            truth, model.probabilities
        )
        return Lead(float(differences.mean()), scores.block_error(differences))

    @property
    def clear(self) -> bool:
        return self.gain > self.error

    def __str__(self) -> str:
        return f"{self.gain:.4f} ± {self.error:.4f}"


def slice_start(events: int, gate_from: int) -> int:
    """Where a history is cut: the candidate learns from what is before, and the gate judges on the rest."""
    return max(events - min(max(int(SHARE * events), MIN_SLICE), MAX_SLICE), gate_from, 0)


def judge(
    truth: scores.Classes,
    candidate: Forecast,
    serving: Forecast | None,
    base: Forecast,
    trained_events: int,
) -> Judgement:
    """The verdict on a candidate. `serving` is None while the base itself serves."""
    current = serving or base
    lead = Lead.of(candidate, current, truth)
    outcome, reason = _decide(lead, Lead.of(base, current, truth))
    figures = [forecast.figures(truth) for forecast in (candidate, current, base)]
    return Judgement(
        outcome, reason, trained_events, len(truth), figures[0], figures[1], figures[2], *lead
    )


def _decide(candidate: Lead, base: Lead) -> tuple[Outcome, str]:
    """Both leads are over the serving model."""
    if candidate.clear and candidate.gain > base.gain:
        return "swapped", f"The candidate lowers the log-loss by {candidate}."
    if base.clear:
        return (
            "reverted",
            f"The base beats the served adapter's log-loss by {base}, so it serves again.",
        )
    if candidate.clear:
        return (
            "kept",
            "The candidate is no better than the base, and the base does not clearly beat the served adapter.",
        )
    return (
        "kept",
        f"The candidate's gain in log-loss, {candidate}, is not above its standard error.",
    )
