"""The report's figures: means over the symbols with their intervals, and its tables' rows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from adapters.conditions import QUALITIES
from adapters.spec import Horizon
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.daily import day_of
from streamer.evaluation.evidence import STRATEGIES, Evidence, SymbolEvidence
from streamer.evaluation.frozen import BASE_SIDES, SIDES
from streamer.evaluation.intervals import (
    FEWEST_EVENTS,
    BlockSums,
    Estimates,
    KeyedSums,
    Sums,
    mean_over_symbols,
    means_by_key,
    over_all_symbols,
)
from streamer.evaluation.maker import mean_markouts
from streamer.evaluation.peers import PEERS
from streamer.evaluation.taker import mean_gain

_MOVE_FIGURES = move_scores.r2_figures(["served", *PEERS])
_NO_MOVES = move_scores.move_sums(Horizon(0), 1 + len(PEERS))  # for books without prices
_HEADLINE_MS = 1_000
_HEADLINE_MOVED = 0.1  # the share of events after which the mid must have moved


class Money(NamedTuple):
    """Simulated trades or fills of all symbols together."""

    total: Sums  # column 0 counts them
    figures: Estimates | None

    @staticmethod
    def of_trades(symbols: Sequence[BlockSums]) -> "Money":
        figures = over_all_symbols(symbols, mean_gain)
        traded = sum(len(each.keys) > 0 for each in symbols)
        return Money(_total(symbols), figures and msgspec.structs.replace(figures, symbols=traded))


class HorizonSummary(NamedTuple):
    horizon: Horizon
    share_moved: float | None  # of the events; None if there are too few to say
    r2: Estimates | None
    deciles: NDArray[np.float64] | None  # (10, 2) forecast and realised move in bps
    width: Estimates | None
    adapted: Estimates | None  # adapters against the base
    frozen: Estimates | None  # later adapters against the first
    maker: Money
    taker: Money

    @property
    def is_still(self) -> bool:
        """True if the mid never moved so soon, as on a feed of slower snapshots."""
        return self.share_moved == 0

    @property
    def best_peer(self) -> str:
        assert self.r2 is not None
        estimates = self.r2.estimates
        return max(PEERS, key=lambda name: estimates[name].value)


class ScoreRow(NamedTuple):
    """A day's or a symbol's scores. The dictionaries are empty where too few events are scored."""

    name: str
    events: int
    classes: dict[str, float]
    r2: dict[str, float]  # at the headline's horizon
    swaps: int
    small_moves: Sums  # moves up or down, and those under half the spread
    paper_rule: Sums  # trades, and their gains in bps


class QualityRow(NamedTuple):
    """The predictions of one `quality`, with their scores at the headline's horizon."""

    name: str
    predictions: int
    r2: float | None = None
    error_sigmas: float | None = None


class Summary:
    """The figures of evidence in which at least one symbol has predictions."""

    def __init__(self, evidence: Evidence) -> None:
        symbols = evidence.symbols
        self._symbols = symbols
        total = _total([each.classes for each in symbols])
        self.scored = int(total[0])
        self.confusion = class_scores.confusion(total)
        self.classes = mean_over_symbols(
            (each.classes for each in symbols), class_scores.class_figures
        )
        self.frozen = mean_over_symbols(
            (each.frozen_classes for each in symbols), class_scores.f1_figures(SIDES)
        )
        self.adapted = sum(each.adapted for each in symbols)
        self.is_readapted = any(len(each.frozen_classes.keys) for each in symbols)
        self.small_moves = _total([each.small_moves for each in symbols])
        self.paper_rule = {
            name: Money.of_trades([each.paper_rule[place] for each in symbols])
            for place, name in enumerate(STRATEGIES)
        }
        self.horizons = [_at_horizon(evidence, place) for place in range(len(evidence.horizons))]
        self._headline = _headline_place(self.horizons)
        self.headline = self.horizons[self._headline] if self.horizons else None
        self.qualities = _quality_rows(evidence, self._headline) if self.horizons else []

    @property
    def traded(self) -> list[HorizonSummary]:
        """The horizons with enough of a taker's trades: gains, then the unclear, then losses."""
        gains = [
            (at.taker.figures.estimates["gain"], at) for at in self.horizons if at.taker.figures
        ]
        return [at for _, at in sorted(gains, key=lambda pair: (-pair[0].sign, -pair[0].low))]

    def days(self) -> list[ScoreRow]:
        parts = zip(*map(self._row_sums, self._symbols), strict=True)
        by_day = [[each.days for each in part] for part in parts]
        swaps = Counter(swap.day for each in self._symbols for swap in each.swaps)
        return [row._replace(name=str(day_of(day))) for day, row in _rows(by_day, swaps).items()]

    def symbols(self) -> list[ScoreRow]:
        parts = zip(*map(self._row_sums, self._symbols), strict=True)
        by_symbol = [[_as_row(*numbered) for numbered in enumerate(part)] for part in parts]
        swaps = Counter({number: len(each.swaps) for number, each in enumerate(self._symbols)})
        rows = _rows(by_symbol, swaps)
        return [row._replace(name=self._symbols[number].name) for number, row in rows.items()]

    def _row_sums(self, symbol: SymbolEvidence) -> list[BlockSums]:
        errors = symbol.moves[self._headline] if symbol.moves else _NO_MOVES
        return [symbol.classes, errors, symbol.small_moves, symbol.paper_rule[0]]


def _at_horizon(evidence: Evidence, place: int) -> HorizonSummary:
    symbols = evidence.symbols
    errors = [each.moves[place] for each in symbols]
    r2 = mean_over_symbols(errors, _MOVE_FIGURES)
    frozen = (each.frozen_moves[place] for each in symbols if each.frozen_moves)
    adapted = (each.over_base[place] for each in symbols if each.over_base)
    fills = [each.maker[place] for each in symbols]
    return HorizonSummary(
        horizon=evidence.horizons[place],
        share_moved=move_scores.share_moved(_total(errors)),
        r2=r2,
        deciles=move_scores.deciles(evidence.pooled.histograms[place]) if r2 else None,
        width=mean_over_symbols(
            (each.widths[place] for each in symbols), move_scores.width_figures
        ),
        adapted=mean_over_symbols(adapted, move_scores.r2_figures(BASE_SIDES)),
        frozen=mean_over_symbols(frozen, move_scores.r2_figures(SIDES)),
        maker=Money(_total(fills), mean_markouts(fills)),
        taker=Money.of_trades([each.taker[place] for each in symbols]),
    )


def _quality_rows(evidence: Evidence, place: int) -> list[QualityRow]:
    """A row for each quality that occurred, over the events of all symbols together."""
    counts = np.sum([each.qualities for each in evidence.symbols], axis=0).tolist()
    rows = []
    for name, count, sums in zip(QUALITIES, counts, evidence.pooled.qualities[place], strict=True):
        events, squares, errors, in_sigmas = sums.tolist()
        if events >= FEWEST_EVENTS and squares:
            rows.append(QualityRow(name, count, 1 - errors / squares, (in_sigmas / events) ** 0.5))
        elif count:
            rows.append(QualityRow(name, count))
    if older := sum(each.predictions for each in evidence.symbols) - sum(counts):
        rows.append(QualityRow("not stored", older))
    return rows


def _headline_place(horizons: list[HorizonSummary]) -> int:
    """The horizon that the opening answers use. It never depends on how well anything scored.

    It is the first of a second or more within which the mid often moves. Failing that, it is the
    longest with enough data.
    """
    measured = [place for place, each in enumerate(horizons) if each.r2]
    for place in measured:
        each = horizons[place]
        if each.horizon.ms >= _HEADLINE_MS and (each.share_moved or 0) >= _HEADLINE_MOVED:
            return place
    return measured[-1] if measured else 0


def _rows(parts: Sequence[Sequence[KeyedSums]], swaps: Counter[int]) -> dict[int, ScoreRow]:
    """A row without a name for each key. `parts` holds the symbols' sums of each of four kinds."""
    confusions, errors, small_moves, trades = parts
    class_means = means_by_key(confusions, class_scores.class_figures)
    r2_means = means_by_key(errors, _MOVE_FIGURES)
    small_by_key = KeyedSums.added(small_moves)
    trades_by_key = KeyedSums.added(trades)
    return {
        key: ScoreRow(
            name="",
            events=int(sums[0]),
            classes=class_means.get(key, {}),
            r2=r2_means.get(key, {}),
            swaps=swaps[key],
            small_moves=small_by_key.at(key),
            paper_rule=trades_by_key.at(key),
        )
        for key, sums in KeyedSums.added(confusions).items()
    }


def _as_row(key: int, sums: KeyedSums) -> KeyedSums:
    """The total of some sums, under one key."""
    row = KeyedSums(sums.sums.shape[1])
    row.add_rows(np.array([key]), sums.total()[None])
    return row


def _total(symbols: Sequence[KeyedSums]) -> Sums:
    return np.asarray(np.sum([each.total() for each in symbols], axis=0))
