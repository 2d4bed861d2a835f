"""What a user's signals add to R² at 1 s, beside a ridge that is refitted on the past.

    python -m benchmarks.signals [MARKET...]

The packaged base serves, without adapters. Figures are in points, on the last 35% of each market's
events, and in brackets on all of them.
"""

import sys

import numpy as np
import pyarrow.parquet as pq

import streamer
from adapters.targets import moves_bps
from benchmarks.forecasts.markets import files_of

SECOND = 10**9
MOST_BOOKS = 200_000
REFITS = 200
# The settings of `adapters.stacking` were chosen on the first four. The others confirm them.
MARKETS = (
    *("cme_ESH4", "lobster_AMZN", "bitstamp_BTCUSD", "gemini_ETHUSD"),
    *("nasdaq2014_FB", "shfe_rb2510", "cme_gold", "binance_NEXOUSDT", "btcperp_binance"),
)


class Market:
    """A market's forecasts without signals, and what then happened."""

    def __init__(self, name):
        self.books = pq.read_table(files_of(name)[0])[:MOST_BOOKS]
        alone = streamer.predict(streamer.load_model(), self.books)
        self.ts_ns = np.array(alone["ts"].cast("int64"))
        mid = (alone["bid"].to_numpy() + alone["ask"].to_numpy()) / 2
        fresh = np.append(True, np.diff(alone["seq"].to_numpy()) != 1)
        self.moves = moves_bps(self.ts_ns, fresh, mid, np.array([SECOND]))[:, 0].astype(float)
        self.is_last = np.append(np.diff(self.ts_ns) > 0, True)
        is_odd = np.array(alone["quality"]) == "odd_book"
        ends = self.ts_ns.searchsorted(self.ts_ns + SECOND, "right") - 1
        self.is_scored = self.is_last & np.isfinite(self.moves) & ~is_odd & ~is_odd[ends]
        self.alone = alone["expected_bps_1s"].to_numpy().astype(float)

    def gains(self, forecasts):
        """On the last 35%, and on all."""
        gained = (self.moves - self.alone) ** 2 - (self.moves - forecasts) ** 2
        later = np.arange(len(gained)) >= 0.65 * len(gained)
        parts = (self.is_scored & later, self.is_scored)
        return np.array(
            [100 * gained[rows].sum() / (self.moves[rows] ** 2).sum() for rows in parts]
        )

    def ours(self, **columns):
        """Each column has a value for each forecast."""
        signals = {name: values[self.is_last] for name, values in columns.items()}
        signals["ts"] = self.ts_ns[self.is_last]
        signals["symbol"] = self.books["symbol"][:1].to_pylist() * len(signals["ts"])
        predictions = streamer.predict(streamer.load_model(), self.books, signals=signals)
        return self.gains(predictions["expected_bps_1s"].to_numpy())

    def ridge(self, *columns):
        """It starts from our forecast, and is refitted on the outcomes that have matured."""
        terms = np.column_stack([self.alone, *columns])
        forecasts = self.alone.copy()
        for rows in np.array_split(np.arange(len(terms)), REFITS)[REFITS // 20 :]:
            known = self.is_scored & (self.ts_ns < self.ts_ns[rows[0]] - SECOND)
            gram = terms[known].T @ terms[known]
            gram += np.diag(0.01 * gram.diagonal() + 1e-9)
            missed = (self.moves - self.alone)[known]
            forecasts[rows] += terms[rows] @ np.linalg.solve(gram, terms[known].T @ missed)
        return self.gains(forecasts)


def against_own_mean(series, ts_ns, seconds):
    rates = 1 - np.exp(-np.diff(ts_ns) / SECOND / seconds)
    means = series.copy()
    for row, rate in enumerate(rates):
        means[row + 1] = means[row] + rate * (series[row] - means[row])
    return series - means


def shown(gains):
    return "{:+6.2f} ({:+6.2f})".format(*gains)


def with_a_leader(name):
    """The stamps of these venues are unproven, so this shows the wiring, and no result."""
    market = Market(name)
    leader = pq.read_table(files_of("btcperp_binance")[0])
    rows = np.array(leader["ts"].cast("int64")).searchsorted(market.ts_ns, "right") - 1
    mids = (leader["ask_px_00"].to_numpy() + leader["bid_px_00"].to_numpy())[rows.clip(0)] / 2
    terms = [against_own_mean(1e4 * np.log(mids), market.ts_ns, each) for each in (0.3, 3, 30)]
    ours = market.ours(binance_price=mids)
    print(f"{name} with Binance's mid: ours {shown(ours)}, ridge {shown(market.ridge(*terms))}")


def with_made_up_signals(name):
    """Four signals of noise, four random walks, and the coming move in thrice as much noise."""
    market = Market(name)
    random = np.random.default_rng(7)
    noise = random.normal(size=(5, len(market.moves)))
    white = market.ours(**{f"noise_{place}": 10.0**place * noise[place] for place in range(4)})
    walks = market.ours(**{f"walk_{place}": noise[place].cumsum() for place in range(4)})
    moves = np.where(market.is_scored, market.moves, 0)
    useful = moves + 3 * moves[market.is_scored].std() * noise[4]
    gains = (white, walks, market.ours(useful=1_000 * useful + 50_000), market.ridge(useful))
    print(f"{name:<18}", *map(shown, gains), sep="  ", flush=True)


if __name__ == "__main__":
    if not sys.argv[1:]:
        with_a_leader("btcperp_hyperliquid")
        with_a_leader("btcperp_kraken")
    print(
        " " * 18, *(f"{each:>15}" for each in ("noise", "walks", "useful", "its ridge")), sep="  "
    )
    for each in sys.argv[1:] or MARKETS:
        with_made_up_signals(each)
