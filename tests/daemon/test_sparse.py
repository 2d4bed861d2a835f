"""Sparse and untidy feeds lose nothing, double nothing and stop no reader."""

import numpy as np
import pytest

from replay.market.books import ASK_PX, BID_PX, TRADE_PRICE, concat
from tests.daemon import sparse
from tests.local import live, local, submit
from tests.markets import cut, ladder, market, stored


@pytest.mark.parametrize("seed", [10, 14])
def test_whatever_happens_the_store_holds_what_an_unbroken_engine_gives(
    seed, tmp_path, monkeypatch
):
    sparse.make_small(monkeypatch)
    scenario = sparse.Scenario(tmp_path, seed)
    scenario.play(operations=40)
    for check in scenario.checks():
        check()


@pytest.mark.parametrize("sample", ["5", "changed", "first:3s", "3s"])
def test_a_sampled_day_before_the_stored_ones_is_served(sample, tmp_path):
    monday = ladder(100 + np.arange(100))
    tuesday = ladder(300 + np.arange(100), 86_400 + np.arange(100))
    with local(tmp_path / "alone", sample=sample, adapt=False) as replay:
        replay.serve(monday)
    for name, books in (("tuesday", tuesday), ("monday", monday)):
        with local(tmp_path / "both", name=name, sample=sample, adapt=False) as replay:
            replay.run(cut(books, seed=0, most=7), None, lambda rows: None)
    wanted = stored(tmp_path / "alone", "journal")["ts"]
    assert stored(tmp_path / "both", "journal")["ts"][-len(wanted) :].equals(wanted)


@pytest.mark.parametrize("most", [1, 100])
def test_faulty_trades_in_a_stretch_that_is_sent_again_double_no_sound_one(most, tmp_path):
    books = market(("A",), 100, trades=True)
    trades = books[books.is_trade]
    trades.trade[1::2, TRADE_PRICE] = 0
    with live(tmp_path) as run:
        for batch in cut(concat([trades, trades]), seed=0, most=most):
            run.serve(batch)
        run.release()
    assert len(stored(tmp_path, "trades")) == len(trades[::2])


@pytest.mark.parametrize("most", [1, 100])
def test_crossed_books_in_a_stretch_that_is_sent_again_double_no_sound_one(most, tmp_path):
    books = ladder(100 + np.arange(21))
    books.levels[1::2, BID_PX] = books.levels[1::2, ASK_PX] + 1
    with live(tmp_path) as run:
        for batch in cut(concat([books, books]), seed=0, most=most):
            run.serve(batch)
        run.release()
    assert len(stored(tmp_path, "journal")) == 11
    assert set(stored(tmp_path, "rejects")["reason"].to_pylist()) == {"crossed"}


@pytest.mark.parametrize("most", [1, 100])
def test_books_that_each_stood_for_many_ticks_are_not_served_again(most, tmp_path):
    books = ladder(100 + np.arange(12), 20 * np.arange(12))
    for name, rows in (("once", books), ("twice", concat([books[:10], books]))):
        with live(tmp_path / name, sample="1s") as run:
            for batch in cut(rows, seed=0, most=most):
                run.serve(batch)
            run.release()
    assert stored(tmp_path / "twice", "journal") == stored(tmp_path / "once", "journal")


def test_a_short_stretch_and_then_a_long_one_of_a_sampled_feed_are_both_dropped(tmp_path):
    books = ladder(100 + np.arange(30))
    with live(tmp_path, sample="3") as run:
        run.serve(concat([books[:16], books[14:16], books]))
        run.release()
    assert stored(tmp_path, "journal")["ts"].cast("int64").to_pylist() == list(books.ts_ns[::3])


@pytest.mark.parametrize("history", ["forgotten", "short runs"])
def test_a_symbol_with_a_history_keeps_its_seq_when_it_gives_way(history, tmp_path):
    run_number = np.arange(30) // 5 if history == "short runs" else 0
    books = ladder(100 + np.arange(30), np.arange(30) + 3_600 * run_number)
    crowded = {"max_symbols": 1, "silent_seconds": 1e-9}
    with live(tmp_path, **crowded) as run:
        run.serve(books[:15])
        if history == "forgotten":
            submit(run.daemon, "forget")
            run.settle()
        run.serve(books[15:20])
        run.serve(ladder([100], symbol="B"))
        assert run.partition().served == {"B"}
        run.release()
    with live(tmp_path, **crowded) as run:
        run.serve(books[20:])
        run.release()
    assert stored(tmp_path, "journal")["seq"].to_pylist() == list(range(30))


def test_a_symbol_that_comes_back_with_no_new_event_brings_its_newest_state(tmp_path, monkeypatch):
    sparse.make_small(monkeypatch)
    books = ladder(100 + np.arange(20), np.arange(20) + 3_600 * (np.arange(20) >= 10))
    for topic, rows in (("books", books[:10]), ("other", books[10:11]), ("books", books[11:])):
        with live(tmp_path, topics=(topic,)) as run:
            run.serve(rows)  # the one book on the other topic follows a pause, so it is held
            run.settle()
            run.release()
    assert stored(tmp_path, "journal")["ts"].cast("int64").to_pylist() == list(books.ts_ns)


@pytest.mark.parametrize("sample", ["3", "changed", "first:1s", "1s"])
def test_a_sampled_symbol_goes_on_after_its_clock_was_far_ahead(sample, tmp_path):
    seconds = [*range(20), 10**6, 10**6 + 0.5, *np.arange(18.5, 80)]
    books = ladder(100 + np.arange(len(seconds)), seconds)
    with live(tmp_path, sample=sample) as run:
        for batch in cut(books, seed=0, most=1):
            run.serve(batch)
    assert run.sent()[-1]["ts"] >= books.ts_ns[-3]
