"""Floods of symbols, quiet ones, forgotten ones, and the `stream` of their predictions."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from replay.market.books import concat
from replay.market.hours import Market
from streamer import load_model
from streamer.store.snapshots import first_adapters, stored_symbols
from tests.local import ask, live, local, submit, swapping
from tests.markets import assert_store_is_whole, cut, ladder, market, stored

pytestmark = pytest.mark.slow
HOUR = 3600


def junk(count, books=1, prefix="junk"):
    """So many symbols, with too few books each to fill a window."""
    rows = ladder([100] * (count * books), np.arange(count * books) // count)
    rows.symbols = tuple(f"{prefix}{number}" for number in range(count))
    rows.symbol_id = (np.arange(len(rows)) % count).astype(np.int32)
    return rows


def bytes_of_next_commit(run, path, books):
    before = set(path.rglob("*"))
    run.serve(books)
    run.settle()
    new = set(path.rglob("*")) - before
    return sum(file.stat().st_size for file in new if file.parts[-3] in ("commits", "state"))


def test_junk_gives_way_to_real_symbols_and_does_not_swell_the_commits(tmp_path):
    real, late = market(("A",), 100), market(("B",), 100)
    with live(tmp_path, max_symbols=300) as run:
        usual = bytes_of_next_commit(run, tmp_path, real[:50])
        for wave in range(3):
            run.serve(junk(400, 1 + wave, f"wave{wave}-"))
            run.settle()
        for batch in cut(late, seed=0, most=2):
            run.serve(batch)
        run.settle()
        for start in range(50, 90, 5):
            bytes_of_next_commit(run, tmp_path, real[start : start + 5])
        assert bytes_of_next_commit(run, tmp_path, real[90:]) < 1.5 * usual
        assert len(run.partition().served) == len(run.daemon.store.placements.read()) == 300
        served = set(run.partition().served)
    assert [row["seq"] for row in run.sent() if row["symbol"] == "B"] == list(range(9, 100))
    with live(tmp_path, max_symbols=300) as run:
        assert run.partition().served == served


def test_junk_on_one_partition_makes_room_for_a_symbol_on_another(tmp_path):
    with live(tmp_path, max_symbols=50) as run:
        run.serve(junk(50), 0)
        run.serve(market(("A",), 20), 1)
        assert len(run.sent()) == 11


@pytest.mark.parametrize(("symbols", "most"), [(3, 2), (60, 50)])
def test_of_more_real_symbols_than_fit_as_many_as_fit_are_served(symbols, most, tmp_path):
    rows = junk(symbols, 14)
    with live(tmp_path, max_symbols=most) as run:
        for row in range(len(rows)):
            run.serve(rows[row : row + 1])
    assert len({row["symbol"] for row in run.sent()}) == most
    assert run.daemon.meter.books["too_many_symbols"] >= 12 * (symbols - most)


def test_quiet_symbols_cost_a_commit_nothing_and_go_on_after_a_restart(tmp_path):
    names = [f"S{number:02}" for number in range(60)]
    books = market(names, 60)
    own = [books[books.symbol_id == number] for number in range(60)]
    with live(tmp_path) as run:
        alone = bytes_of_next_commit(run, tmp_path, own[0][:30])
        bytes_of_next_commit(run, tmp_path, concat([each[:30] for each in own[1:]]))
        bytes_of_next_commit(run, tmp_path, own[0][30:40])
        assert bytes_of_next_commit(run, tmp_path, own[0][40:50]) < 1.5 * alone
    with live(tmp_path) as run:
        run.serve(concat([own[0][50:], *(each[30:] for each in own[1:])]))
        run.release()
    assert_store_is_whole(tmp_path, books)


def test_any_pattern_of_activity_and_restarts_keeps_every_symbols_state(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.store.attachments._MOST_IDLE", 1)
    monkeypatch.setattr("streamer.store.attachments._MOST_ATTACHMENTS", 3)
    random = np.random.default_rng(0)
    books = market([f"S{number:02}" for number in range(12)], 60)
    left = [cut(books[books.symbol_id == number], number, most=15) for number in range(12)]
    while any(left):
        with live(tmp_path) as run:
            for _ in range(random.integers(1, 12)):
                for batches in left:
                    if batches and random.random() < 0.2:
                        run.serve(batches.pop(0))
                run.settle()
    assert_store_is_whole(tmp_path, books)


def test_a_symbol_goes_dormant_over_several_sessions_then_makes_room_and_can_wake(tmp_path):
    gone, new = (ladder(range(100, 200), symbol=name) for name in ("gone", "new"))
    markets = [Market(hours="22:00-23:00")]  # the books begin at 22:13
    with local(tmp_path, dormant_hours=20, max_symbols=1, markets=markets, adapt=False) as replay:

        def quiet_hours():
            view = replay.daemon.views(everywhere=False)["replay"]
            return round(view.quiet_seconds[view.slot_of["gone"]] / HOUR)

        replay.serve(gone[:50])
        replay.daemon.review(12 * HOUR)
        replay.serve(new[:1])
        assert (quiet_hours(), replay.daemon.meter.books["too_many_symbols"]) == (12, 1)
        replay.daemon.review(12 * HOUR)
        replay.serve(new)
        assert quiet_hours() == 24
        replay.serve(gone[50:])
        assert quiet_hours() == 0
    assert_store_is_whole(tmp_path, concat([gone, new]))


def test_a_symbol_is_not_quiet_while_its_market_is_closed(tmp_path):
    with local(tmp_path, markets=[Market(hours="09:00-17:00")]) as replay:
        replay.serve(ladder(range(100, 120)))
        replay.daemon.review(HOUR)
        assert replay.daemon.views(everywhere=False)["replay"].quiet_seconds.tolist() == [0]


def test_a_forgotten_symbol_returns_with_nothing_but_its_next_seq(tmp_path):
    books = market(("A",), 3200)
    with local(tmp_path, swapping(), adapt=False) as replay:
        replay.serve(books[:3100])
        adapter = ask(replay, "adapt").model
        store = replay.daemon.store
        assert first_adapters(store) == {"A": (adapter, 3100)}
        store.amend(lambda policy: replace(policy, pinned=("A",)))
        assert ask(replay, "forget").outcome == "forgotten"
        assert (store.policy().pinned, first_adapters(store)) == ((), {})
        assert stored_symbols(store)["A"][:2] == (3100, 3100)
    with local(tmp_path, adapt=False) as replay:
        assert not replay.daemon.views(everywhere=True)["replay"].records
        replay.serve(books[3100:])
        assert "It has 100 events" in ask(replay, "adapt").reason
    later = stored(tmp_path, "predictions")[3100 - 9 :]
    assert later["seq"].to_pylist() == list(range(3109, 3200))
    assert later["model"].unique().to_pylist() == [load_model().id]


def test_a_stream_outlasts_a_crash_and_changes_when_seq_could_mean_another_event(tmp_path):
    books = market(("A",), 200)
    path = tmp_path / "store"

    def streams(rows, lost=False, forget=False, crash=False):
        with live(path) as run:
            run.serve(books[:0], lost=lost)
            if forget:
                submit(run.daemon, "forget")
                run.settle()
            run.serve(books[rows])
            if not crash:
                run.release()
        return {row["stream"] for row in run.sent()}

    first = streams(slice(0, 30), crash=True)
    assert streams(slice(0, 30)) == streams(slice(30, 60)) == first
    after_loss = streams(slice(70, 100), lost=True)
    after_forget = streams(slice(100, 130), forget=True)
    shutil.rmtree(path)
    anew = streams(slice(0, 30))
    assert len(first | after_loss | after_forget | anew) == 4
