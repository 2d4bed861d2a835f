"""Several daemons of one group on one store."""

import json
import re
import signal

import pytest

from tests.markets import assert_store_is_whole, market
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow

SYMBOLS = ("A", "D")  # on different partitions of two


def own_symbols(daemon):
    return set(
        re.findall(
            r'^streamer_symbol_state.*symbol="(.)"', daemon.ask("/metrics")[1] or "", re.MULTILINE
        )
    )


def share_out(one, two):
    """Wait until each serves one symbol, and give that of the second."""

    def second_share():
        first, second = own_symbols(one), own_symbols(two)
        return len(first) == 1 and first ^ second == set(SYMBOLS) and second.pop()

    return one.wait_for(second_share)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_replica_joins_freezes_wakes_and_leaves(client, brokers, daemons):
    books = market(SYMBOLS, 8000)
    topics = Topics(brokers, 2)
    flags = [*topics.flags(client, commit_seconds=1, session_ms=2000), "--no-adapt"]
    one = daemons.start(*flags)
    topics.send(books[:12_000])
    one.wait_for_events(12_000)
    two = daemons.start(*flags)
    theirs = share_out(one, two)
    assert f'symbol="{theirs}"' not in one.get("/metrics")
    (verdict,) = json.loads(one.command("adapt", theirs, "--json").stdout)["verdicts"]
    assert verdict["outcome"] == "swapped"
    one.wait_for(lambda: one.symbols()[theirs]["model"] == verdict["model"])  # it caches commits

    topics.send(books[12_000:13_000])
    two.process.send_signal(signal.SIGSTOP)
    topics.send(books[13_000:14_000])
    one.wait_for(lambda: own_symbols(one) == set(SYMBOLS))
    one.wait_for_events(14_000)
    two.process.send_signal(signal.SIGCONT)
    topics.send(books[14_000:15_000])
    two.wait_for(lambda: two.output().count('"claimed"') > 1)
    share_out(one, two)

    one.stop()
    topics.send(books[15_000:])
    two.wait_for(lambda: topics.committed() == len(books))
    assert two.symbols()[theirs]["model"] == verdict["model"]
    two.stop()
    topics.assert_output_has(assert_store_is_whole(daemons.store, books))


def test_the_books_of_a_builder_move_with_their_full_depth(brokers, daemons):
    topics = Topics(brokers)

    def message(number, kind, bids):
        event = {
            "symbol": "A",
            "ts": 1_700_000_000 + number,
            "type": kind,
            "sequence": number,
            "bids": bids,
        }
        return json.dumps(event | {"asks": [[200, 1]] * (kind == "snapshot")}).encode()

    daemon = daemons.start(*topics.flags(session_ms=1500))
    topics.send_raw([message(0, "snapshot", [[100 - level, 1] for level in range(50)])])
    daemon.wait_for(lambda: topics.committed() == 1)
    daemon.kill()
    daemon = daemons.start(*topics.flags())
    topics.send_raw([message(level + 1, "update", [[100 - level, 0]]) for level in range(30)])
    daemon.wait_for_events(31)
    assert daemon.symbols()["A"]["prediction"]["bid"] == 70
    topics.send_raw([message(40, "update", [[70, 0]])])
    daemon.wait_for(lambda: daemon.symbols()["A"]["state"] == "no_book")
    daemon.stop()
