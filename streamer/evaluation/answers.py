"""The answers with which the report opens. Every verdict of the page is given here."""

from collections import Counter
from collections.abc import Iterator, Sequence

from streamer.evaluation.evidence import Evidence
from streamer.evaluation.explaining import Explanation
from streamer.evaluation.findings import (
    BPS,
    POINTS,
    SHARE,
    Finding,
    counted,
    judged,
    judged_width,
    number,
    said,
    too_little,
)
from streamer.evaluation.intervals import Estimates
from streamer.evaluation.peers import PEERS
from streamer.evaluation.summary import HorizonSummary, Summary
from streamer.store.requests import Verdict

QUESTIONS = {
    "forecast": "Does the forecast foresee the move?",
    "better": "Is it better than what desks have?",
    "width": "Is its width right?",
    "signals": "Do your signals help?",
    "adapting": "Is adapting better than the frozen base?",
    "maker": "Is it worth money to a maker?",
    "taker": "Is it worth money to a taker?",
}


class Answers:
    """The findings on a store in which something has been scored."""

    def __init__(
        self,
        evidence: Evidence,
        summary: Summary,
        explanations: Sequence[Explanation],
        verdicts: Sequence[Verdict],
    ) -> None:
        """`verdicts` are the daemon's, newest first and without dry runs."""
        self._evidence = evidence
        self._summary = summary
        self._explanations = explanations
        self._verdicts = verdicts

    def by_question(self) -> dict[str, list[Finding]]:
        """The findings under the keys of QUESTIONS. One that does not apply is left out."""
        headline = self._summary.headline
        adapting = [*self._adapting(), *self._mishaps()]
        if headline is None:
            return {"better": [self._against_naive()], "adapting": adapting}
        answers = {
            "forecast": [self._forecast(headline)],
            "better": [self._against_peers(headline)],
            "width": [self._width(headline)] if self._evidence.join.spec.horizons else [],
            "signals": list(self._signals(headline.name)),
            "adapting": adapting,
            "maker": list(self._maker(headline)),
            "taker": list(self._taker(headline)),
        }
        return {question: findings for question, findings in answers.items() if findings}

    def _forecast(self, at: HorizonSummary) -> Finding:
        if at.r2 is None:
            return too_little()
        lowest, highest = (
            f"it expected {number(expected, 2, '+')} bps and the mid moved {number(moved, 2, '+')}"
            for expected, moved in (at.deciles[0].values(), at.deciles[-1].values())
        )
        return judged(
            at.r2["served"],
            SHARE,
            "Yes.",
            "No, it is worse than expecting no move.",
            f"Over the next {at.name}, the forecast explains",
            f" of the mid's squared moves (R²). In its highest tenth, {highest} on average. "
            f"In its lowest tenth, {lowest}.{self._basis(at.r2)}",
        )

    def _against_peers(self, at: HorizonSummary) -> Finding:
        if at.r2 is None:
            return too_little()
        r2 = at.r2
        return judged(
            r2[f"over_{at.best_peer}"],
            POINTS,
            "Yes.",
            "No.",
            f"Its R² at {at.name} differs by",
            f" from that of the best of three usual signals. That is the {PEERS[at.best_peer]}, "
            f"with {said(r2[at.best_peer], SHARE)}.{self._basis(at.r2)}",
        )

    def _against_naive(self) -> Finding:
        f1 = self._summary.classes
        if f1 is None:
            return too_little()
        return judged(
            f1["over_naive"],
            POINTS,
            "It beats the naive rule.",
            "It loses to the naive rule.",
            "Its macro-F1 differs from that rule's by",
            ". These books came normalised and hold no prices, so the usual signals cannot be "
            f"computed.{self._basis(f1)}",
        )

    def _width(self, at: HorizonSummary) -> Finding:
        counts = (f"{row['name']} for {row['predictions']:,}" for row in self._summary.qualities)
        quality = f"The predictions' quality is {'; '.join(counts)}."
        if at.width is None:
            return too_little(quality)
        sigma = number(at.width["sigma_bps"].value, 2)
        return judged_width(
            at.width["error_sigmas"],
            f"The errors at {at.name} measure",
            f". The mean sigma_bps_{at.name} is {sigma} bps.{self._basis(at.width)} {quality}",
        )

    def _signals(self, horizon: str) -> Iterator[Finding]:
        for explanation in self._explanations:
            for worth in explanation.worths:
                if worth.horizon == horizon and worth.a_second_late:
                    yield judged(
                        worth.gain,
                        POINTS,
                        "It helps.",
                        "It does harm.",
                        f"The signal {worth.name} changes the R² of {explanation.symbol} at "
                        f"{horizon} by",
                        f", or by {said(worth.a_second_late, POINTS)} had it come a second late.",
                    )

    def _adapting(self) -> Iterator[Finding]:
        """By R² if the base gives expected moves, since desks quote by those, or else by F1."""
        summary = self._summary
        if not summary.adapted:
            tally = Counter(each.outcome for each in self._verdicts)
            text = "The served model is the base."
            if tally["kept"]:
                text += f" The gate turned down {counted(tally['kept'], 'candidate')}."
            if not tally["failed"]:  # or else that is the answer
                yield Finding("No adapter has served.", "unclear", text)
            return
        score, over_base, again = "macro-F1", summary.classes, summary.frozen_classes
        if summary.headline and self._evidence.join.spec.horizons:
            at = summary.headline
            score, over_base, again = f"R² at {at.name}", at.adapted, at.frozen
        if over_base is None:
            yield too_little(f"Adapters made {counted(summary.adapted, 'prediction')}.")
            return
        yield judged(
            over_base["over_base"],
            POINTS,
            "Yes.",
            "No.",
            f"Adapters change the base's {score} by",
            f".{self._basis(over_base)}",
        )
        if again:
            yield judged(
                again["over_frozen"],
                POINTS,
                "Adapting again pays.",
                "Adapting again does harm.",
                f"Against the first adapter, later ones change {score} by",
                f".{self._basis(again)}",
            )

    def _mishaps(self) -> Iterator[Finding]:
        """What failed or was taken back, which no score shows."""
        if failed := [each for each in self._verdicts if each.outcome == "failed"]:
            yield Finding(
                f"{counted(len(failed), 'attempt')} to change the model failed.",
                "bad",
                ("" if self._summary.adapted else "Only the base has served. ")
                + f"The newest failure was on {failed[0].symbol}: {failed[0].reason}",
            )
        for outcome, what, who in (
            ("rolled_back", "rollback", "The operator went back to the model before."),
            ("withdrawn", "withdrawal", "The daemon went back to the base, which did better live."),
        ):
            if count := sum(each.outcome == outcome for each in self._verdicts):
                yield Finding(f"{counted(count, what)}.", "unclear", who)

    def _maker(self, at: HorizonSummary) -> Iterator[Finding]:
        markouts = at.maker["markouts_bps"]
        if markouts is None:
            yield too_little(f"The stored trades gave {counted(at.maker['fills'], 'fill')}.")
            return
        fees = self._evidence.terms.maker_fees
        yield judged(
            markouts["any_gain"],
            BPS,
            "The forecast improves the fills.",
            "The forecast worsens the fills.",
            "Pulling each quote that the forecast is against changes a fill's worth by",
            f", and keeps {number(markouts['any_kept'].value, 0, '', 100)}% of the volume. All "
            f"fills are worth {said(markouts['all'], BPS)}, {fees}.{self._basis(markouts)}",
        )
        yield judged(
            markouts["any"],
            BPS,
            "The fills that remain gain.",
            "The fills that remain lose.",
            f"Against the mid {at.name} later, the remaining fills are worth",
            f", {fees}. No queue is simulated.",
        )

    def _taker(self, headline: HorizonSummary) -> Iterator[Finding]:
        """A finding for each horizon, so that no choice among them decides the answer."""
        terms = self._evidence.terms
        for at in self._summary.traded:
            name = at.name
            trades = at.taker["trades"]
            yield judged(
                at.taker["mean_bps"]["gain"],
                BPS,
                f"Yes, at {name}.",
                f"Not at {name}.",
                f"{counted(trades, 'round trip')} of {name} made",
                f" each, {terms.taker_fees}. On average, an order was filled "
                f"{number(at.taker['sum_delay_ms'] / trades)} ms after its forecast."
                + self._basis(at.taker["mean_bps"]),
            )
        if self._summary.traded:
            return
        if trades := sum(at.taker["trades"] for at in self._summary.horizons.values()):
            yield too_little(f"All horizons together led to {counted(trades, 'round trip')}.")
            return
        text = (
            "No expected move exceeded the cost of a round trip that the visible book could fill, "
            f"{terms.taker_fees}."
        )
        yield Finding("No.", "bad", text) if headline.r2 else too_little(text)

    def _basis(self, figures: Estimates) -> str:
        """A sentence on how many symbols some figures rest on, unless that is all of them."""
        total = len(self._evidence.symbols)
        if figures.symbols == total:
            return ""
        return f" This rests on {figures.symbols:,} of {total:,} symbols."
