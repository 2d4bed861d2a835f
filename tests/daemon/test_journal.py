"""Which events an adapter learns from."""

import numpy as np
import pytest
from msgspec.structs import replace

from adapters.model import Span
from adapters.recipe import DEFAULT_SPEC
from adapters.spec import LabelRule, Spec
from replay.market.books import concat
from replay.market.hours import Market
from replay.pacing import restamped
from streamer.adapt import journal
from streamer.adapt.journal import Lookback, latest_days
from streamer.adapt.reservoir import STRETCH, Reservoir
from streamer.store.compaction import compact
from streamer.store.store import Store
from tests.local import live, local
from tests.markets import START, cut, ladder, market
from tests.stores.building import Writer, with_trades

MIDNIGHT = -START // 10**9 % 86_400  # a Wednesday's, in the seconds that `ladder` takes


def day(number, events, first_second=36_000, symbol="A"):
    return ladder(
        np.full(events, 100 + number),
        MIDNIGHT + 86_400 * number + first_second + np.arange(events),
        symbol,
    )


def learnt_from(path, parts, due_day=99, excluded=(), **settings):
    with local(path, adapt=False, **settings) as replay:
        for part in parts:
            replay.serve(part)
        replay.daemon.store.amend(lambda policy: replace(policy, excluded=excluded))
        due_ns = START + (MIDNIGHT + 86_400 * due_day) * 10**9
        lookback = Lookback("A", range(replay.partition.stored_events("A")), 2, due_ns)
        history = latest_days(replay.daemon.store, lookback, Spec())
    days, counts = np.unique(
        history.levels[:, [0, 2]].mean(axis=1).round() - 100, return_counts=True
    )
    return dict(zip(days.tolist(), counts.tolist(), strict=True)), int(history.fresh.sum())


def test_the_latest_two_days_and_what_came_after_the_firing(tmp_path):
    parts = [
        concat([day(0, 2000), day(1, 2000), day(1, 50, symbol="B")]),
        concat([day(5, 2000), day(6, 3)]),
    ]
    assert learnt_from(tmp_path, parts, due_day=6) == ({1: 2000, 5: 2000, 6: 3}, 3)


def test_thin_days_reach_further_back(tmp_path):
    assert learnt_from(tmp_path, [day(number, 900) for number in range(6)]) == (
        dict.fromkeys(range(2, 6), 900),
        4,
    )


def test_closed_hours_and_excluded_stretches_are_left_out(tmp_path):
    # From 10:00 in New York, Wednesday to Sunday.
    parts = [day(number, 4000, 15 * 3600) for number in range(5)]
    hours = Market("A*", "America/New_York", "09:30-11:00", "mon-fri")
    frozen = Span("A", int(parts[2].ts_ns[100]), int(parts[2].ts_ns[199]))
    assert learnt_from(tmp_path, parts, excluded=(frozen,), markets=[hours]) == (
        {1: 3600, 2: 3500},
        3,
    )


def test_a_day_that_was_published_twice_is_learnt_from_once(tmp_path):
    with live(tmp_path, adapt=False) as source:
        # The second has other books, from the first's 500th second on.
        for books in restamped([day(0, 2000), day(1, 2000, 36_500 - 86_400)]):
            source.serve(books)
        source.release()
        history = latest_days(source.daemon.store, Lookback("A", range(4000), 2, 2**62), Spec())
    assert np.bincount(history.mids.round().astype(int))[100:].tolist() == [2000, 501]


@pytest.mark.parametrize("in_one_commit", [False, True])
def test_two_books_stamped_ten_days_earlier_hide_none_of_the_history(in_one_commit, tmp_path):
    parts = [day(10, 5000), day(0, 2), day(10, 20, 41_000)]
    wanted = ({0: 2, 10: 5020}, 3)
    assert learnt_from(tmp_path, [concat(parts)] if in_one_commit else parts) == wanted


def test_a_backfill_takes_its_place_in_time_with_its_trades(tmp_path):
    rows = market(("A",), 5300, trades=True)
    older = np.arange(len(rows)) < np.flatnonzero(~rows.is_trade)[299] + 1
    rows.ts_ns[older] -= 3600 * 10**9
    histories = []
    for name, parts in (("in order", [rows]), ("backfill", [rows[~older], rows[older]])):
        with local(tmp_path / name, adapt=False) as replay:
            for part in parts:
                replay.serve(part)
            lookback = Lookback("A", range(5300), 1, 2**62)
            histories.append(latest_days(replay.daemon.store, lookback, DEFAULT_SPEC))
    in_order, backfilled = histories
    assert backfilled.ts_ns.tolist() == in_order.ts_ns.tolist() == list(rows.ts_ns[~rows.is_trade])
    assert backfilled.trades.before.tolist() == in_order.trades.before.tolist()
    assert backfilled.trades.values.tolist() == in_order.trades.values.tolist()


def test_the_latest_days_are_those_by_time_in_whatever_order_they_were_served(tmp_path):
    parts = [day(number, 2000) for number in (3, 4, 0, 2, 1)]
    assert learnt_from(tmp_path, parts) == ({3: 2000, 4: 2000}, 2)


def test_a_session_opens_a_run_however_short_the_break(tmp_path):
    hours = Market("A", "UTC", "10:00-10:30,10:31-12:00")
    assert learnt_from(tmp_path, [day(0, 4000)], markets=[hours]) == ({0: 3940}, 2)


def test_trades_come_with_the_events_that_they_precede_from_every_partition(tmp_path):
    rows = with_trades(("A",), 90)
    store = Store(tmp_path)
    writers = [Writer(store, name) for name in ("first", "second")]
    store.placements.amend(lambda _: {"A": ("first", "second", "first")})
    for stay, writer in enumerate([*writers, writers[0]]):
        for part in cut(rows[(rows.seq // 30).clip(max=2) == stay], stay, 20):
            writer.record(part)
        compact(store, writer.log, set())
    history = latest_days(store, Lookback("A", range(10, 90), 2, 2**62), DEFAULT_SPEC)
    wanted = rows[(rows.seq >= 10) & (rows.seq < 90)]
    trades = wanted[wanted.is_trade]
    assert history.ts_ns.tolist() == wanted.ts_ns[~wanted.is_trade].tolist()
    assert history.trades.before.tolist() == (trades.seq - 10).tolist()
    assert history.trades.values.tolist() == trades.trade.tolist()


@pytest.mark.slow
def test_a_long_journal_is_sampled_alike_however_it_was_written_and_keeps_its_newest_events(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(journal, "MAX_EVENTS", 4 * STRETCH)
    books = concat([day(0, 8 * STRETCH, 0), day(1, 2 * STRETCH, 0)])
    whole = learnt_from(tmp_path / "a", [books])
    in_parts = learnt_from(tmp_path / "b", cut(books, 0, 30_000))
    assert whole == in_parts and whole[0] == {0: 2 * STRETCH, 1: 2 * STRETCH}


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_does_not_depend_on_order_or_batching(seed):
    books = concat([day(0, 5 * STRETCH + 7, symbol=symbol) for symbol in "AB"])
    books.seq = np.tile(np.arange(5 * STRETCH + 7), 2)
    books.run = np.zeros_like(books.seq)
    taken = []
    for parts in ([books], cut(books, seed, 9000)[::-1]):
        sample = Reservoir(4 * STRETCH)
        for part in parts:
            sample.add(part)
        taken.append([(each.symbol, each.ts_ns.tolist()) for each in sample.histories(LabelRule())])
    assert taken[0] == taken[1]
    assert 3 * STRETCH <= sum(len(times) for _, times in taken[0]) <= 4 * STRETCH
