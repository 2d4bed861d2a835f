"""One pass over a store that gathers all that the report shows, as sums of bounded size."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.conditions import QUALITIES
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES, NO_LABEL
from streamer.evaluation import class_scores, frozen, move_scores
from streamer.evaluation.frozen import FirstAdapter, Frozen
from streamer.evaluation.intervals import BlockSums
from streamer.evaluation.maker import Maker
from streamer.evaluation.outcomes import EventChunk, Events, Join, model_starts, prediction_counts
from streamer.evaluation.peers import PEERS, Peers
from streamer.evaluation.rows import SymbolRows, in_groups
from streamer.evaluation.taker import BLOCK_TRADES, Taker, Terms
from streamer.evaluation.trading import Trader
from streamer.store.store import Store

STRATEGIES = (*FORECASTERS, "free")  # the last trades the served calls at the mid, with no fee


class Swap(NamedTuple):
    """A model's first stored prediction after another model's."""

    ts_ns: int
    symbol: str
    seq: int
    day: int
    model: str


class SymbolEvidence:
    """The sums of one symbol. Those in a list have an entry for each horizon or each strategy."""

    def __init__(self, name: str, join: Join) -> None:
        self.name = name
        self.predictions = 0
        self.adapted = 0  # predictions that an adapter made
        self.qualities = np.zeros(len(QUALITIES), np.int64)  # predictions of each
        self.excluded = 0
        self.unlabelled = 0  # of those that are not excluded
        self.times_ns: list[int] = []  # the first and the last
        self.swaps: list[Swap] = []
        self.classes = class_scores.confusion_sums(join.spec.label)
        self.small_moves = BlockSums(2)
        self.moves = [move_scores.move_sums(horizon, 1 + len(PEERS)) for horizon in join.horizons]
        self.widths = [move_scores.width_sums(horizon) for horizon in join.horizons]
        self.paper_rule = [BlockSums(3, block_events=BLOCK_TRADES) for _ in STRATEGIES]
        self.maker: list[BlockSums] = []
        self.taker: list[BlockSums] = []
        self.frozen_classes = class_scores.confusion_sums(join.spec.label, 2)
        self.frozen_moves = [move_scores.move_sums(horizon, 2) for horizon in join.spec.horizons]
        self.over_base = [move_scores.move_sums(horizon, 2) for horizon in join.spec.horizons]
        self._model: str | None = None

    def count(self, chunk: EventChunk) -> None:
        """Note the chunk's extent, why some of it is not scored, and its changes of model."""
        events = chunk.events
        self.predictions += len(events)
        self.excluded += int(events.excluded.sum())
        self.unlabelled += int(np.sum((events.label == NO_LABEL) & ~events.excluded))
        times_ns = [*self.times_ns, int(events.ts_ns.min()), int(events.ts_ns.max())]
        self.times_ns = [min(times_ns), max(times_ns)]
        self.qualities += np.bincount(events.quality[events.quality >= 0], None, len(QUALITIES))
        starts = list(model_starts(chunk.rows))
        for (row, model), (end, _) in pairwise([*starts, (len(events), "")]):
            if model.startswith("adapter-"):
                self.adapted += end - row
            if self._model not in (None, model):
                ts_ns = int(events.ts_ns[row])
                seq = int(events.seq[row])
                self.swaps.append(Swap(ts_ns, self.name, seq, int(events.day[row]), model))
            self._model = model


class Pooled(NamedTuple):
    """Tables of all symbols' events together."""

    calibration: NDArray[np.float64]  # as `class_scores.calibration_sums` gives it
    confidence: NDArray[np.float64]  # as `class_scores.confidence_sums` gives it
    histograms: NDArray[np.float64]  # a `move_scores.forecast_histogram` for each horizon
    qualities: NDArray[np.float64]  # the `move_scores.quality_sums` of each horizon

    @staticmethod
    def empty(horizons: int) -> "Pooled":
        return Pooled(
            np.zeros((len(CLASSES), class_scores.BANDS, 3)),
            np.zeros((class_scores.BANDS, 4)),
            np.zeros((horizons, 3, move_scores.BINS)),
            np.zeros((horizons, len(QUALITIES), 4)),
        )


class Evidence:
    """What a store, or one symbol of it, shows under some terms of trading."""

    def __init__(
        self,
        store: Store,
        symbol: str | None,
        terms: Terms,
        first_adapters: Mapping[str, FirstAdapter],
    ) -> None:
        self._store = store
        self.terms = terms
        self._join = Join(store, delay_ns=terms.delay_ns, with_peers=True)
        self.spec = self._join.spec
        self.horizons = self._join.horizons
        self.policy = self._join.policy

        counts = prediction_counts(store, symbol)
        adapted = sorted(counts.keys() & first_adapters, key=lambda name: (-counts[name], name))
        judged = adapted[: frozen.SERVED_AGAIN // frozen.FEWEST_SERVED]
        self._first_adapters = {name: first_adapters[name] for name in judged}
        self.frozen_events = frozen.SERVED_AGAIN // max(len(judged), 1)  # the most of one symbol
        self.frozen_is_sample = len(judged) < len(adapted) or any(
            counts[name] > self.frozen_events for name in judged
        )

        self.symbols: list[SymbolEvidence] = []
        self.pooled = Pooled.empty(len(self.horizons))
        for symbols, pooled in in_groups(counts, self._examine):
            self.symbols += (each for each in symbols if each.predictions)
            for total, part in zip(self.pooled, pooled, strict=True):
                total += part

    def _examine(self, symbols: list[str]) -> tuple[list[SymbolEvidence], Pooled]:
        rows = SymbolRows(self._store, symbols)
        pooled = Pooled.empty(len(self.horizons))
        return [self._examine_symbol(rows, symbol, pooled) for symbol in symbols], pooled

    def _examine_symbol(self, rows: SymbolRows, symbol: str, pooled: Pooled) -> SymbolEvidence:
        found = SymbolEvidence(symbol, self._join)
        peers = Peers(self.horizons, with_classes=not self.spec.horizons)
        maker = Maker(rows, symbol, self.horizons, self.terms)
        taker = Taker(self.horizons, self.terms)
        traders = [
            Trader(self.terms.delay_events, 0 if name == "free" else self.terms.fee_bps)
            for name in STRATEGIES
        ]
        found.maker = maker.sums
        found.taker = taker.sums
        kept = None
        if first := self._first_adapters.get(symbol):
            kept = Frozen(self._store, self._join, symbol, first, self.frozen_events)
            found.frozen_classes = kept.classes
            found.frozen_moves = kept.moves
            found.over_base = kept.over_base

        for chunk in self._join.chunks(rows, symbol):
            events = chunk.events
            found.count(chunk)
            class_scores.count_calls(found.classes, events, events.scored, events.calls)
            pooled.calibration[:] += class_scores.calibration_sums(events)
            pooled.confidence[:] += class_scores.confidence_sums(events, self.spec.priced)
            if kept:
                kept.add(events)
            if self.spec.priced:
                class_scores.add_small_moves(found.small_moves, events)
                _follow_paper_rule(found.paper_rule, traders, events)
                expected_bps = _score_moves(found.moves, pooled.histograms, peers, events)
                for place, sums in enumerate(found.widths):
                    move_scores.add_widths(sums, events, place)
                    pooled.qualities[place] += move_scores.quality_sums(events, place)
                maker.add(chunk, expected_bps)
                taker.add(chunk, expected_bps)
        return found


def _score_moves(
    sums: list[BlockSums], histograms: NDArray[np.float64], peers: Peers, events: Events
) -> NDArray[np.float32]:
    """Score the model beside its peers, and return its (events, horizons) expected moves."""
    expected_bps, of_peers = peers.forecasts(events)
    for place, expected in enumerate(expected_bps.T):
        counted = move_scores.add_errors(sums[place], events, place, [expected, *of_peers[place]])
        moved = events.moved_bps[:, place]
        histograms[place] += move_scores.forecast_histogram(expected[counted], moved[counted])
    return expected_bps


def _follow_paper_rule(sums: list[BlockSums], traders: list[Trader], events: Events) -> None:
    """Add each strategy's trades, their gains in basis points, and those that gained."""
    bid = np.where(events.excluded | events.is_odd, np.nan, events.bid)
    ask = np.where(events.excluded | events.is_odd, np.nan, events.ask)
    mid = (bid + ask) / 2
    calls = [np.where(events.scored, call, np.int8(NO_LABEL)) for call in events.calls.T]
    markets = [*((call, bid, ask) for call in calls), (calls[0], mid, mid)]
    for own, trader, market in zip(sums, traders, markets, strict=True):
        exits, returns = trader.trade(*market)
        own.add(events.ts_ns[exits], events.day[exits], [1e4 * returns, returns > 1e-12])
