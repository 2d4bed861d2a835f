"""Symbols that go quiet, for a minute or for good."""

from prometheus_client import generate_latest

from replay.market.hours import DAY_NS, Market
from streamer.daemon.activity import count_quiet
from streamer.daemon.status import Observer
from streamer.web.metrics import registry
from tests.local import local
from tests.markets import assert_store_is_whole, market

HOUR = 3600


def test_a_delisted_symbol_goes_dormant_over_several_sessions_and_wakes_with_its_next_event(
    tmp_path,
):
    books, markets = market(("gone", "new"), 100), [Market(hours="00:00-12:00")]
    gone, new = (books[books.symbol_id == number] for number in (0, 1))
    with local(tmp_path, dormant_hours=20, metric_symbols=1) as replay:
        observer, slots = Observer(replay.daemon), replay.partition.engine.slots

        def pass_a_day():
            for now_ns in (0, DAY_NS // 2):
                count_quiet(slots, markets, now_ns, 12 * HOUR)

        def shown():
            metrics, status = (
                generate_latest(registry(observer)).decode(),
                observer.status().symbols[0],
            )
            return (
                status.state,
                status.quiet_seconds,
                [name for name in books.symbols if f'"{name}"' in metrics],
            )

        replay.serve(gone[:50])
        count_quiet(slots, markets, 0, 0)
        pass_a_day()
        assert shown() == ("silent", 12 * HOUR, ["gone"])
        pass_a_day()
        replay.serve(new)
        assert shown() == ("dormant", 24 * HOUR, ["new"])
        replay.serve(gone[50:])
        assert shown() == ("live", 0, ["new"])
    assert_store_is_whole(tmp_path, books)
