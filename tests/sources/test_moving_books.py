"""A book that is built from updates moves with its symbol to another partition."""

import json
import random
from contextlib import contextmanager
from datetime import UTC
from types import SimpleNamespace

import numpy as np
import pytest

from replay.market.book_table import from_arrow
from replay.wire.decoder import Decoder
from streamer.daemon.source import Checkpoint
from streamer.sources.kafka.client import Fetched
from streamer.sources.kafka.cursor import Clients
from streamer.sources.kafka.feed import Feed
from tests.daemon.test_moves import NOTHING, always_fresh, rejected, settle  # noqa: F401
from tests.local import live
from tests.markets import SECOND, START, stored

pytestmark = pytest.mark.slow
KAFKA = SimpleNamespace(bounds=lambda partition: (0, 10**6), read_from=lambda *_: None)


def unnumbered(count):
    """A snapshot, then updates and trades. No `sequence` would show a wrong book."""
    draw = random.Random(0)
    sides = {"bids": range(100, 88, -1), "asks": range(101, 113)}
    events = [{"type": "snapshot"} | {side: [[at, 1] for at in sides[side]] for side in sides}]
    for size in range(2, count + 1):
        side = draw.choice(list(sides))
        update = {"type": "update", side: [[draw.choice(sides[side][:10]), size]]}
        events.append(update if size % 7 else {"type": "trade", "price": 100, "size": size})
    return [
        json.dumps({"symbol": "A", "ts": START + at * SECOND} | event).encode()
        for at, event in enumerate(events)
    ]


@contextmanager
def replica(path, *numbers):
    """A live daemon whose `put` puts messages on one of its partitions."""
    with live(path) as run:
        run.daemon.report_topics({"books": 2})
        clients = Clients(KAFKA, KAFKA, lambda topic: False)
        feeds = {
            f"kafka-books-{n}": Feed(run.partition(n), ("books", n), clients, run.daemon.meter, UTC)
            for n in numbers
        }
        run.checkpoint = lambda name: Checkpoint(feeds[name].decoder.dump())

        def put(values, number, written):
            feed = feeds[f"kafka-books-{number}"]
            first = feed.books.position.next_offset
            offsets = range(first, first + len(values))
            times = [1000 * written] * len(values)
            feed.books.add(Fetched(offsets, [b"A"] * len(values), values, times))
            feed.serve_next()

        run.put = put
        yield run


def assert_journal_has(path, messages):
    rows = Decoder().decode(messages).books
    journal = from_arrow(stored(path, "journal"))
    np.testing.assert_array_equal(journal.levels, rows.levels[~rows.is_trade])
    assert not journal.run.any()
    trades_seq = np.cumsum(~rows.is_trade)[rows.is_trade]
    assert stored(path, "trades")["seq"].to_pylist() == trades_seq.tolist()


def test_the_book_moves_there_and_back_and_waiting_updates_outlive_a_crash(tmp_path):
    messages = unnumbered(120)
    with replica(tmp_path, 0) as old:
        with replica(tmp_path, 1) as new:
            new.serve(NOTHING, 1, written=2)
            old.put(messages[:40], 0, written=1)
            settle(old, new)
            new.put(messages[40:60], 1, written=10)
            settle(old, new)
        with replica(tmp_path, 1) as new:
            old.serve(NOTHING, 0, written=14)
            settle(old, new)
            new.put(messages[60:80], 1, written=15)
            old.put(messages[80:], 0, written=20)
            new.serve(NOTHING, 1, written=24)
            settle(old, new)
    assert_journal_has(tmp_path, messages)
    assert rejected(tmp_path) == []


def test_a_first_start_may_read_the_updates_before_their_snapshot(tmp_path):
    messages = unnumbered(80)
    with replica(tmp_path, 0, 1) as run:
        run.put(messages[40:], 1, written=20)
        run.put(messages[:40], 0, written=10)
        run.serve(NOTHING, 0, written=30)
        settle(run)
    assert_journal_has(tmp_path, messages)


def test_stray_updates_are_kept_as_rejects_and_change_no_book(tmp_path):
    messages = unnumbered(150)
    with replica(tmp_path, 0, 1) as run:
        run.serve(NOTHING, 1, written=2)
        run.put(messages[:100], 0, written=1)
        settle(run)
        run.put(messages[1:90], 1, written=3)
        run.serve(NOTHING, 0, written=10)
        settle(run)
        run.put(messages[100:], 1, written=20)
        run.serve(NOTHING, 0, written=30)
        settle(run)
    assert_journal_has(tmp_path, messages)
    updates = {message for message in messages[1:90] if b"update" in message}
    assert updates <= set(stored(tmp_path, "rejects")["value"].to_pylist())
    assert rejected(tmp_path) == [("other_partition", 1)] * 89


@pytest.mark.parametrize("broken", [b'{"symbol": "A", "type": "update", "bids": 1}', b"{"])
def test_an_update_that_is_lost_during_the_move_makes_the_book_wait(broken, tmp_path):
    messages = unnumbered(60)
    with replica(tmp_path, 0, 1) as run:
        run.serve(NOTHING, 1, written=2)
        run.put(messages[:40], 0, written=1)
        settle(run)
        run.put([*messages[40:57], broken, *messages[58:]], 1, written=10)
        run.serve(NOTHING, 0, written=20)
        settle(run)
    assert_journal_has(tmp_path, messages[:57])
    assert rejected(tmp_path)[1:] == [("no_snapshot", 1)] * 2
