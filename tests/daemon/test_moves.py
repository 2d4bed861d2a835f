"""A symbol follows its books to another partition, and stray books never take it."""

from dataclasses import replace

import pytest

from replay.market.books import Books, concat
from streamer.errors import Fenced
from tests.local import ask, live, local, swapping
from tests.markets import SECOND, assert_store_is_whole, ladder, market, stored

pytestmark = pytest.mark.slow
NOTHING = Books.empty()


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
        with live(tmp_path) as new:
            new.partition(1)
            new.settle()
        with pytest.raises(Fenced):
            old.settle()
        old.daemon.drop(old.partition(0).name)
        assert not old.partition(0).served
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
