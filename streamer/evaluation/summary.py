"""The report's scores: means over the symbols with their intervals, and its tables' rows.

They have the names and the shape that `report --json` prints, and the page is drawn from them.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from adapters.conditions import QUALITIES
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from replay.market.hours import DAY_NS
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.daily import day_of
from streamer.evaluation.evidence import STRATEGIES, Evidence
from streamer.evaluation.intervals import (
    FEWEST_EVENTS,
    BlockSums,
    Estimates,
    KeyedSums,
    Sums,
    mean_over_symbols,
    means_by_key,
)
from streamer.evaluation.maker import mean_markouts
from streamer.evaluation.peers import PEERS
from streamer.evaluation.taker import mean_gain

Row = dict[str, Any]

_MOVE_FIGURES = move_scores.r2_figures(["served", *PEERS])
_HEADLINE_MS = 1_000
_HEADLINE_MOVED = 0.1  # the share of events after which the mid must have moved
_FEWEST_DAYS = 5  # with fewer, the charts over time go by shorter stretches
# The names of the columns in some kinds of sums. The paper's rule has the first three of a taker's.
_TRADES = ("trades", "sum_bps", "gained", "larger_than_book", "sum_delay_ms", "sum_held_ms")
_SMALL_MOVES = ("moves", "under_half_the_spread")
_CALIBRATION = ("events", "sum_probability", "came_true")
_CONFIDENCE = ("calls", "right", "sum_move_bps", "sum_spread_bps")


class HorizonSummary(msgspec.Struct):
    name: str
    r2: Estimates | None
    share_moved: float | None  # of the events; None if there are too few to say
    deciles: list[Row]  # the `expected_bps` and the `realised_bps` of each tenth of the forecasts
    width: Estimates | None
    adapted: Estimates | None  # adapters against the base
    frozen: Estimates | None  # later adapters against the first
    maker: Row  # `fills` and `markouts_bps`
    taker: Row  # the sums in _TRADES, and `mean_bps`

    @property
    def is_still(self) -> bool:
        """True if the mid never moved so soon, as on a feed of slower snapshots."""
        return self.share_moved == 0

    @property
    def best_peer(self) -> str:
        r2 = self.r2
        return max(PEERS, key=lambda name: r2[name].value) if r2 else "desk_regression"


class Summary:
    """The scores of evidence in which something has been scored. Each attribute is one key."""

    def __init__(self, evidence: Evidence) -> None:
        totals = evidence.totals
        horizons = [_at_horizon(evidence, place) for place in range(len(evidence.join.horizons))]
        headline = _headline_place(evidence, horizons)
        self.headline_horizon = horizons[headline].name if horizons else None
        self.horizons = {each.name: each for each in horizons}
        self.qualities = _quality_rows(evidence, headline) if horizons else []
        self.adapted: int = totals["adapted"]
        self.classes = mean_over_symbols(evidence.sums("classes"), class_scores.class_figures)
        self.frozen_classes = mean_over_symbols(
            evidence.sums("frozen_classes"), class_scores.f1_figures(["served", "frozen"])
        )
        confusion = class_scores.confusion(_total(evidence.sums("classes"))).astype(np.int64)
        self.confusion = dict(zip(FORECASTERS, confusion, strict=True))
        calibration = [_bands(_CALIBRATION, each) for each in totals["calibration"]]
        self.calibration = dict(zip(CLASSES, calibration, strict=True))
        self.confidence = _bands(_CONFIDENCE, totals["confidence"])
        self.small_moves = _named(_SMALL_MOVES, _total(evidence.sums("small_moves")))
        self.paper_rule = {
            name: _money(evidence.sums("paper_rule", place))
            for place, name in enumerate(STRATEGIES)
        }
        self.days = _day_rows(evidence, headline)
        self.symbols = _symbol_rows(evidence, headline)
        self.over_time = _over_time(evidence, by_day=len(self.days) >= _FEWEST_DAYS)

    @property
    def headline(self) -> HorizonSummary | None:
        """The horizon that the opening answers use. Books without prices have none."""
        return self.horizons.get(self.headline_horizon or "")

    @property
    def traded(self) -> list[HorizonSummary]:
        """The horizons with enough of a taker's trades: gains, then the unclear, then losses."""
        enough = [at for at in self.horizons.values() if at.taker["mean_bps"]]
        gains = {at.name: at.taker["mean_bps"]["gain"] for at in enough}
        return sorted(enough, key=lambda at: (-gains[at.name].sign, -gains[at.name].low))


def _at_horizon(evidence: Evidence, place: int) -> HorizonSummary:
    errors = evidence.sums("moves", place)
    fills = evidence.sums("maker", place)
    r2 = mean_over_symbols(errors, _MOVE_FIGURES)
    deciles = list(move_scores.deciles(evidence.totals[f"histogram {place}"])) if r2 else []
    against_base = move_scores.r2_figures(["served", "base"])
    against_first = move_scores.r2_figures(["served", "frozen"])
    return HorizonSummary(
        name=evidence.join.horizons[place].name,
        r2=r2,
        share_moved=move_scores.share_moved(_total(errors)),
        deciles=[_named(("expected_bps", "realised_bps"), each) for each in deciles],
        width=mean_over_symbols(evidence.sums("widths", place), move_scores.width_figures),
        adapted=mean_over_symbols(evidence.sums("over_base", place), against_base),
        frozen=mean_over_symbols(evidence.sums("over_first", place), against_first),
        maker={"fills": _total(fills)[0], "markouts_bps": mean_markouts(fills)},
        taker=_money(evidence.sums("taker", place)),
    )


def _headline_place(evidence: Evidence, horizons: list[HorizonSummary]) -> int:
    """The first horizon of a second or more within which the mid often moves.

    Failing that, it is the longest with enough data. It never depends on how well anything scored.
    """
    measured = [place for place, each in enumerate(horizons) if each.r2]
    for place in measured:
        is_long = evidence.join.horizons[place].ms >= _HEADLINE_MS
        if is_long and (horizons[place].share_moved or 0) >= _HEADLINE_MOVED:
            return place
    return measured[-1] if measured else 0


def _money(symbols: Sequence[BlockSums]) -> Row:
    """The trades of all symbols are pooled, because money adds up."""
    figures = mean_over_symbols([BlockSums.pooled(symbols)], mean_gain)
    traded = sum(len(each.blocks.keys) > 0 for each in symbols)
    figures = figures and msgspec.structs.replace(figures, symbols=traded)
    return _named(_TRADES, _total(symbols)) | {"mean_bps": figures}


def _quality_rows(evidence: Evidence, place: int) -> list[Row]:
    """A row for each quality that occurred, over the events of all symbols together."""
    counts = evidence.totals["qualities"].tolist()
    rows = []
    for name, count, sums in zip(
        QUALITIES, counts, evidence.totals[f"qualities {place}"], strict=True
    ):
        events, squares, errors, in_sigmas = sums.tolist()
        is_enough = events >= FEWEST_EVENTS and squares
        r2 = 1 - errors / squares if is_enough else None
        rows.append((name, count, r2, (in_sigmas / events) ** 0.5 if is_enough else None))
    rows.append(("not stored", evidence.totals["predictions"] - sum(counts), None, None))
    names = ("name", "predictions", "r2", "error_sigmas")
    return [dict(zip(names, row, strict=True)) for row in rows if row[1]]


def _day_rows(evidence: Evidence, headline: int) -> list[Row]:
    swaps = Counter(swap.day for each in evidence.symbols for swap in each.swaps)
    rows = _score_rows(evidence, headline, lambda _, sums: sums.days)
    return [{"name": str(day_of(day)), "swaps": swaps[day]} | row for day, row in rows.items()]


def _symbol_rows(evidence: Evidence, headline: int) -> list[Row]:
    rows = _score_rows(
        evidence, headline, lambda number, sums: KeyedSums(np.array([number]), sums.total[None])
    )
    named = zip(evidence.symbols, rows.values(), strict=True)
    return [{"name": symbol.name, "swaps": len(symbol.swaps)} | row for symbol, row in named]


def _score_rows(
    evidence: Evidence, headline: int, keyed: Callable[[int, BlockSums], KeyedSums]
) -> dict[int, Row]:
    """A row for each key under which `keyed` puts the sums of the symbol with some number.

    Its `classes` and its `r2`, which is at the headline's horizon, are empty if events are too few.
    """

    def sums(kind: str, place: int = 0) -> list[KeyedSums]:
        return [keyed(*numbered) for numbered in enumerate(evidence.sums(kind, place))]

    calls = KeyedSums.added(sums("classes"))
    classes = means_by_key(sums("classes"), class_scores.class_figures)
    r2 = means_by_key(sums("moves", headline), _MOVE_FIGURES) if evidence.join.horizons else {}
    small_moves = KeyedSums.added(sums("small_moves"))
    trades = KeyedSums.added(sums("paper_rule"))
    return {
        key: {
            "events": int(calls.at(key)[0]),
            "classes": classes.get(key, {}),
            "r2": r2.get(key, {}),
            "small_moves": _named(_SMALL_MOVES, small_moves.at(key)),
            "paper_rule": _named(_TRADES, trades.at(key)),
        }
        for key in calls.keys.tolist()
    }


def _over_time(evidence: Evidence, by_day: bool) -> Row:
    """Scores and swaps by trading day or by equal stretches. The returns add up over time."""
    period_ns = DAY_NS if by_day else BlockSums.pooled(evidence.sums("classes")).length_ns

    def sums(kind: str, place: int = 0) -> list[KeyedSums]:
        symbols = evidence.sums(kind, place)
        return [each.days if by_day else each.lengthened(period_ns) for each in symbols]

    keys = KeyedSums.added(sums("classes")).keys.tolist()
    f1 = means_by_key(sums("classes"), class_scores.class_figures)
    swaps = [swap for each in evidence.symbols for swap in each.swaps]
    counts = Counter(swap.day if by_day else swap.source_ns // period_ns for swap in swaps)
    returns = {}
    for place, name in enumerate(STRATEGIES):
        trades = KeyedSums.added(sums("paper_rule", place))
        returns[name] = [trades.sums[trades.keys <= key, 1].sum() / 1e4 for key in keys]
    return {
        "period_ns": period_ns,
        "periods_from_ns": [key * period_ns for key in keys],
        "swaps": [counts[key] for key in keys],
        "macro_f1": {name: [f1.get(key, {}).get(name) for key in keys] for name in FORECASTERS},
        "paper_rule_returns": returns,
    }


def _bands(names: Sequence[str], bands: Sums) -> list[Row]:
    """Sums by equal bands of probability."""
    return [
        {"from_probability": place / len(bands)} | _named(names, sums)
        for place, sums in enumerate(bands)
    ]


def _named(names: Sequence[str], sums: Sums) -> Row:
    return dict(zip(names, sums.tolist(), strict=False))


def _total(symbols: Sequence[BlockSums]) -> Sums:
    return np.asarray(np.sum([each.total for each in symbols], axis=0))
