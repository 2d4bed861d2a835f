"""The report on a store: all that its page shows, and the same figures as plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from streamer.errors import StreamerError
from streamer.evaluation.answers import Answers
from streamer.evaluation.charts import Chart
from streamer.evaluation.evidence import STRATEGIES, Evidence, Swap
from streamer.evaluation.explaining import Explanation, explain
from streamer.evaluation.report_charts import Timeline
from streamer.evaluation.summary import HorizonSummary, Money, ScoreRow, Summary
from streamer.evaluation.taker import Terms
from streamer.store.requests import Verdict
from streamer.store.snapshots import first_adapters
from streamer.store.store import Store

Figures = dict[str, Any]

_MOST_SWAPS = 200
_MOST_VERDICTS = 20_000
_MOST_EXPLAINED = 3  # symbols, as each is served again many times
_TRADE_SUMS = ("trades", "sum_bps", "gained", "larger_than_book", "sum_delay_ms", "sum_held_ms")


class Report:
    """What a whole store, or one symbol of it, shows under some terms of trading."""

    def __init__(self, store: Store, symbol: str | None, terms: Terms) -> None:
        self.symbol = symbol
        self.evidence = evidence = Evidence(store, symbol, terms, first_adapters(store))
        if symbol is not None and not evidence.symbols:
            raise StreamerError(
                f"the store {store.location} has no predictions of a symbol called {symbol!r}"
            )
        self.summary = Summary(evidence) if evidence.symbols else None
        self.timeline = Timeline(evidence) if self.summary else None
        self.explanations = _explanations(store, evidence)

        verdicts = store.requests.verdicts(symbol, _MOST_VERDICTS)
        swaps = sorted((swap for each in evidence.symbols for swap in each.swaps), reverse=True)
        self.swap_count = len(swaps)
        self.swaps = [(swap, _cause(swap, verdicts)) for swap in swaps[:_MOST_SWAPS]]
        self.all_verdicts = len(verdicts) < _MOST_VERDICTS
        verdicts = [each for each in verdicts if not each.dry_run]
        self.outcomes = Counter(each.outcome for each in verdicts).most_common()
        self.answers = {}
        if self.summary and self.summary.scored:
            answers = Answers(evidence, self.summary, self.explanations, verdicts)
            self.answers = answers.by_question()

    def figures(self) -> Figures:
        """Every figure of the page, as JSON would hold it. Shares are from 0 to 1."""
        symbols = self.evidence.symbols
        times_ns = [ts_ns for each in symbols for ts_ns in each.times_ns]
        figures = {
            "first_ns": min(times_ns, default=None),
            "last_ns": max(times_ns, default=None),
            "predictions": sum(each.predictions for each in symbols),
            "scored": self.summary.scored if self.summary else 0,
            "unlabelled": sum(each.unlabelled for each in symbols),
            "excluded": sum(each.excluded for each in symbols),
            "bases": self.evidence.policy.bases,
            "terms": asdict(self.evidence.terms),
            "answers": self.answers,
            **self._scores(),
            "explanations": self.explanations,
            "swap_count": self.swap_count,
            "swaps": [swap._asdict() | {"verdict": verdict} for swap, verdict in self.swaps],
            "verdicts": dict(self.outcomes),
        }
        plain: Figures = msgspec.json.decode(msgspec.json.encode(figures, enc_hook=_from_numpy))
        return plain

    def _scores(self) -> Figures:
        summary = self.summary
        if not (summary and summary.scored and self.timeline):
            return {}
        pooled = self.evidence.pooled
        names = {name: name for name in STRATEGIES}
        return {
            "headline_horizon": summary.headline.horizon.name if summary.headline else None,
            "horizons": {each.horizon.name: _at_horizon(each) for each in summary.horizons},
            "qualities": [row._asdict() for row in summary.qualities],
            "adapted": summary.adapted,
            "classes": summary.classes,
            "frozen_classes": summary.frozen,
            "confusion": dict(zip(FORECASTERS, summary.confusion.astype(np.int64), strict=True)),
            "calibration": {
                name: _bands(("events", "sum_probability", "came_true"), bands)
                for name, bands in zip(CLASSES, pooled.calibration, strict=True)
            },
            "confidence": _bands(
                ("calls", "right", "sum_move_bps", "sum_spread_bps"), pooled.confidence
            ),
            "small_moves": _small_moves(summary.small_moves),
            "paper_rule": {name: _money(money) for name, money in summary.paper_rule.items()},
            "days": list(map(_row, summary.days())),
            "symbols": list(map(_row, summary.symbols())),
            "over_time": {
                "periods_from_ns": self.timeline.starts_ns,
                "macro_f1": _lines(self.timeline.f1_chart(names)),
                "paper_rule_returns": _lines(self.timeline.paper_rule_chart(names)),
            },
        }


def _explanations(store: Store, evidence: Evidence) -> list[Explanation]:
    """Those of the busiest symbols, and first of those that have signals."""
    if not evidence.spec.horizons:
        return []
    with_signals = store.count_rows("signals")
    symbols = sorted(
        evidence.symbols, key=lambda each: (each.name not in with_signals, -each.predictions)
    )
    explained = (explain(store, each.name) for each in symbols[:_MOST_EXPLAINED])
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


def _at_horizon(summary: HorizonSummary) -> Figures:
    deciles = [] if summary.deciles is None else summary.deciles.tolist()
    return {
        "r2": summary.r2,
        "share_moved": summary.share_moved,
        "deciles": [{"expected_bps": one, "realised_bps": other} for one, other in deciles],
        "width": summary.width,
        "adapted": summary.adapted,
        "frozen": summary.frozen,
        "maker": {"fills": summary.maker.total[0], "markouts_bps": summary.maker.figures},
        "taker": _money(summary.taker),
    }


def _money(money: Money) -> Figures:
    return dict(zip(_TRADE_SUMS, money.total, strict=False)) | {"mean_bps": money.figures}


def _small_moves(sums: NDArray[np.float64]) -> Figures:
    return {"moves": sums[0], "under_half_the_spread": sums[1]}


def _row(row: ScoreRow) -> Figures:
    return row._asdict() | {
        "small_moves": _small_moves(row.small_moves),
        "paper_rule": dict(zip(_TRADE_SUMS, row.paper_rule, strict=False)),
    }


def _bands(names: Sequence[str], bands: NDArray[np.float64]) -> list[Figures]:
    """Sums by equal bands of probability."""
    return [
        {"from_probability": place / len(bands)} | dict(zip(names, sums, strict=True))
        for place, sums in enumerate(bands)
    ]


def _lines(chart: Chart) -> dict[str, list[float | None]]:
    """A chart's values, which it holds in percent."""
    return {
        line.name: [None if value is None else value / 100 for _, value in line.points]
        for line in chart.lines
    }


def _from_numpy(value: Any) -> Any:
    return value.tolist()
