"""One pass over a store that gathers all that the report shows, as sums of bounded size."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.conditions import QUALITIES
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import NO_LABEL
from streamer.evaluation import class_scores, frozen, move_scores
from streamer.evaluation.intervals import BlockSums
from streamer.evaluation.maker import Maker
from streamer.evaluation.outcomes import Events, Join, prediction_counts
from streamer.evaluation.peers import PEERS, Peers
from streamer.evaluation.rows import SymbolRows, for_each_symbol
from streamer.evaluation.taker import BLOCK_TRADES, Taker, Terms
from streamer.evaluation.trading import Trader
from streamer.store.snapshots import first_adapters
from streamer.store.store import Store

Totals = defaultdict[str, Any]  # counts and tables by name, which add up over chunks and symbols

STRATEGIES = (*FORECASTERS, "free")  # the last trades the served calls at the mid, with no fee


class Swap(NamedTuple):
    """A model's first stored prediction after another model's."""

    ts_ns: int
    symbol: str
    seq: int
    source_ns: int
    day: int
    model: str


class SymbolEvidence(NamedTuple):
    name: str
    times_ns: list[int]  # the first and the last time of each chunk
    swaps: list[Swap]
    sums: dict[str, list[BlockSums]]  # by kind: one for each horizon or each strategy, or just one


class Evidence:
    """What a store, or one symbol of it, shows under some terms of trading."""

    def __init__(self, store: Store, symbol: str | None, terms: Terms) -> None:
        self.terms = terms
        self.join = Join(store, delay_ns=terms.delay_ns, with_peers=True)
        self.counts = counts = prediction_counts(store, symbol)

        firsts = first_adapters(store)
        adapted = sorted(counts.keys() & firsts, key=lambda name: (-counts[name], name))
        judged = adapted[: frozen.SERVED_AGAIN // frozen.FEWEST_SERVED]
        self._first_adapters = {name: firsts[name] for name in judged}
        self.frozen_events = frozen.SERVED_AGAIN // max(len(judged), 1)  # the most of one symbol
        self.frozen_is_sample = len(judged) < len(adapted) or any(
            counts[name] > self.frozen_events for name in judged
        )

        self.symbols: list[SymbolEvidence] = []
        self.totals: Totals = defaultdict(int)
        for found, totals in for_each_symbol(counts, self._examine):
            if found.times_ns:  # or else its predictions have expired meanwhile
                self.symbols.append(found)
            for name, part in totals.items():
                self.totals[name] += part

    def sums(self, kind: str, place: int = 0) -> list[BlockSums]:
        """Each symbol's sums of this kind, for the horizon or the strategy in this place."""
        return [each.sums[kind][place] for each in self.symbols if each.sums.get(kind)]

    def _examine(self, rows: SymbolRows) -> tuple[SymbolEvidence, Totals]:
        join = self.join
        terms = self.terms
        peers = Peers(join)
        maker = Maker(join, rows, terms)
        taker = Taker(join.horizons, terms)
        fees_bps = [0 if name == "free" else terms.fee_bps for name in STRATEGIES]
        traders = [Trader(terms.delay_events, fee_bps) for fee_bps in fees_bps]
        sums = {
            "classes": [class_scores.confusion_sums(join.spec.label)],
            "small_moves": [BlockSums(2)],
            "moves": [move_scores.move_sums(horizon, 1 + len(PEERS)) for horizon in join.horizons],
            "widths": [move_scores.width_sums(horizon) for horizon in join.horizons],
            "paper_rule": [BlockSums(3, block_events=BLOCK_TRADES) for _ in STRATEGIES],
            "maker": maker.sums,
            "taker": taker.sums,
        }
        rivals = None
        if first := self._first_adapters.get(rows.symbol):
            rivals = frozen.Frozen(join, rows.symbol, first, self.frozen_events)
            sums["frozen_classes"] = [rivals.classes]
            sums["over_first"] = rivals.over_first
            sums["over_base"] = rivals.over_base

        found = SymbolEvidence(rows.symbol, [], [], sums)
        totals: Totals = defaultdict(int)
        model = None
        for chunk in join.chunks(rows):
            events = chunk.events
            found.times_ns.extend([int(events.ts_ns.min()), int(events.ts_ns.max())])
            found.swaps.extend(_swaps(rows.symbol, events, model))
            model = events.model[-1]
            self._count(totals, events)
            class_scores.count_calls(sums["classes"][0], events, events.scored, events.calls.T)
            if rivals:
                rivals.add(events)
            if join.spec.priced:
                class_scores.add_small_moves(sums["small_moves"][0], events)
                _follow_paper_rule(sums["paper_rule"], traders, events)
                forecasts = peers.forecasts(events)
                _score_moves(sums, totals, events, forecasts)
                maker.add(chunk, forecasts[:, 0].T)
                taker.add(chunk, forecasts[:, 0].T)
        return found, totals

    def _count(self, totals: Totals, events: Events) -> None:
        """Count the predictions by why they are not scored, by model, quality and probability."""
        totals["predictions"] += len(events)
        totals["scored"] += int(events.scored.sum())
        totals["excluded"] += int(events.excluded.sum())
        totals["unlabelled"] += int(np.sum((events.label == NO_LABEL) & ~events.excluded))
        totals["adapted"] += int(np.isin(events.model, self.join.policy.bases, invert=True).sum())
        totals["qualities"] += np.bincount(events.quality + 1, None, 1 + len(QUALITIES))[1:]
        totals["calibration"] += class_scores.calibration_sums(events)
        totals["confidence"] += class_scores.confidence_sums(events, self.join.spec.priced)


def _swaps(symbol: str, events: Events, model_before: str | None) -> list[Swap]:
    before = np.roll(events.model, 1)
    before[0] = model_before or events.model[0]
    swapped = events[events.model != before]
    columns = (swapped.ts_ns, swapped.seq, swapped.source_ns, swapped.day, swapped.model)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [Swap(ts_ns, symbol, *others) for ts_ns, *others in rows]


def _score_moves(
    sums: dict[str, list[BlockSums]], totals: Totals, events: Events, forecasts: NDArray[np.float32]
) -> None:
    """Score the model's widths, and its expected moves beside its peers'."""
    for place, own in enumerate(forecasts):
        counted = move_scores.add_errors(sums["moves"][place], events, place, own)
        moved = events.moved_bps[counted, place]
        totals[f"histogram {place}"] += move_scores.forecast_histogram(own[0, counted], moved)
        totals[f"qualities {place}"] += move_scores.add_widths(sums["widths"][place], events, place)


def _follow_paper_rule(sums: list[BlockSums], traders: list[Trader], events: Events) -> None:
    """Add each strategy's trades, their gains in basis points, and those that gained."""
    bid = np.where(events.excluded | events.is_odd, np.nan, events.bid)
    ask = np.where(events.excluded | events.is_odd, np.nan, events.ask)
    mid = (bid + ask) / 2
    calls = [np.where(events.scored, call, np.int8(NO_LABEL)) for call in events.calls.T]
    markets = [*((call, bid, ask) for call in calls), (calls[0], mid, mid)]
    for own, trader, market in zip(sums, traders, markets, strict=True):
        exits, returns = trader.trade(*market)
        own.add(events.source_ns[exits], events.day[exits], [1e4 * returns, returns > 1e-12])
