"""Things that happen to real feeds, done to one symbol's rows between two times."""

from dataclasses import replace

import numpy as np

from replay.market.books import TRADE_PRICE

SECOND = 10**9
MINUTE = 60 * SECOND


def stub_bid(rows, during):
    """One bid is left, at a ten-thousandth of the price."""
    books = during & ~rows.is_trade
    rows.levels[books, 2] *= 1e-4
    rows.levels[books, 6::4] = rows.levels[books, 7::4] = np.nan
    return rows


def distant_bids(rows, during):
    rows.levels[during, 2::4] *= 0.92
    return rows


def distant_asks(rows, during):
    rows.levels[during, 0::4] *= 1.03
    return rows


def price_near_zero(rows, during):
    """Prices fall by a constant, so that a tick becomes a large share of them."""
    prices = rows.levels[during, ::2]
    fall = np.nanmin(prices) - np.nanmedian(prices[:, 0] - prices[:, 1])
    rows.levels[during, ::2] -= fall
    if rows.trade is not None:
        rows.trade[during, TRADE_PRICE] = np.maximum(rows.trade[during, TRADE_PRICE] - fall, 1e-6)
    return rows


def wrong_currency(rows, during):
    return _repriced(rows, during, np.full(during.sum(), 1e-3))


def storm(rows, during, times=100):
    """Each move of the mid is so many times as large. Afterwards the price jumps back."""
    mids = (rows.levels[during, 0] + rows.levels[during, 2]) / 2
    books = np.flatnonzero(~np.isnan(mids))
    standing = mids[books[np.maximum(books.searchsorted(np.arange(len(mids)), "right") - 1, 0)]]
    return _repriced(rows, during, (standing / standing[0]) ** (times - 1))


def gap(rows, during):
    return rows[~during]


def _repriced(rows, during, factors):
    rows.levels[during, ::2] *= factors[:, None]
    if rows.trade is not None:
        rows.trade[during, TRADE_PRICE] *= factors
    return rows


def disturbed(rows, upheaval, start_ns, end_ns):
    """A copy of the rows with one of the upheavals above."""
    trade = None if rows.trade is None else rows.trade.copy()
    copy = replace(rows, levels=rows.levels.copy(), trade=trade)
    return upheaval(copy, (start_ns <= rows.ts_ns) & (rows.ts_ns < end_ns))


def forecasts_of(engine, rows):
    """The time of each event, its expected moves (events, horizons) and its widths."""
    step, _ = engine.process(rows)
    expected, sigmas = np.split(step.forecasts[:, 3:].astype(np.float64), 2, axis=1)
    return step.events.ts_ns, expected, sigmas


def recovery(clean, got, end_ns, horizons):
    """How the `forecasts_of` a disturbed run compare with a clean one's, at these horizons.

    These are the largest forecast from ten seconds after the upheaval on, over the clean run's
    largest. Then, from five to fifteen minutes after it: the correlation of the forecasts, the
    ratio of their sizes, and that of the widths.
    """
    clean, got = ((ts_ns, *(x[:, horizons] for x in rest)) for ts_ns, *rest in (clean, got))
    largest = abs(got[1][got[0] >= end_ns + 10 * SECOND]).max(0) / abs(clean[1]).max(0)
    later = [
        (end_ns + 5 * MINUTE <= ts_ns) & (ts_ns < end_ns + 15 * MINUTE)
        for ts_ns in (clean[0], got[0])
    ]
    wanted, expected = clean[1][later[0]], got[1][later[1]]
    sizes = np.sqrt(np.mean(wanted**2, 0)), np.sqrt(np.mean(expected**2, 0))
    correlation = np.mean(wanted * expected, 0) / (sizes[0] * sizes[1])
    widths = np.mean(got[2][later[1]] / clean[2][later[0]], 0)
    return largest, correlation, sizes[1] / sizes[0], widths
