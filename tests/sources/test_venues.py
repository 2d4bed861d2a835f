"""One table of what a live feed must get right, through ccxt's real class of each exchange.

The tests advance the clock, so that none waits for a timer.
"""

import threading
import time
from contextlib import ExitStack

import aiohttp
import numpy as np
import pytest
import structlog

from replay.market.books import Books, concat
from streamer import clock
from streamer.settings.sources import ExchangeSettings
from streamer.sources.exchange import connection, subscription, watch
from streamer.sources.exchange.subscription import Subscription
from tests.replay.recordings import names
from tests.sources import venues
from tests.sources.venue import COINS
from tests.sources.venues import VENUES

pytestmark = pytest.mark.slow
each_venue = pytest.mark.parametrize("venue", VENUES, indirect=True)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A URL that a class builds by itself fails here, before anything is sent."""
    request = aiohttp.ClientSession._request

    def checked(session, method, url, **options):
        assert str(url).partition("://")[2].startswith("127.0.0.1:"), url
        return request(session, method, url, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "_request", checked)
    monkeypatch.setattr(clock, "_ahead_seconds", clock._ahead_seconds)  # so that it is put back


@pytest.fixture
def venue(request):
    with request.param() as server:
        yield server


class Reader:
    """A subscription to some coins, and all the rows that it has given."""

    def __init__(self, venue, coins, symbol=None):
        self.venue = venue
        self.names = {coin: (symbol or venue.symbol).format(coin) for coin in coins}
        settings = {"symbols": list(self.names.values()), "exchange_options": venue.options()}
        self.feed = Subscription(ExchangeSettings(exchange=venue.name, **settings))
        self.rows = Books.empty()

    def until(self, condition, meanwhile=lambda: None):
        """Time flies while a symbol waits to be subscribed, and not while a socket is at work."""
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.feed.missing
            self.rows = concat([self.rows, self.feed.read(0.01)[0]])
            is_opening = any(each.is_opening for each in self.feed._connections)
            if not is_opening and not all(each.is_taken for each in self.feed._watches):
                clock.advance(0.25)
            meanwhile()

    def until_live(self):
        self.until(lambda: not self.feed.missing and self.venue.has(self.names))

    def until_subscribed_again(self, coin="ETH", times=2):
        self.until(lambda: self.venue.subscribed(coin) == times)
        self.until(lambda: not any(each.is_opening for each in self.feed._connections))
        self.until_live()

    def play(self, count, **faults):
        """Returns once the last of the books and trades has come."""
        played = self.venue.play(count, **faults)
        last_ns = played[-1].ms * 10**6
        kinds = [self.books, self.trades]
        self.until(lambda: all(last_ns in of(coin).ts_ns for coin in self.names for of in kinds))
        return played

    def books(self, coin="ETH"):
        return self.rows[self._own(coin) & ~self.rows.is_trade]

    def trades(self, coin="ETH"):
        return self.rows[self._own(coin) & self.rows.is_trade]

    def assert_books(self, *runs, coin="ETH"):
        """Each run is the moments from a subscription's snapshot on."""
        runs = [run[not self.venue.opens_with_a_row :] for run in runs]
        books = self.books(coin)
        assert books.ts_ns.tolist() == [at.ms * 10**6 for run in runs for at in run]
        wanted = [at.row(self.venue.depth) for run in runs for at in run]
        np.testing.assert_array_equal(books.levels, wanted)
        assert books.after_loss.tolist() == [at is run[0] for run in runs for at in run]

    def _own(self, coin):
        return np.array(names(self.rows), str) == self.names[coin]


@pytest.fixture
def read(venue):
    with ExitStack() as stack:

        def start(coins=("ETH", "BTC"), live=True, **options):
            reader = Reader(venue, coins, **options)
            stack.enter_context(reader.feed)
            if live:
                reader.until_live()
            return reader

        yield start
    assert [each for each in threading.enumerate() if each.name == "exchange"] == []


@each_venue
def test_books_are_the_markets_and_trades_are_new_and_have_the_aggressors_side(venue, read):
    reader = read()
    played = reader.play(40)
    for coin in reader.names:
        reader.assert_books(venue.market[:41], coin=coin)
        assert reader.trades(coin).trade.tolist() == [at.trade() for at in played]
    assert reader.feed.outage is None


@each_venue
def test_a_lost_update_gives_no_wrong_book_and_opens_a_run(venue, read):
    reader = read()
    reader.play(10)
    venue.play(2, lost=["ETH"])
    market = venue.market
    if venue.sends_whole_books:
        reader.play(5)
        reader.assert_books(market[:11] + market[12:18])
        return
    reader.until_subscribed_again()
    reader.play(5)
    reader.assert_books(market[:11], market[12:18])
    if venue.name != "coinbase":  # whose numbers do not tell which symbol lost an update
        reader.assert_books(market[:18], coin="BTC")
        assert venue.subscribed("BTC") == 1


@pytest.mark.parametrize("venue", [v for v in VENUES if not v.sends_whole_books], indirect=True)
def test_a_book_that_stays_crossed_is_fetched_anew_and_alone(venue, read):
    reader = read()
    reader.play(10)
    if venue.name == "kraken":  # whose checksum shows it at once
        venue.play(3, crossed=["ETH"])
    else:
        reader.play(3, crossed=["ETH"])
        clock.advance(connection.CROSSED_SECONDS)
    reader.until_subscribed_again()
    reader.play(5)
    reader.rows = reader.rows[~(reader.rows.levels[:, 2] > reader.rows.levels[:, 0])]
    reader.assert_books(venue.market[:11], venue.market[13:19])
    reader.assert_books(venue.market[:19], coin="BTC")
    assert venue.subscribed("BTC") == 1


@each_venue
@pytest.mark.parametrize("with_error", [False, True], ids=["silence", "error"])
def test_a_feed_that_stops_is_subscribed_again(venue, read, with_error):
    reader = read(["ETH"])
    reader.play(10)
    with structlog.testing.capture_logs() as logs:
        venue.fall_silent(with_error)
        venue.play(3)
        reader.until(lambda: not with_error or "closed for now" in str(logs))
    clock.advance(connection.AFTER_ERROR_SECONDS if with_error else watch.SILENCE_SECONDS)
    reader.until_subscribed_again()
    reader.play(5)
    reader.assert_books(venue.market[:11], venue.market[13:19])
    reader.until(lambda: len(venue.clients) == 1 + (venue.name == "binance"))


@each_venue
def test_after_a_rate_limit_nothing_is_asked_until_its_time_is_over(venue, read):
    reader = read(["ETH"])
    reader.play(1)
    venue.limited = ""
    venue.fall_silent()
    clock.advance(watch.SILENCE_SECONDS)
    assert_waits(reader)
    venue.limited = None
    clock.advance(10)
    reader.until_live()
    reader.play(1)


def assert_waits(reader):
    reader.until(lambda: "HTTP 429" in str(reader.feed.outage))
    reader.until(lambda: not reader.feed._connections)
    asked = len(reader.venue.requests)
    for _ in range(4):
        clock.advance(25)
        time.sleep(0.03)
    assert reader.venue.requests[asked:] == []
    assert not reader.feed._connections


@each_venue
def test_a_refused_symbol_is_named_with_the_cause_and_costs_no_other(venue, read):
    venue.refused = {"BTC"}
    reader = read(live=False)
    eth, btc = reader.names.values()

    def wait_out_the_error():
        venue.play()
        time.sleep(0.03)
        members = [m for each in reader.feed._connections for m in list(each._members.values())]
        if any(member.doubt for member in members):
            clock.advance(connection.AFTER_ERROR_SECONDS / 2)

    def is_settled():
        missing = reader.feed.missing
        return eth not in missing and "no market" in missing[btc][1] and len(reader.books())

    reader.until(is_settled, wait_out_the_error)
    assert reader.feed.outage is None
    venue.refused.clear()
    reader.until(lambda: not reader.feed.missing, wait_out_the_error)


@each_venue
def test_many_symbols_are_subscribed_in_batches(venue, read):
    read(COINS[:12]).play(1)
    assert len(venue.clients) == (4 if venue.name == "binance" else 2)
    batches = [len(coins) for kind, coins in venue.subscriptions if kind == "books"]
    assert batches == ([10, 2] if venue.in_batches else [1] * 12)


@pytest.mark.parametrize(
    ("venue", "path"),
    [(venues.Binance, "depth"), (venues.GateFutures, "order_book"), (venues.Bybit, "instruments")],
    indirect=["venue"],
)
def test_a_rate_limit_on_a_snapshot_or_on_the_markets_draws_no_retry(venue, read, path):
    venue.limited = path
    assert_waits(read(["ETH"], live=False))
    assert sum(path in request for request in venue.requests) == 1


@pytest.mark.parametrize("venue", [venues.GateFutures], indirect=True)
def test_each_failure_in_a_row_doubles_the_wait(venue, read):
    venue.limited, venue.status = "order_book", 503
    reader = read(["ETH"], live=False)
    began = clock.monotonic()
    reader.until(lambda: venue.subscribed("ETH") == 6)
    assert clock.monotonic() - began >= 0.5 + 1 + 2 + 4 + 8
    assert sum("order_book" in request for request in venue.requests) <= 6


@pytest.mark.parametrize("venue", [venues.Deribit], indirect=True)
def test_a_rate_limit_in_words_is_heeded_too(venue, read):
    venue.refused = {"ETH"}
    venue.error = lambda *_: {"error": {"code": 10028, "message": "too_many_requests"}}
    reader = read(["ETH"], live=False)
    reader.until(lambda: any(each.paused_until for each in reader.feed._connections))
    began = clock.monotonic()
    clock.advance(55)
    reader.until(lambda: venue.subscribed("ETH") == 2)
    assert clock.monotonic() - began >= 59


@pytest.mark.parametrize("venue", [venues.Coinbase], indirect=True)
def test_coinbases_trades_of_several_markets_in_one_message(venue, read):
    reader = read()
    later = venue.market[1:4]
    told = zip(later, ["ETH-USD", "BTC-USD", "ETH-USD"], strict=True)
    trades = [venue.trade(at, id)["events"][0]["trades"][0] for at, id in told]
    events = [{"type": "update", "trades": trades[::-1]}]
    venue.send({"channel": "market_trades", "events": events})
    reader.until(lambda: reader.rows.is_trade.sum() == 3)
    assert reader.trades().trade.tolist() == [later[0].trade(), later[2].trade()]
    assert reader.trades("BTC").trade.tolist() == [later[1].trade()]


@pytest.mark.parametrize("venue", [venues.Coinbase], indirect=True)
def test_a_market_that_is_answered_under_another_name(venue, read):
    reader = read(["ETH"], symbol="{}/USDC")
    played = reader.play(5)
    reader.assert_books(venue.market[:6])
    assert reader.trades().trade.tolist() == [at.trade() for at in played]
    assert reader.rows.symbols == ("ETH/USDC",)


@pytest.mark.parametrize("venue", [venues.Bybit], indirect=True)
def test_books_of_another_market_are_given_as_the_cause(venue, read):
    venue.opening = lambda kind, coin: [venue.book(venue.at, True, "BTCUSDT")]
    reader = read(["ETH"], live=False)
    reader.until(
        lambda: any("BTC/USDT" in (c.exchange.orderbooks) for c in reader.feed._connections)
    )
    clock.advance(connection.OPENING_SECONDS)
    reader.until(lambda: "answers with books of BTC/USDT" in reader.feed.outage[1])


@pytest.mark.parametrize("venue", [venues.Binance, venues.Okx], indirect=True)
def test_a_quiet_market_keeps_its_run_and_is_asked_ever_more_rarely(venue, read):
    reader = read(["ETH"])
    reader.play(3)
    clock.advance(watch.SILENCE_SECONDS)
    reader.until_subscribed_again()
    clock.advance(1.5 * watch.SILENCE_SECONDS)
    time.sleep(0.1)
    reader.play(3)
    reader.assert_books(venue.market[:7])
    assert venue.subscribed("ETH") == 2


@pytest.mark.parametrize("venue", [venues.Okx], indirect=True)
def test_symbols_that_fail_one_by_one_do_not_each_keep_a_connection(venue, read):
    reader = read(COINS[:8])
    for coin in COINS[:7]:
        times = venue.subscribed(coin)
        venue.play(2, lost=[coin])
        reader.until_subscribed_again(coin, times + 1)
    reader.play(1)
    reader.until(lambda: len(venue.clients) <= 1 + subscription.SPARE_CONNECTIONS)


@pytest.mark.parametrize("venue", [venues.Bybit], indirect=True)
def test_trades_that_name_the_makers_side_draw_a_warning(venue, read):
    turned = lambda at: at._replace(side=at.makers_side)  # noqa: E731
    venue.trade = lambda at, id: venues.Bybit.trade(turned(at), id)
    with structlog.testing.capture_logs() as logs:
        read(["ETH"]).play(60)
    assert sum("ETH/USDT name the maker's side" in each["event"] for each in logs) == 1
