"""A moment is served once, on real clocks, and the store has no part in that."""

import threading
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace as with_fields

import streamer
from replay.market.book_table import from_arrow
from replay.market.books import BID_PX, concat
from replay.pacing import restamped
from streamer.daemon.source import SourceBatch
from streamer.evaluation.comparison import compare
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from streamer.store.blobs import Folder
from streamer.store.state import Position, Provenance
from streamer.web.metrics import registry
from streamer.web.observer import Observer
from tests.daemon.test_commits import commits_held, tick_until
from tests.local import live, local, submit, swapping
from tests.markets import SECOND, assert_store_is_whole, cut, engine, ladder, market, stored
from tests.shared_data import data


def counts(daemon):
    return {reason: count for reason, count in daemon.meter.books.items() if count}


def mids(path):
    journal = stored(path, "journal")
    return (
        ((journal["ask_px_00"].to_numpy() + journal["bid_px_00"].to_numpy()) / 2).round().tolist()
    )


def in_whole_seconds(books):
    return replace(books, ts_ns=books.ts_ns // SECOND * SECOND)


@pytest.mark.slow
def test_a_topic_that_holds_some_of_the_replayed_history_adds_only_the_rest(tmp_path):
    books = market(events=400, trades=True)
    with local(tmp_path, adapt=False) as replay:
        replay.serve(books[:600])
    with live(tmp_path) as run:
        for batch in cut(books[200:], seed=0):
            run.serve(batch)
            run.settle()
        run.release()
    assert counts(run.daemon)["already_stored"] == 400
    assert len(stored(tmp_path, "trades")) == books.is_trade.sum()
    assert stored(tmp_path, "journal")["seq"].to_pylist() == 2 * list(range(400))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_batches_that_are_sent_again_are_stored_once_however_the_stream_is_cut(seed, tmp_path):
    random = np.random.default_rng(seed)
    books = market(events=300)
    batches = [books[start : start + 40] for start in range(0, len(books), 40)]
    stream = []
    for number, batch in enumerate(batches[:-1]):
        stream += [batch, batches[max(number - random.integers(2), 0)]][: random.integers(1, 3)]
    stream = concat([*stream, batches[-1]])
    with live(tmp_path) as run:
        for batch in cut(stream, seed, most=[3, 30, 100, 1000][seed]):
            run.serve(batch)
            if random.random() < 0.05:
                run.settle()
        run.release()
    assert counts(run.daemon) == {"served": 600, "already_stored": len(stream) - 600}
    assert_store_is_whole(tmp_path, books)


def test_a_restart_in_the_middle_of_an_overlap_changes_nothing(tmp_path):
    books = market(events=200)
    for part in (books[:300], books[100:102], books[102:200], books[200:]):
        with live(tmp_path) as run:
            run.serve(part)
            run.release()
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("overlap", [0, 1, 3, 25])
def test_a_second_file_with_whole_second_stamps_loses_and_doubles_nothing(overlap, tmp_path):
    books = in_whole_seconds(ladder(100 + np.arange(100), np.arange(100) / 10))
    with local(tmp_path, name="first") as replay:
        replay.serve(books[:55])
    with local(tmp_path, name="second") as replay:
        replay.serve(books[55 - overlap :])
    assert replay.daemon.meter.books["already_stored"] == overlap
    assert mids(tmp_path) == list(range(100, 200))


def test_a_book_that_returns_to_an_earlier_state_within_one_stamp_is_served(tmp_path):
    wanted = [100, 101, 102, 101, 102, 101, 103, 104]
    books = ladder(wanted, [0, 1, 1, 1, 1, 1, 1, 2])
    for part in (books[:3], books[3:5], books[5:]):
        with live(tmp_path) as run:
            run.serve(part)
            run.release()
    assert mids(tmp_path) == wanted


def test_identical_trades_are_all_stored_but_not_a_trade_that_is_sent_again(tmp_path):
    books = market(("A",), 100, trades=True)
    trades = np.flatnonzero(books.is_trade)
    rows = sorted([*range(len(books)), trades[3], trades[3]])
    rows.insert(rows.index(trades[20]), trades[5])
    with live(tmp_path) as run:
        for batch in cut(books[np.array(rows)], seed=0, most=5):
            run.serve(batch)
        run.release()
    assert len(stored(tmp_path, "trades")) == len(trades) + 2
    assert counts(run.daemon)["already_stored"] == 1


def test_history_that_is_published_with_new_stamps_is_served_again(tmp_path):
    books = market(("A",), 100)
    with local(tmp_path) as replay:
        replay.serve(books)
    with live(tmp_path) as run:
        for batch in restamped([books, books]):
            run.serve(batch)
        run.settle()
    assert counts(run.daemon) == {"served": 200}


@pytest.mark.parametrize("most", [1, 100])
def test_a_clock_that_steps_back_within_the_seam_is_served(most, tmp_path):
    wanted = [*range(100, 120), *range(130, 150)]
    books = ladder(wanted, [*range(20), *range(10, 30)])
    with live(tmp_path) as run:
        for batch in cut(books, seed=0, most=most):
            run.serve(batch)
        run.release()
    assert mids(tmp_path) == wanted
    assert stored(tmp_path, "journal")["run"].unique().to_pylist() == [0, 20]


def test_one_book_out_of_time_is_rejected_and_delays_no_other(tmp_path):
    books = ladder(100 + np.arange(30), [*range(12), -500, *range(13, 20), 10**6, *range(21, 30)])
    with live(tmp_path) as run:
        for row in range(30):
            run.serve(books[row : row + 1])
            if row in (13, 21):
                assert run.sent()[-1]["ts"] == books.ts_ns[row]
        run.release()
    assert counts(run.daemon) == {"served": 28, "time_backwards": 1, "time_jump": 1}


@pytest.mark.parametrize(
    "seconds", [(-500, 13, 14), (10**6, 13, 14), (2 * 10**6, 10**6, 14)], ids=str
)
def test_a_book_that_waited_for_the_next_one_is_rejected_with_its_own_message(seconds, tmp_path):
    books = ladder(100 + np.arange(15), [*range(12), *seconds])
    books.origin = np.arange(15)

    def message_at(offset):
        return Provenance("books", 0, offset, b"%d" % offset)

    with live(tmp_path) as run:
        for row in range(15):
            batch = SourceBatch(books[row : row + 1], message_at=message_at)
            run.partition(0).serve(batch, Position(row + 1))
            run.settle()
    wild = [b"%d" % row for row, second in enumerate(seconds, 12) if second != row]
    assert stored(tmp_path, "rejects")["value"].to_pylist() == wild


def test_a_backfill_adds_only_the_books_that_the_store_missed(tmp_path):
    books = ladder(100 + np.arange(100), 5 * np.arange(100))
    with local(tmp_path, name="live") as replay:
        replay.serve(concat([books[:40], books[60:90]]))
    with local(tmp_path, name="vendor") as replay:
        replay.serve(books[20:])
    assert sorted(mids(tmp_path)) == list(range(100, 200))


@pytest.mark.slow
@pytest.mark.parametrize(
    "inputs",
    [
        ["tue", "mon", "tue", "mon", "wed"],
        ["tue", "mon tue wed"],
        ["wed", "mon", "tue", "mon tue wed"],
    ],
)
def test_days_that_are_replayed_in_any_order_and_again_are_stored_once(inputs, tmp_path):
    days = {
        name: ladder(100 + 40 * day + np.arange(40), 86_400 * day + np.arange(40))
        for day, name in enumerate(["mon", "tue", "wed"])
    }
    for number, names in enumerate(inputs):
        with local(tmp_path, name=str(number), adapt=False) as replay:
            books = concat([days[name] for name in names.split()])
            replay.run(cut(books, number, most=30), None, lambda rows: None)
    assert sorted(mids(tmp_path)) == list(range(100, 220))


def test_a_replay_between_two_live_runs_hands_the_symbol_back(tmp_path):
    books = market(("A",), 300)
    for part, is_live in ((books[:100], True), (books[50:200], False), (books[150:], True)):
        with live(tmp_path) if is_live else local(tmp_path) as daemon:
            daemon.serve(part)
            if is_live:
                daemon.settle()
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("sample", ["5", "changed", "3s"])
def test_an_overlap_is_dropped_from_a_sampled_feed_too(sample, tmp_path):
    books = ladder(100 + np.arange(200) // 2)
    for name, parts in (("whole", [books]), ("parts", [books[:123], books[51:]])):
        for number, part in enumerate(parts):
            with local(tmp_path / name, name=str(number), sample=sample) as replay:
                replay.serve(part)
    assert stored(tmp_path / "parts", "journal") == stored(tmp_path / "whole", "journal")


def journal_after(books, path, most, **given):
    with live(path, **given) as run:
        for batch in cut(books, seed=0, most=most):
            run.serve(batch)
        run.release()
    return stored(path, "journal")


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize("sample", ["changed", "2", "1s"])
@pytest.mark.parametrize("again", [slice(4, 13), slice(9, 13), slice(2, 9)], ids=str)
def test_a_sampled_book_of_the_newest_stamp_is_served_after_a_stretch_that_is_sent_again(
    again, sample, most, tmp_path
):
    wanted = [*range(100, 110), 110, 111, 110, 113, *range(114, 120)]
    books = ladder(wanted, [*range(10), 10, 10, 10, 10, *range(11, 17)])
    resent = concat([books[:13], books[again], books[13:]])
    once = journal_after(books, tmp_path / "once", most, sample=sample)
    assert journal_after(resent, tmp_path / "twice", most, sample=sample) == once


@pytest.mark.parametrize("most", [1, 4, 100])
@pytest.mark.parametrize("sample", ["all", "3"])
@pytest.mark.parametrize("wild", [(10**6, 10**6 + 1), (-500, -499), (2.5, 10**6)], ids=str)
def test_books_that_were_rejected_for_their_time_are_not_served_when_sent_again(
    wild, sample, most, tmp_path
):
    books = ladder(
        100 + np.arange(30), [*range(6), wild[0], *range(7, 16), wild[1], *range(17, 30)]
    )
    resent = concat([books[:20], books[5:]])
    once = journal_after(books, tmp_path / "once", most, sample=sample)
    assert journal_after(resent, tmp_path / "twice", most, sample=sample) == once


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize("sample", ["all", "changed", "2s"])
@pytest.mark.parametrize("wild", [10**6, -500])
def test_a_stretch_that_opens_with_a_wild_stamp_loses_and_doubles_nothing(
    wild, sample, most, tmp_path
):
    books = ladder(100 + np.arange(40), [*range(14), wild, *range(15, 40)])
    resent = concat([books[:22], books[14:30], books[24:]])
    once = journal_after(books, tmp_path / "once", most, sample=sample)
    assert journal_after(resent, tmp_path / "twice", most, sample=sample) == once


def test_a_book_out_of_time_does_not_hide_a_repeat_later_in_its_batch(tmp_path):
    books = ladder(100 + np.arange(30), [*range(5), -500, *range(6, 30)])
    assert len(journal_after(concat([books[:20], books[10:]]), tmp_path, most=100)) == 29


def with_a_trade_after_each(books):
    trades = replace(books, levels=np.full_like(books.levels, np.nan))
    trades.trade = np.column_stack([books.levels[:, 0], np.ones((len(books), 2))])
    return concat([books, trades])[np.argsort(np.tile(np.arange(len(books)), 2), kind="stable")]


@pytest.mark.parametrize("most", [1, 5])
@pytest.mark.parametrize("sample", ["changed", "3", "1s"])
def test_trades_keep_their_place_among_sampled_books_after_a_step_back(sample, most, tmp_path):
    rows = with_a_trade_after_each(ladder(100 + np.arange(50), [*range(20), *np.arange(9.5, 39)]))
    journal_after(rows, tmp_path, most, sample=sample)
    wanted = engine(sample=sample).process(rows)[0].trades
    assert stored(tmp_path, "trades")["seq"].to_pylist() == wanted.seq.tolist()


def test_new_trades_do_not_wait_for_a_book_that_went_back(tmp_path):
    rows = with_a_trade_after_each(ladder(100 + np.arange(40)))
    stream = concat([rows[:40], ladder([300], [9.5]), rows[41::2]])
    journal_after(stream, tmp_path, most=1, sample="3")
    assert len(stored(tmp_path, "trades")) == 40


# Real clocks


def served_with_scores(books, path):
    """The number of runs, and for a replay of the books its predictions with their outcomes."""
    with local(path, adapt=False) as replay:
        replay.serve(books)
    return len(stored(path, "journal")["run"].unique()), streamer.joined_outcomes(path)


def r2_at_1s(outcomes):
    """Over all events, since jitter changes which of them are the last of their stamp."""
    moved = outcomes["move_bps_1s"].to_numpy()
    counted = np.isfinite(moved)
    error = moved - outcomes["expected_bps_1s"].to_numpy()
    return 1 - (error[counted] ** 2).sum() / (moved[counted] ** 2).sum()


@pytest.mark.slow
def test_jitter_on_a_real_market_costs_neither_predictions_nor_outcomes_nor_skill(tmp_path):
    books = from_arrow(pq.read_table(data("markets/books/cme_ESH4.parquet")))
    random = np.random.default_rng(0)
    _, clean = served_with_scores(books, tmp_path / "clean")
    two_gateways = random.integers(2, size=len(books)) * 10**6
    some_late = -random.integers(5 * 10**6, size=len(books)) * (random.random(len(books)) < 0.01)
    for name, off_ns in (("two gateways", two_gateways), ("some late", some_late)):
        runs, got = served_with_scores(replace(books, ts_ns=books.ts_ns + off_ns), tmp_path / name)
        figures = len(got) / len(books), r2_at_1s(got), r2_at_1s(clean)
        print(name, "predicted, R² at 1 s, and the clean feed's:", figures)
        assert runs == 1 and figures[0] >= 0.995 and figures[1] >= 0.9 * figures[2]
        assert (np.diff(got["ts"].cast("int64")) >= 0).all()
        assert len(got["move_bps_30s"].drop_null()) >= 0.995 * len(
            clean["move_bps_30s"].drop_null()
        )


def test_the_journal_keeps_each_books_own_stamp_and_replays_as_it_was_served(tmp_path):
    books = ladder([100, 101, 101, 101, 102, 103], [0, 2, 1.5, 1.75, 3, 2.5])
    journal = journal_after(books, tmp_path / "live", most=2)
    times = [
        (journal[name].cast("int64").to_numpy() - books.ts_ns[0]) / SECOND
        for name in ("ts", "own_ts")
    ]
    np.testing.assert_allclose(
        times, [[0, 2, 2, 2, 3, 3], [np.nan, np.nan, 1.5, 1.75, np.nan, 2.5]], atol=1e-3
    )
    with local(tmp_path / "again", adapt=False) as replay:
        replay.serve(concat(list(Recording.of([tmp_path / "live"], ReadingSettings()).books())))
    assert stored(tmp_path / "again", "journal") == journal


def test_a_failover_to_a_feed_that_is_behind_with_other_stamps_serves_at_most_one_book_twice(
    tmp_path,
):
    books = market(("A",), 1000)
    backup = replace(books, ts_ns=books.ts_ns + 50_000)
    journal = journal_after(concat([books[:600], backup[300:]]), tmp_path, most=50)
    assert 1000 <= len(journal) <= 1001 and not any(journal["run"].to_pylist())


def test_a_clock_that_ran_ahead_is_served_once_corrected_except_where_it_meets_served_time(
    tmp_path,
):
    seconds = [*range(100), *range(400, 500), *range(200, 600)]
    journal = journal_after(ladder(100 + np.arange(600), seconds), tmp_path, most=7)
    served = (journal["ts"].cast("int64").to_numpy() - journal["ts"][0].value) // SECOND
    assert served.tolist() == [*range(100), *range(400, 500), *range(200, 400), *range(500, 600)]


def test_a_backfill_is_served_into_a_store_whose_base_a_replay_trained(tmp_path):
    books = ladder(100 + np.arange(200) % 7)
    with local(tmp_path, name="first", adapt=False) as replay:
        replay.daemon.store.amend(lambda old: with_fields(old, base_input="first", base_rows=500))
        replay.serve(replace(books, ts_ns=books.ts_ns + 86_400 * SECOND))
    with local(tmp_path, name="backfill", adapt=False) as replay:
        replay.serve(books)
    assert counts(replay.daemon) == {"served": 200}


@pytest.mark.slow
def test_a_backfill_is_not_scored_and_every_reader_agrees(tmp_path):
    books = market(("A",), 900)
    books.ts_ns[:300] -= 86_400 * SECOND
    for name, rows in (
        ("backfilled", [books[300:700], books[:300], books[700:]]),
        ("plain", [books]),
    ):
        with local(tmp_path / name, adapt=False) as replay:
            replay.serve(concat(rows))
    scored = 400 + 200 - 2 * (9 + 10)
    outcomes = streamer.joined_outcomes(tmp_path / "backfilled")
    assert sum(outcomes["scored"].to_pylist()) == scored
    assert sum(stored(tmp_path / "backfilled", "outcomes")["scored"].to_pylist()) == scored
    for order in (["backfilled", "plain"], ["plain", "backfilled"]):
        assert compare([str(tmp_path / name) for name in order]).events == scored


def test_forget_lets_served_time_be_served_again(tmp_path):
    books = ladder(100 + np.arange(100))
    with live(tmp_path) as run:
        run.serve(books)
        submit(run.daemon, "forget")
        run.settle()
        run.serve(books)
    assert counts(run.daemon) == {"served": 200}


# The store has no part in it


def test_a_resend_while_the_store_hangs_is_dropped_and_nothing_waits(tmp_path):
    books = market(events=4500)  # 45 s
    with live(tmp_path) as run:
        run.serve(books[:8200])
        run.settle()
        with commits_held(run):
            run.partition().commit()
            run.serve(concat([books[200:8200], books[8200:]]))
            assert counts(run.daemon) == {"served": 9000, "already_stored": 8000}
            assert len(run.sent()) == 9000 - 2 * 9


def test_a_resend_is_dropped_although_the_journal_is_damaged(tmp_path):
    books = market(events=300)
    journal_after(books[:400], tmp_path, most=400)
    for file in tmp_path.glob("journal/*/*"):
        file.write_bytes(b"rot")
    with live(tmp_path) as run:
        run.serve(books)
        run.release()
    assert counts(run.daemon) == {"served": 200, "already_stored": 400}


@pytest.mark.slow
def test_the_serving_thread_never_touches_the_store_nor_waits_for_it(tmp_path, monkeypatch):
    """It claims, resends, commits, swaps, moves and releases, first freely and then with a hang."""
    books = market(events=3300)
    with local(tmp_path, adapt=False) as replay:
        replay.serve(books[:200])
    is_answering = threading.Event()
    is_answering.set()

    def guarded(operation):
        def call(*arguments):
            assert threading.current_thread() is not threading.main_thread()
            assert is_answering.wait(60)
            return operation(*arguments)

        return call

    with live(tmp_path, swapping(), adapt=False) as run, monkeypatch.context() as patch:
        daemon = run.daemon
        run.partition(0), run.partition(1)
        submit(daemon, "adapt", "nobody's")
        for name in ("get", "put", "list", "delete"):
            patch.setattr(Folder, name, guarded(getattr(Folder, name)))
        daemon.start_background()
        run.serve(books[:6200])  # its symbols come over from the replay
        tick_until(run, lambda: run.partition().events_served == 6000)
        threading.Thread(target=submit, args=(daemon, "adapt")).start()
        tick_until(run, lambda: daemon.meter.verdicts["operator", "swapped"])

        is_answering.clear()
        claim = daemon.begin_claim("kafka-books-2")
        daemon.begin_release("kafka-books-1")
        run.partition().committer.hurry()
        for batch in cut(books[6000:], seed=0):
            run.serve(batch)
            daemon.tick()
        assert run.sent()[-1]["seq"] == 3299 and not claim.done()
        is_answering.set()
        tick_until(run, lambda: claim.done() and len(daemon.partitions) == 1)
        run.release()
        daemon.stop_background()
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize("reason", ["already_stored", "repeat", "crossed"])
def test_a_symbol_whose_books_are_all_dropped_for_a_minute_is_flagged_with_the_reason(
    reason, tmp_path
):
    books = ladder(100 + np.arange(300))
    dropped = books[np.full(100, 199) if reason == "repeat" else np.arange(100)]
    dropped.levels[:, BID_PX] += reason == "crossed"

    def after(seconds, rows, lag=0):
        run.serve(rows, lag=lag)
        run.daemon.review(seconds)
        (symbol,) = Observer(run.daemon).status().symbols
        return symbol.flags, symbol.drop_reason

    with live(tmp_path) as run:
        after(1, books[:200])
        assert after(600, dropped[:10], lag=5) == ((), None)  # a backlog may hold a long resend
        for row in range(10, 15):
            assert after(10, dropped[row : row + 1]) == ((), None)
        assert after(10, dropped[15:16]) == (("all_dropped",), reason)
        assert "1 symbol has had all its books dropped" in Observer(run.daemon).status().summary
        flagged = {"flag": "all_dropped"}
        assert registry(run.daemon).get_sample_value("streamer_flagged_symbols", flagged) == 1
        assert after(1, books[200:201]) == ((), None)
