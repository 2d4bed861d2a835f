"""The report on a store: all that its page shows, and the same figures as plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from streamer.evaluation.answers import Answers
from streamer.evaluation.evidence import Evidence, Swap
from streamer.evaluation.explaining import Explanation, explain
from streamer.evaluation.outcomes import no_predictions
from streamer.evaluation.summary import Summary
from streamer.evaluation.taker import Terms
from streamer.store.requests import Verdict
from streamer.store.store import Store

_MOST_SWAPS = 200
_MOST_VERDICTS = 20_000
_MOST_EXPLAINED = 3  # symbols, as each is served again many times
_COUNTS = ("predictions", "scored", "unlabelled", "excluded")


class Report:
    """What a whole store, or one symbol of it, shows under some terms of trading."""

    def __init__(self, store: Store, symbol: str | None, terms: Terms) -> None:
        self.symbol = symbol
        self.evidence = evidence = Evidence(store, symbol, terms)
        if symbol is not None and not evidence.symbols:
            raise no_predictions(store, symbol)
        self.summary = Summary(evidence) if evidence.totals["scored"] else None
        explanations = _explanations(store, evidence)
        newest = store.requests.verdicts(symbol, _MOST_VERDICTS)
        self.has_all_verdicts = len(newest) < _MOST_VERDICTS
        verdicts = [each for each in newest if not each.dry_run]
        self.answers = {}
        if self.summary:
            self.answers = Answers(evidence, self.summary, explanations, verdicts).by_question()

        swaps = sorted((swap for each in evidence.symbols for swap in each.swaps), reverse=True)
        times_ns = [ts_ns for each in evidence.symbols for ts_ns in each.times_ns]
        self.overview = {
            "first_ns": min(times_ns, default=None),
            "last_ns": max(times_ns, default=None),
            **{name: evidence.totals[name] for name in _COUNTS},
            "bases": evidence.join.policy.bases,
            "terms": terms,
            "explanations": explanations,
            "swap_count": len(swaps),
            "swaps": [
                swap._asdict() | {"verdict": _cause(swap, verdicts)} for swap in swaps[:_MOST_SWAPS]
            ],
            "verdicts": dict(Counter(each.outcome for each in verdicts).most_common()),
        }

    def figures(self) -> dict[str, Any]:
        """Every figure of the page, as JSON would hold it. Shares are from 0 to 1."""
        scores = vars(self.summary) if self.summary else {}
        figures = self.overview | {"answers": self.answers} | scores
        text = msgspec.json.encode(figures, enc_hook=lambda array: array.tolist())
        return msgspec.json.decode(text, type=dict[str, Any])


def _explanations(store: Store, evidence: Evidence) -> list[Explanation]:
    """Those of the busiest symbols, and first of those that have signals."""
    if not evidence.join.spec.horizons:
        return []
    with_signals = store.count_rows("signals")
    counts = evidence.counts
    symbols = sorted(counts, key=lambda name: (name not in with_signals, -counts[name], name))
    explained = (explain(store, name) for name in symbols[:_MOST_EXPLAINED])
    return [each for each in explained if each.worths]


def _cause(swap: Swap, verdicts: Sequence[Verdict]) -> Verdict | None:
    """The newest verdict that put the swap's model in place before it."""
    causes = (
        each
        for each in verdicts
        if each.model == swap.model != each.previous
        and each.symbol == swap.symbol
        and each.from_seq <= swap.seq
    )
    return next(causes, None)
