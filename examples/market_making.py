"""A market maker in hftbacktest, with and without the forecast.

With it, the quotes are skewed by the expected move, lie as far apart as the forecast is uncertain,
and are pulled while its quality is not "ok".

    python market_making.py STORE CAPTURE...

STORE holds the forecasts that `streamer replay` made of the same captures of Binance's ETHUSD
perpetual. hftbacktest needs an older NumPy, so run this in an environment of its own.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import hftbacktest as hft
import numpy as np
import polars as pl
from hftbacktest.data.utils import binancefutures

HORIZON = "1s"
TICK = 0.01  # dollars
CONTRACT = 10.0  # dollars
HALF_SPREAD_BPS = 0.5  # without the forecast
HALF_SPREAD_SIGMAS = 1.0  # with it
INVENTORY_BPS = 0.2  # by which each contract held lowers both quotes
MOST_CONTRACTS = 5
REQUOTE_NS = 100_000_000
LATENCY_NS = 10_000_000  # of an order, and of its answer


def read_feed(captures):
    with tempfile.NamedTemporaryFile() as joined, contextlib.redirect_stdout(io.StringIO()):
        joined.writelines(Path(capture).read_bytes() for capture in captures)
        joined.flush()
        return binancefutures.convert(joined.name, base_latency=LATENCY_NS, buffer_size=10**7)


def read_forecasts(store, feed):
    """When each forecast could be known here, which is once all that it drew on had arrived.

    Then its skew and its half spread in basis points. The latter is NaN where we do not quote.
    """
    table = pl.read_parquet(f"{store}/predictions/**/*.parquet").sort("seq")
    feed = np.sort(feed, order="exch_ts")
    drawn_on = feed["exch_ts"].searchsorted(table["ts"].dt.epoch("ns").to_numpy(), "right")
    known_ns = np.maximum.accumulate(feed["local_ts"])[drawn_on - 1]
    is_ok = (table["quality"] == "ok").to_numpy()
    skew_bps = table[f"expected_bps_{HORIZON}"].to_numpy().astype(float)
    half_bps = HALF_SPREAD_SIGMAS * table[f"sigma_bps_{HORIZON}"].to_numpy().astype(float)
    return known_ns, skew_bps, np.where(is_ok, half_bps, np.nan)


def backtest(feed, known_ns, skew_bps, half_bps):
    """The number of fills, and the gain in basis points of a contract, before fees."""
    asset = hft.BacktestAsset().data(feed).inverse_asset(CONTRACT).tick_size(TICK).lot_size(1)
    asset.constant_order_latency(LATENCY_NS, LATENCY_NS).risk_adverse_queue_model()
    asset.no_partial_fill_exchange().trading_value_fee_model(0, 0)
    market = hft.HashMapMarketDepthBacktest([asset])
    while market.elapse(REQUOTE_NS) == 0:
        newest = known_ns.searchsorted(market.current_timestamp, "right") - 1
        if newest >= 0:
            quote(market, skew_bps[newest], half_bps[newest])
    depth = market.depth(0)
    mid = (depth.best_bid + depth.best_ask) / 2
    state = market.state_values(0)
    gain = -state.balance - state.position * CONTRACT / mid  # in ETH, as the contract is inverse
    return state.num_trades, 1e4 * gain * mid / CONTRACT


def quote(market, skew_bps, half_bps):
    """Keep one order on each side, around the fair price, or none without a half spread."""
    depth = market.depth(0)
    position = market.position(0)
    mid = (depth.best_bid_tick + depth.best_ask_tick) / 2
    fair = mid * (1 + (skew_bps - INVENTORY_BPS * position) / 1e4)
    half = mid * half_bps / 1e4
    wanted = {}  # the price in ticks, by side
    if position < MOST_CONTRACTS and np.isfinite(half):
        wanted[hft.BUY] = min(int(np.floor(fair - half)), depth.best_bid_tick)
    if position > -MOST_CONTRACTS and np.isfinite(half):
        wanted[hft.SELL] = max(int(np.ceil(fair + half)), depth.best_ask_tick)
    market.clear_inactive_orders(0)
    orders = market.orders(0).values()
    while orders.has_next():
        order = orders.get()
        if wanted.get(order.side) == order.price_tick:
            del wanted[order.side]
        elif order.cancellable:
            market.cancel(0, order.order_id, False)
    for side, price in wanted.items():
        submit = market.submit_buy_order if side == hft.BUY else market.submit_sell_order
        order_id = market.current_timestamp + (side == hft.BUY)
        submit(0, order_id, price * TICK, 1, hft.GTX, hft.LIMIT, False)


def main(store, *captures):
    feed = read_feed(captures)
    known_ns, *with_forecast = read_forecasts(store, feed)
    without = np.zeros(len(known_ns)), np.full(len(known_ns), HALF_SPREAD_BPS)
    for name, quotes in (("without", without), ("with", with_forecast)):
        fills, gain_bps = backtest(feed, known_ns, *quotes)
        print(f"{name} the forecast: {fills} fills, {gain_bps / max(fills, 1):+.2f} bps a fill")


if __name__ == "__main__":
    main(*sys.argv[1:])
