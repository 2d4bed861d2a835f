"""Everything that the report shows, as sums whose size does not grow with the number of events."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import FLAT, UP
from replay.market.hours import calendars
from streamer.engine.engine import label_delay, outside
from streamer.evaluation.reading import PROBABILITIES, Reader, Rows
from streamer.evaluation.trading import Trader
from streamer.store.store import Store

BANDS = 10  # of probability
STRATEGIES = (*FORECASTERS, "free")  # the last trades the served calls at the mid and without a fee
# A row of sums: confusion (forecaster, label, call), labelled moves under half the spread, then by strategy the
# trades, those that gained, and their returns.
_CONFUSION, _SMALL, _TRADES, _GAINS, _RETURNS, _WIDTH = 0, 27, 28, 32, 36, 40
_STRETCH_SECONDS = (
    1,
    5,
    15,
    60,
    300,
    900,
    3_600,
    10_800,
    21_600,
    86_400,
)  # each is a multiple of the one before
_MOST_STRETCHES = 72


class Sums(NamedTuple):
    confusion: NDArray[np.int64]  # (forecaster, label, call)
    small_moves: int
    trades: NDArray[np.int64]  # (strategies,)
    gains: NDArray[np.int64]
    returns: NDArray[np.float64]

    @staticmethod
    def of(row: NDArray[np.float64]) -> "Sums":
        counts = row.astype(np.int64)
        trades, gains = counts[_TRADES:_GAINS], counts[_GAINS:_RETURNS]
        return Sums(
            counts[:_SMALL].reshape(3, 3, 3), int(counts[_SMALL]), trades, gains, row[_RETURNS:]
        )

    @property
    def events(self) -> int:
        return int(self.confusion[0].sum())

    @property
    def moves(self) -> int:
        """The events labelled up or down."""
        return self.events - int(self.confusion[0, FLAT].sum())


class Entry(NamedTuple):
    """Amounts to add to the sums: for each, the event that it belongs to and its column."""

    event: NDArray[np.intp]
    column: NDArray[np.integer] | int
    amount: NDArray[Any] | None = None


class Grouped:
    """Sums by a whole number, such as the day."""

    def __init__(self) -> None:
        self.rows: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(_WIDTH))

    def add(self, key: NDArray[np.integer], entries: list[Entry]) -> None:
        keys, group = np.unique(key, return_inverse=True)
        sums = np.zeros(len(keys) * _WIDTH)
        for event, column, amount in entries:
            sums += np.bincount(group[event] * _WIDTH + column, amount, len(sums))
        for each, row in zip(keys.tolist(), sums.reshape(-1, _WIDTH), strict=True):
            self.rows[each] += row

    def sums(self) -> dict[int, Sums]:
        return {key: Sums.of(self.rows[key]) for key in sorted(self.rows)}

    def total(self) -> Sums:
        return Sums.of(sum(self.rows.values(), np.zeros(_WIDTH)))


class Stretches(Grouped):
    """Sums by stretches of time, which grow longer so that they stay few."""

    seconds = _STRETCH_SECONDS[0]

    def add(self, key: NDArray[np.integer], entries: list[Entry]) -> None:
        """`key` holds times in nanoseconds."""
        for longer in _STRETCH_SECONDS[_STRETCH_SECONDS.index(self.seconds) + 1 :]:
            if len(np.union1d(list(self.rows), key // (self.seconds * 10**9))) <= _MOST_STRETCHES:
                break
            for stretch, row in [(each, self.rows.pop(each)) for each in list(self.rows)]:
                self.rows[stretch * self.seconds // longer] += row
            self.seconds = longer
        super().add(key // (self.seconds * 10**9), entries)


class Stint(NamedTuple):
    """A model's first stored prediction after another model's."""

    symbol: int
    seq: int
    ts_ns: int
    day: int
    model: int


class Totals:
    def __init__(self, store: Store, symbol: str | None, delay: int, fee_bps: float) -> None:
        self.policy = store.policy()
        base = store.load(self.policy.bases[-1])
        self.spec, self.delay, self.fee_bps = base.spec, delay, fee_bps
        self.reader = Reader(store, label_delay(base), symbol)
        self.by_symbol, self.by_day, self.by_stretch = Grouped(), Grouped(), Stretches()
        self.predictions, self.times_ns = 0, np.empty(0, np.int64)  # the first and the last
        self.calibration = np.zeros(
            (3, BANDS, 3)
        )  # by class and band: events, their probabilities, those that came true
        self.confidence = np.zeros(
            (BANDS, 4)
        )  # calls of up or down, right ones, their moves and half spreads in bps
        self._stints: list[Stint] = []
        for partition in store.partitions():
            self._traders: dict[int, list[Trader]] = defaultdict(self._new_traders)
            self._models: dict[int, int] = {}
            for predictions, outcomes in self.reader.joined(partition):
                if len(predictions):
                    self._add(predictions, outcomes)

    def swaps(self) -> list[Stint]:
        """Oldest first."""
        pairs = pairwise(sorted(self._stints))
        swaps = (new for old, new in pairs if old.symbol == new.symbol and old.model != new.model)
        return sorted(swaps, key=lambda swap: swap.ts_ns)

    def _add(self, predictions: Rows, outcomes: Rows) -> None:
        symbol, ts_ns = predictions["symbol"], predictions["ts"].copy()
        day, _ = calendars(self.policy.markets, list(self.reader.symbols), symbol, ts_ns)
        kept = outside(self.policy.excluded, self.reader.symbols, symbol, ts_ns)
        outcomes["scored"] &= kept
        entries = self._score(predictions, outcomes)
        if self.spec.priced:
            entries += self._trade(predictions, outcomes, kept)
        for grouped, key in (
            (self.by_symbol, symbol),
            (self.by_day, day),
            (self.by_stretch, ts_ns),
        ):
            grouped.add(key, entries)
        self._note_models(predictions, day)
        ends = np.append(self.times_ns, ts_ns)
        self.predictions, self.times_ns = (
            self.predictions + len(ts_ns),
            np.array([ends.min(), ends.max()]),
        )

    def _score(self, predictions: Rows, outcomes: Rows) -> list[Entry]:
        event = np.flatnonzero(outcomes["scored"])
        predictions, outcomes = predictions.take(event), outcomes.take(event)
        label, probabilities = (
            outcomes["label"],
            np.stack([predictions[name] for name in PROBABILITIES], 1),
        )
        table = scores.calibration(label, probabilities, BANDS)
        table[..., 1:] *= table[..., :1]
        self.calibration += table
        half_spread_bps = _half_spread_bps(predictions)
        self._add_confidence(outcomes, probabilities, half_spread_bps)
        small = (label != FLAT) & (
            abs(outcomes["move_bps"]) < half_spread_bps * (1 - 1e-6)
        )  # a tie is not smaller
        cells = (
            _CONFUSION + 9 * place + 3 * label + outcomes[name]
            for place, name in enumerate(FORECASTERS)
        )
        return [Entry(event[small], _SMALL), *(Entry(event, cell) for cell in cells)]

    def _add_confidence(
        self, outcomes: Rows, probabilities: NDArray[np.float32], half_bps: NDArray[Any]
    ) -> None:
        called = np.flatnonzero(outcomes["served"] != FLAT)
        call, move_bps = outcomes["served"][called], outcomes["move_bps"][called]
        band = np.minimum((probabilities[called, call] * BANDS).astype(np.int64), BANDS - 1)
        amounts = (
            None,
            outcomes["label"][called] == call,
            np.where(call == UP, move_bps, -move_bps),
            half_bps[called],
        )
        self.confidence += np.stack([np.bincount(band, amount, BANDS) for amount in amounts], 1)

    def _new_traders(self) -> list[Trader]:
        return [Trader(self.delay, 0 if name == "free" else self.fee_bps) for name in STRATEGIES]

    def _trade(self, predictions: Rows, outcomes: Rows, kept: NDArray[np.bool_]) -> list[Entry]:
        bid, ask = (np.where(kept, predictions[side], np.nan) for side in ("bid", "ask"))
        calls = [np.where(outcomes["scored"], outcomes[name], np.int8(-1)) for name in FORECASTERS]
        markets = [
            *((call, bid, ask) for call in calls),
            (calls[0], (bid + ask) / 2, (bid + ask) / 2),
        ]
        symbols, starts = np.unique(predictions["symbol"], return_index=True)
        entries = []
        for place, market in enumerate(markets):
            exits, gained = [], []
            for symbol, (start, end) in zip(
                symbols.tolist(), pairwise([*starts, len(bid)]), strict=True
            ):
                ended, returns = self._traders[symbol][place].trade(
                    *(column[start:end] for column in market)
                )
                exits.append(ended + start)
                gained.append(returns)
            event, returns = np.concatenate(exits), np.concatenate(gained)
            amounts = ((_TRADES, None), (_GAINS, returns > 1e-12), (_RETURNS, returns))
            entries += [Entry(event, column + place, amount) for column, amount in amounts]
        return entries

    def _note_models(self, predictions: Rows, day: NDArray[np.int64]) -> None:
        symbol, model = predictions["symbol"], predictions["model"]
        for row in np.flatnonzero(np.diff(symbol, prepend=-1) | np.diff(model, prepend=-1)):
            stint = Stint(
                *(
                    int(each[row])
                    for each in (symbol, predictions["seq"], predictions["ts"], day, model)
                )
            )
            if self._models.get(stint.symbol) != stint.model:
                self._models[stint.symbol] = stint.model
                self._stints.append(stint)


def _half_spread_bps(predictions: Rows) -> NDArray[np.float64]:
    spread, twice_mid = (
        predictions["ask"] - predictions["bid"],
        abs(predictions["ask"] + predictions["bid"]),
    )
    half: NDArray[np.float64] = np.divide(
        1e4 * spread, twice_mid, np.zeros(len(spread)), where=twice_mid > 0
    )
    return half
