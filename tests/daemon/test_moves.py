"""A symbol follows its books to another partition, and stray books never take it."""

import json
import random
from contextlib import ExitStack

import numpy as np
import pytest

from replay.market.book_table import from_arrow
from replay.market.books import concat
from replay.wire.decoder import Decoder
from streamer import clock
from streamer.errors import Fenced
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from streamer.web.observer import Observer
from tests.daemon.topic import ROUND_SECONDS, Topic, let_pass, rejected, replica
from tests.local import ask, live, local, swapping
from tests.markets import SECOND, START, assert_store_is_whole, ladder, market, stored

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("advance")]


@pytest.fixture(autouse=True)
def no_upkeep(monkeypatch):
    """It would compact the files of these many commits, while a test reads them."""
    monkeypatch.setattr("streamer.store.upkeep.Upkeep.work", lambda *_: None)


def of(books, symbol):
    return books[books.symbol_id == books.symbols.index(symbol)]


def flags(daemon):
    return {each.symbol: each.flags for each in Observer(daemon).status().symbols}


def test_a_symbol_moves_once_the_backlog_on_its_old_partition_is_served(tmp_path):
    books = market(events=300)
    moving, staying = of(books, "A"), of(books, "B")
    topic = Topic(2)
    topic.put(0, moving[:100], written=1)
    topic.put(0, moving[100:200], written=19)
    topic.put(1, staying[:100], written=2)
    topic.put(1, concat([moving[200:], staying[100:]]), written=20)
    topic.held_at[0] = 100
    with replica(tmp_path, topic) as one:
        let_pass(6, one)
        assert (one.newest_seq("A"), one.newest_seq("B")) == (99, 99)
        assert one.run.partition(1).position.next_offset == 100  # the rest waits in Kafka
        assert flags(one.daemon) == {"A": (), "B": ("blocked",)}
        assert Observer(one.daemon).status().partitions[1].blocked_by == "A"
        topic.held_at.clear()
        let_pass(2, one)
        assert flags(one.daemon) == {"A": (), "B": ()}
    assert_store_is_whole(tmp_path, books)
    assert len({row["stream"] for row in one.run.sent() if row["symbol"] == "A"}) == 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("had_caught_up", [False, True])
def test_a_new_symbol_is_served_within_five_seconds_although_another_partition_lags(
    had_caught_up, replicas, tmp_path
):
    books = market(events=100)
    topic = Topic(2)
    topic.put(0, of(books, "A"), written=1)
    topic.held_at[0] = 10
    with ExitStack() as stack:
        shares = [(0, 1)] if replicas == 1 else [(0,), (1,)]
        runs = [stack.enter_context(replica(tmp_path, topic, *share)) for share in shares]
        let_pass(had_caught_up, *runs)
        topic.put(1, of(books, "B"))
        let_pass(ROUND_SECONDS if had_caught_up else 4.2, *runs)
        assert runs[-1].newest_seq("B") == 99


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_a_first_start_on_a_backlog_that_was_repartitioned_twice(order, replicas, tmp_path):
    books = market(("A",), 300)
    topic = Topic(3)
    for number in range(3):
        topic.put(number, books[100 * number :][:100], written=10 + 10 * number)
        topic.held_at[number] = 0
    with ExitStack() as stack:
        shares = [order] if replicas == 1 else [(number,) for number in order]
        runs = [stack.enter_context(replica(tmp_path, topic, *share)) for share in shares]
        for number in order:
            del topic.held_at[number]
            let_pass(ROUND_SECONDS, *runs)
        let_pass(12, *runs)
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("apart", [0, 1])
def test_symbols_that_change_places_do_not_wait_for_each_other(apart, replicas, tmp_path):
    books = market(events=200)
    topic = Topic(2)
    topic.put(0, of(books, "A")[:100], written=1)
    topic.put(1, of(books, "B")[:100], written=1)
    topic.put(1, of(books, "A")[100:], written=10)
    topic.put(0, of(books, "B")[100:], written=10 + apart)
    with ExitStack() as stack:
        shares = [(0, 1)] if replicas == 1 else [(0,), (1,)]
        let_pass(10, *[stack.enter_context(replica(tmp_path, topic, *each)) for each in shares])
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("seed", range(4))
def test_however_often_a_backlog_was_repartitioned_each_book_is_served_once_in_order(
    seed, tmp_path
):
    draw = random.Random(seed)
    books = market(tuple("ABCD"), 120)
    topic = Topic(3)
    homes = [draw.sample(range(3), 3) for _ in books.symbols]
    for row, symbol in enumerate(books.symbol_id):
        topic.put(homes[symbol][row // 160], books[row : row + 1], written=row / 10)
    shares = draw.choice([[(0, 1, 2)], [(0,), (1, 2)], [(2,), (1,), (0,)]])
    for seconds in (draw.uniform(1, 6), 12):  # with a crash in between
        with ExitStack() as stack:
            runs = [stack.enter_context(replica(tmp_path, topic, *share)) for share in shares]
            let_pass(seconds, *runs)
    assert_store_is_whole(tmp_path, books)


def test_a_move_between_replicas_goes_on_after_a_crash_at_each_step(tmp_path):
    books = market(("A",), 200)
    topic = Topic(2)
    topic.put(0, books[:100], written=1)
    topic.put(0, [b"{"], written=9)
    topic.put(1, books[100:], written=5)
    with replica(tmp_path, topic, 0) as old:
        for _ in range(6):
            with replica(tmp_path, topic, 1) as new:
                let_pass(ROUND_SECONDS, new)
            let_pass(ROUND_SECONDS, old)
        assert not old.run.partition(0).served
    assert_store_is_whole(tmp_path, books)


def test_a_replica_that_does_not_let_a_symbol_go_is_fenced(tmp_path):
    books = market(("A",), 200)
    topic = Topic(2)
    topic.put(0, books[:100], written=1)
    topic.put(0, [b"{"], written=9)
    with replica(tmp_path, topic, 0) as frozen:
        let_pass(4, frozen)
        topic.put(1, books[100:], written=5)
        with replica(tmp_path, topic, 1) as new:
            let_pass(14, new)
            assert new.newest_seq("A") is None
            let_pass(3, new)
        with pytest.raises(Fenced):
            frozen.run.settle()
    assert_store_is_whole(tmp_path, books)


def test_a_partition_that_falls_quiet_soon_commits_again_and_then_seldom(tmp_path, advance):
    committed = []
    with live(tmp_path) as run:
        run.serve(market(("A",), 20))
        run.settle()
        for second in range(1, 80):
            advance(1 + 1e-5 * second)  # each a little longer, so that no time is a tie
            run.partition().tick()
            if run.partition().committer.writing:
                committed.append(second)
                run.daemon.wait_for_commit(run.partition())
    assert committed == [5, 10, 20, 40, 60]


def test_of_two_replicas_that_meet_a_new_symbol_only_one_stores_it(tmp_path):
    books = market(("A",), 100)
    with live(tmp_path) as one, live(tmp_path) as two:
        one.partition(0), two.partition(1)
        one.serve(books, 0)
        two.serve(books[:50], 1)
        one.settle()
        with pytest.raises(Fenced):
            two.settle()
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("ahead_seconds", [-50, -0.5, 86_400, 10**9])
def test_stray_books_do_not_take_a_quiet_symbol(ahead_seconds, tmp_path):
    books = ladder(range(100, 160))
    strays = books[28:30]
    strays.ts_ns = strays.ts_ns + int(ahead_seconds * SECOND)
    topic = Topic(2)
    with replica(tmp_path, topic) as one:
        for number, rows in ((0, books[:30]), (1, strays), (0, books[30:])):
            topic.put(number, rows)
            let_pass(5, one)
    assert_store_is_whole(tmp_path, books)
    assert rejected(tmp_path) == [("other_partition", 1)] * 2


def test_a_symbol_that_plausible_strays_took_comes_back_with_its_next_book(tmp_path):
    books = ladder(range(100, 160))
    topic = Topic(2)
    with replica(tmp_path, topic) as one:
        for number, rows in ((0, books[:30]), (1, books[40:42]), (0, books[30:])):
            topic.put(number, rows)
            let_pass(5, one)
    assert sorted(stored(tmp_path, "journal")["ts"].cast("int64").to_pylist()) == list(books.ts_ns)


@pytest.mark.parametrize(("ahead_seconds", "replicas"), [(-3, 1), (0, 2), (600, 1)])
def test_a_second_feed_neither_takes_a_live_symbol_nor_keeps_its_partition_waiting(
    ahead_seconds, replicas, tmp_path, advance
):
    first = ladder(range(100, 135))
    second = ladder(range(100, 160), ahead_seconds + np.arange(60))
    other = ladder(range(100, 160), symbol="B")
    topic = Topic(2)
    with ExitStack() as stack:
        shares = [(0, 1)] if replicas == 1 else [(0,), (1,)]
        runs = [stack.enter_context(replica(tmp_path, topic, *share)) for share in shares]
        let_pass(1, *runs)
        for row in range(60):  # a second each; the first feed dies after 35
            topic.put(0, first[row : row + 1])
            topic.put(1, concat([second[row : row + (row >= 3)], other[row : row + 1]]))
            let_pass(ROUND_SECONDS, *runs)
            advance(1 - ROUND_SECONDS)
            assert not 15 <= row < 35 or runs[-1].newest_seq("B") == row
    journal = from_arrow(stored(tmp_path, "journal"))
    own = journal[journal.symbol_id == 0]
    refused = len(rejected(tmp_path))
    assert set(rejected(tmp_path)) == {("other_partition", 1)} and 32 <= refused <= 32 + 19
    assert own.ts_ns.tolist() == [*first.ts_ns, *second.ts_ns[3 + refused :]]
    assert np.unique(own.run).tolist() == [0, 35]  # since books are missing in between


@pytest.mark.parametrize("stray_second", [-100, 10**6])
def test_a_stray_book_in_a_backlog_does_not_cost_the_real_move_behind_it(stray_second, tmp_path):
    books = ladder(range(100, 200))
    topic = Topic(2)
    for start in range(0, 60, 10):
        topic.put(0, books[start : start + 10], written=start)
    topic.put(1, ladder([100], [stray_second]), written=1)
    topic.put(1, books[60:], written=60)
    with replica(tmp_path, topic) as one:
        for held_at in range(20, 70, 10):
            topic.held_at[0] = held_at
            let_pass(1, one)
        let_pass(5, one)
    assert_store_is_whole(tmp_path, books)
    assert rejected(tmp_path) == [("other_partition", 1)]


def test_a_feed_that_fails_over_to_another_topic_keeps_its_adapter_and_doubles_nothing(tmp_path):
    books = market(("A",), 3300)
    with local(tmp_path, swapping(), adapt=False) as replay:
        replay.serve(books[:3100])
        adapter = ask(replay, "adapt").model
    for topic, part in (("books", books[3000:3200]), ("backup", books[3150:])):
        with live(tmp_path, topics=(topic,), adapt=False) as run:
            run.serve(part)
            run.settle()
            run.release()
        assert {row["model"] for row in run.sent()} == {adapter}
    journal = stored(tmp_path, "journal")
    assert journal["ts"].cast("int64").to_pylist() == list(books.ts_ns)
    assert journal["run"].unique().to_pylist() == [0, 3200]


def test_a_store_as_input_keeps_the_order_of_one_stamp_across_moves(tmp_path):
    wanted = [100, 101, 102, 103, 104, 105, 103, 106, 107]
    books = ladder(wanted, [0, 1, 2, 2, 2, 2, 2, 2, 3])
    for topic, rows in (("books", books[:4]), ("other", books[4:7]), ("books", books[7:])):
        with live(tmp_path, topics=(topic,)) as run:
            run.serve(rows)
            run.settle()
            run.release()
    read = concat(list(Recording.of([tmp_path], ReadingSettings()).books()))
    np.testing.assert_array_equal(read.levels, books.levels)


def test_the_sampling_and_the_time_served_move_with_their_symbol(tmp_path):
    """The clock steps back just before the move, and few of the books have been sampled."""
    books = ladder(100 + np.arange(60), [*range(20), *np.arange(17.5, 57)])
    for name, homes in (("unmoved", (0, 0)), ("moved", (0, 1))):
        topic = Topic(2)
        topic.put(homes[0], books[:22], written=1)
        topic.put(homes[1], books[22:], written=20)
        with replica(tmp_path / name, topic, sample="3") as one:
            let_pass(6, one)
    assert stored(tmp_path / "moved", "journal") == stored(tmp_path / "unmoved", "journal")


# A book that is built from updates moves with its symbol.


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


def assert_journal_has(path, messages):
    rows = Decoder().decode(messages).books
    journal = from_arrow(stored(path, "journal"))
    np.testing.assert_array_equal(journal.levels, rows.levels[~rows.is_trade])
    assert not journal.run.any()
    trades_seq = np.cumsum(~rows.is_trade)[rows.is_trade]
    assert stored(path, "trades")["seq"].to_pylist() == trades_seq.tolist()


def test_the_book_moves_there_and_back_across_a_crash(tmp_path):
    messages = unnumbered(120)
    topic = Topic(2)
    with replica(tmp_path, topic, 0) as old:
        with replica(tmp_path, topic, 1) as new:
            topic.put(0, messages[:40])
            let_pass(2, old, new)
            topic.put(1, messages[40:60])
            let_pass(1, old, new)
        with replica(tmp_path, topic, 1) as new:
            let_pass(6, old, new)
            topic.put(1, messages[60:80])
            let_pass(1, old, new)
            topic.put(0, messages[80:])
            let_pass(7, old, new)
    assert_journal_has(tmp_path, messages)
    assert rejected(tmp_path) == []


def test_a_first_start_may_fetch_the_updates_before_their_snapshot(tmp_path):
    messages = unnumbered(80)
    topic = Topic(2)
    topic.put(0, messages[:40], written=10)
    topic.put(1, messages[40:], written=20)
    with replica(tmp_path, topic, 1, 0) as one:
        let_pass(6, one)
    assert_journal_has(tmp_path, messages)


def test_stray_updates_are_kept_as_rejects_and_change_no_book(tmp_path):
    messages = unnumbered(150)
    topic = Topic(2)
    with replica(tmp_path, topic) as one:
        for number, values in ((0, messages[:100]), (1, messages[1:90]), (1, messages[100:])):
            topic.put(number, values)
            let_pass(5, one)
    assert_journal_has(tmp_path, messages)
    assert sorted(stored(tmp_path, "rejects")["value"].to_pylist()) == sorted(messages[1:90])
    assert rejected(tmp_path) == [("other_partition", 1)] * 89


@pytest.mark.parametrize(
    ("broken", "at"),
    [(b"{", 57), *((b'{"symbol": "A", "type": "update", "bids": 1}', at) for at in (57, 40))],
)
def test_an_update_that_is_lost_during_the_move_makes_the_book_wait(broken, at, tmp_path):
    messages = unnumbered(60)
    topic = Topic(2)
    updates = [message for message in messages[at + 1 :] if b"update" in message]
    with replica(tmp_path, topic) as one:
        for number, values in ((0, messages[:40]), (1, [*messages[40:at], broken, *updates])):
            topic.put(number, values)
            let_pass(5, one)
    assert_journal_has(tmp_path, messages[:at])
    assert rejected(tmp_path)[1:] == [("no_snapshot", 1)] * len(updates)


def test_after_a_move_even_a_quiet_partition_of_another_replica_commits_often_for_a_while(tmp_path):
    books = market(("A",), 200)
    topic = Topic(3)
    topic.put(0, books[:100], written=1)
    with replica(tmp_path, topic, 0, 1) as one, replica(tmp_path, topic, 2) as other:

        def is_due_after_a_second():
            quiet = other.run.partition(2)
            clock.advance(1.1)
            return quiet.committer.is_due(quiet.position, heartbeat_seconds=20)

        let_pass(ROUND_SECONDS, one, other)
        assert not is_due_after_a_second()
        topic.put(1, books[100:])
        let_pass(6, one, other)
        assert one.daemon.store.placements.read()["A"][-1].endswith("1")
        assert is_due_after_a_second()
        clock.advance(20)
        let_pass(ROUND_SECONDS, one, other)
        assert not is_due_after_a_second()
