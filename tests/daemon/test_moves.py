"""A symbol follows its books to another partition, and stray books never take it."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from replay.market.books import Books, concat
from streamer.errors import Fenced
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from tests.local import ask, live, local, swapping
from tests.markets import SECOND, assert_store_is_whole, ladder, market, stored

pytestmark = pytest.mark.slow
NOTHING = Books.empty()


@pytest.fixture(autouse=True)
def always_fresh(monkeypatch):
    """Replicas see each other's commits at once, so that no test waits."""
    for module in ("daemon", "moves", "siblings"):
        monkeypatch.setattr(f"streamer.daemon.{module}.FRESH_SECONDS", 0)


def settle(*replicas):
    for replica in replicas * 6:
        replica.settle()


def of(books, symbol):
    return books[books.symbol_id == books.symbols.index(symbol)]


def rejected(path):
    if not list(path.glob("rejects/*/*")):
        return []
    rows = stored(path, "rejects").select(["reason", "partition"]).to_pylist()
    return [tuple(row.values()) for row in rows]


def test_a_symbol_moves_once_the_backlog_on_its_old_partition_is_served(tmp_path):
    books = market(events=300)
    moving, staying = of(books, "A"), of(books, "B")
    with live(tmp_path) as run:
        run.serve(moving[:100], 0, written=1)
        run.release()
    with live(tmp_path) as run:
        run.serve(NOTHING, 0, written=1, lag=100)
        run.serve(concat([moving[200:], staying]), 1, written=20)
        run.settle()
        run.serve(moving[100:200], 0, written=19, lag=1)
        run.settle()
        assert max(row["seq"] for row in run.sent() if row["symbol"] == "A") == 199
        run.serve(NOTHING, 0, written=23)
        run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)
    assert len({row["stream"] for row in run.sent() if row["symbol"] == "A"}) == 1


@pytest.mark.parametrize("first_read", [0, 1])
def test_a_first_start_on_a_repartitioned_backlog_serves_it_in_order(first_read, tmp_path):
    books = market(("A",), 200)
    batches = [(books[:100], 0, 30), (books[100:], 1, 20)]
    with live(tmp_path) as run:
        run.partition(0), run.partition(1)
        for batch in (batches[first_read], batches[1 - first_read]):
            run.serve(*batch)
            run.settle()
        run.serve(NOTHING, 1, written=40)
        run.settle()
        run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)


def test_two_symbols_that_change_places_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.daemon.moving._MOST_ROWS", 50)
    books = market(events=200)
    with live(tmp_path) as run:
        run.serve(of(books, "A")[:100], 0)
        run.serve(of(books, "B")[:100], 1)
        run.serve(of(books, "A")[100:], 1, written=10, lag=1)
        run.serve(of(books, "B")[100:], 0, written=11, lag=1)
        assert run.partition(0).is_full and run.partition(1).is_full
        run.settle()
        run.serve(NOTHING, 1, written=14)
        run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)


def test_a_symbol_moves_between_replicas_and_its_waiting_books_outlive_a_crash(tmp_path):
    books = market(("A",), 200)
    with live(tmp_path) as old:
        old.serve(books[:100], 0, written=1)
        old.settle()
        with live(tmp_path) as new:
            new.serve(books[100:], 1, written=5)
            new.settle()
        old.serve(NOTHING, 0, written=8)
        old.settle()
        for _ in range(2):  # the first asks for the symbol, and is killed
            with live(tmp_path) as new:
                new.partition(1)
                new.settle()
            old.settle()
        assert not old.partition(0).served
    assert_store_is_whole(tmp_path, books)


def test_replicas_that_trade_symbols_do_not_fence_each_other(tmp_path):
    books = market(events=200)
    with live(tmp_path) as one, live(tmp_path) as two:
        one.serve(of(books, "A")[:100], 0)
        two.serve(of(books, "B")[:100], 1)
        settle(one, two)
        one.serve(of(books, "B")[100:], 0, written=10)
        two.serve(of(books, "A")[100:], 1, written=10)
        one.serve(NOTHING, 0, written=14)
        two.serve(NOTHING, 1, written=14)
        settle(one, two)
    assert_store_is_whole(tmp_path, books)


def test_a_replica_that_does_not_let_a_symbol_go_is_fenced(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.daemon.moves._HANDOVER_SECONDS", 0)
    books = market(("A",), 200)
    with live(tmp_path) as frozen:
        frozen.serve(books[:100], 0, written=8)
        frozen.settle()
        with live(tmp_path) as new:
            new.serve(books[100:], 1, written=5)
            new.settle()
        frozen.serve(books[100:150], 0, written=9)
        with pytest.raises(Fenced):
            frozen.settle()
    assert_store_is_whole(tmp_path, books)


def test_a_partition_that_falls_quiet_soon_commits_again_and_then_seldom(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: second)
    second = 0
    monkeypatch.setattr("streamer.daemon.committer.time", clock)
    committed = []
    with live(tmp_path) as run:
        run.serve(market(("A",), 20))
        run.settle()
        for second in range(80):
            if run.partition().commit(when_due=True):
                committed.append(second)
                run.daemon.wait_for_commit(run.partition())
    assert committed == [5, 10, 20, 40, 60]


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_a_first_start_on_a_backlog_that_was_repartitioned_twice(order, replicas, tmp_path):
    books = market(("A",), 300)
    with ExitStack() as stack:
        runs = [stack.enter_context(live(tmp_path)) for _ in range(replicas)]
        for number in range(3):
            runs[number % replicas].daemon.report_topics({"books": 3})
            runs[number % replicas].serve(NOTHING, number, lag=100)
        for number in order:
            run = runs[number % replicas]
            run.serve(books[100 * number :][:100], number, written=10 + 10 * number, lag=1)
            run.serve(NOTHING, number, written=60, lag=1)
            settle(*runs)
    assert_store_is_whole(tmp_path, books)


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


@pytest.mark.parametrize("ahead_seconds", [-50, 86_400, 10**9])
def test_stray_books_do_not_take_a_quiet_symbol(ahead_seconds, tmp_path):
    books = ladder(range(100, 160))
    strays = books[28:30]
    strays.ts_ns = strays.ts_ns + ahead_seconds * SECOND
    with live(tmp_path) as run:
        run.serve(books[:30], 0)
        run.serve(NOTHING, 0, written=500)
        run.serve(strays, 1, written=400)
        run.settle()
        run.serve(books[30:], 0, written=600)
        run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)
    assert rejected(tmp_path) == [("other_partition", 1)] * 2


def test_a_symbol_that_plausible_strays_took_comes_back_with_its_next_book(tmp_path):
    books = ladder(range(100, 160))
    with live(tmp_path) as run:
        run.serve(books[:30], 0)
        run.serve(NOTHING, 0, written=10)
        run.serve(books[40:42], 1, written=5)
        run.settle()
        run.serve(NOTHING, 1, written=30)
        run.serve(books[30:], 0, written=20)
        run.settle()
        run.release()
    assert sorted(stored(tmp_path, "journal")["ts"].cast("int64").to_pylist()) == list(books.ts_ns)


def test_a_copy_of_a_live_feed_on_another_partition_is_rejected(tmp_path):
    books = market(("A",), 100)
    with live(tmp_path) as run:
        run.serve(books[:50], 0)
        run.serve(books[50:70], 1, written=1)
        run.serve(books[50:], 0, written=5)
        run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)
    assert rejected(tmp_path) == [("other_partition", 1)] * 20


def test_a_second_producer_whose_clock_is_ahead_does_not_take_a_live_symbol(tmp_path):
    books = ladder(range(100, 200))
    with live(tmp_path) as run:
        for second in range(10):
            real = books[10 * second : 10 * second + 10]
            run.serve(real, 0, written=second)
            run.serve(replace(real, ts_ns=real.ts_ns + 600 * SECOND), 1, written=second)
            run.settle()
        run.release()
    assert_store_is_whole(tmp_path, books)
    assert set(rejected(tmp_path)) == {("other_partition", 1)}


def test_a_stray_book_in_a_backlog_does_not_cost_the_real_move_behind_it(tmp_path):
    books = ladder(range(100, 200))
    with live(tmp_path) as run:
        run.serve(books[:20], 0, written=0)
        run.serve(ladder([100], [10**6]), 1, written=1)
        run.serve(books[60:], 1, written=60)
        for start in (20, 30, 40, 50):
            run.serve(books[start : start + 10], 0, written=start, lag=1)
            run.settle()
        run.serve(NOTHING, 0, written=70)
        run.settle()
        run.release()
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


def test_books_that_wait_to_be_told_from_repeats_move_with_their_symbol(tmp_path):
    """The clock steps back just before the move, and few of the books have been sampled."""
    books = ladder(100 + np.arange(60), [*range(20), *np.arange(17.5, 57)])
    with live(tmp_path / "unmoved", sample="3") as run:
        run.serve(books)
        run.release()
    with live(tmp_path / "moved", sample="3") as run:
        run.serve(books[:20], 0, written=1)
        run.serve(books[20:22], 0, written=2)
        run.serve(books[22:], 1, written=20)
        run.serve(NOTHING, 0, written=30)
        settle(run)
        run.release()
    assert stored(tmp_path / "moved", "journal") == stored(tmp_path / "unmoved", "journal")
