from collections import Counter

import numpy as np
import pytest

from replay.market.books import concat
from replay.market.sequencer import REASONS, Sampling, Sequencer
from tests.markets import PAUSE, SECOND, START, cut, ladder, market

YEAR = 365 * 86_400


def sequenced(batches, sample="all"):
    """The rows served with their run and `seq`, the reasons for dropped rows, and the rows held.

    A trade has no run, and the `seq` of the event that it precedes.
    """
    sequencer = Sequencer(PAUSE, Sampling.parse(sample))
    served, trades, reasons = [], [], {}
    for books in batches:
        result = sequencer.process(books)
        events = result.events
        if len(events):
            served += map(tuple, np.column_stack([events.origin, events.run, events.seq]).tolist())
        for row in range(len(result.trades)):
            trades.append((int(result.trades.origin[row]), None, int(result.trades.seq[row])))
        for row, code in enumerate(result.reasons):
            reasons[int(result.dropped.origin[row])] = REASONS[code]
    return served + trades, reasons, sorted(sequencer.held_origins())


def with_trades(books, trades):
    """The books with some rows turned into trades: {row: (price, size, side)}."""
    books.trade = np.full((len(books), 3), np.nan)
    for row, trade in trades.items():
        books.trade[row] = trade
        books.levels[row] = np.nan
    return books


def ticks(batches, period):
    """(second, mid, run, seq) of each event of a clock."""
    sequencer = Sequencer(PAUSE, Sampling.parse(period))
    events = concat([sequencer.process(books).events for books in batches])
    mids = (events.levels[:, 0] + events.levels[:, 2]) / 2
    rows = np.column_stack([(events.ts_ns - START) / SECOND, mids, events.run, events.seq])
    return list(map(tuple, rows.round(6).tolist()))


def at(*seconds):
    served, reasons, held = sequenced([ladder(100 + np.arange(len(seconds)), seconds)])
    return {row: run for row, run, _ in served}, reasons, held


@pytest.mark.parametrize(
    ("seconds", "runs", "reasons", "held"),
    [
        ((0,), {}, {}, [0]),
        ((0, 0, 0), {0: 0, 1: 0, 2: 0}, {}, []),
        ((0, 1800, 3601, 3602), {0: 0, 1: 0, 2: 2, 3: 2}, {}, []),
        ((0, 1, YEAR, 2), {0: 0, 1: 0, 3: 0}, {2: "time_jump"}, []),
        ((YEAR, 0, 1), {1: 0, 2: 0}, {0: "time_jump"}, []),
        ((0, 1, YEAR, 9000, 9001), {0: 0, 1: 0, 3: 2, 4: 2}, {2: "time_jump"}, []),
        ((10, 11, 5, 12), {0: 0, 1: 0, 3: 0}, {2: "time_backwards"}, []),
        ((10, 11, 5, 6), {0: 0, 1: 0, 2: 2, 3: 2}, {}, []),
        ((10, 11, 10, 10.5, 12), dict.fromkeys(range(5), 0), {}, []),
        ((10, 9.5, 11), {0: 0, 1: 0, 2: 0}, {}, []),
        ((10, 11, 9.9, 10.5), {0: 0, 1: 0, 3: 0}, {2: "time_backwards"}, []),
        ((10, 11, 5, 4.5), {0: 0, 1: 0, 2: 2, 3: 2}, {}, []),
        ((0, 9000, 18000), {0: 0, 1: 1}, {}, [2]),
    ],
)
def test_time(seconds, runs, reasons, held):
    assert at(*seconds) == (runs, reasons, held)


@pytest.mark.parametrize(
    ("columns", "value", "reason"),
    [
        (1, -1.0, "negative_size"),
        (39, np.inf, "not_finite"),
        (5, np.nan, "not_finite"),
        (38, 0.0, "bad_price"),
        (2, 200.0, "crossed"),
        (4, 50.0, "unordered"),
        ([4, 5], np.nan, "unordered"),
        ([column for column in range(40) if column % 4 < 2], np.nan, "empty_side"),
        (2, 100.01, None),
        (list(range(4, 40)), np.nan, None),
        (1, 0.0, None),
    ],
)
def test_a_faulty_book_is_dropped_and_breaks_no_run(columns, value, reason):
    books = ladder([100] * 4)
    books.levels[2, columns] = value
    served, reasons, _ = sequenced([books])
    assert reasons == ({2: reason} if reason else {})
    assert served[-1] == (3, 0, 2 if reason else 3)


def test_only_an_exact_repeat_is_dropped():
    assert sequenced([ladder([5, 5, 5, 5, 6], [0, 0, 1, 1, 1])])[1] == {1: "repeat", 3: "repeat"}


def test_a_known_loss_opens_a_run_even_if_its_first_book_is_faulty():
    books = ladder(100 + np.arange(5))
    books.after_loss, books.levels[2, 1] = np.arange(5) == 2, -1
    assert [run for _, run, _ in sequenced([books])[0]] == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("sample", "rows"), [("changed", [0, 2, 5]), ("3", [0, 3]), ("first:1000ms", [0, 3, 4])]
)
def test_sampling(sample, rows):
    books = ladder([5, 5, 6, 6, 6, 7], [0, 0.25, 0.5, 1.25, 3, 3.5])
    assert [row for row, _, _ in sequenced([books], sample)[0]] == rows


@pytest.mark.parametrize("seed", range(8))
def test_every_row_has_one_outcome_however_the_stream_is_cut(seed):
    random = np.random.default_rng(seed)
    books = market(("A", "B", "C"), 200, seed=seed, trades=True)
    books = concat([books[np.sort(random.integers(0, 600, 600))]])
    books.origin, books.after_loss = np.arange(600), random.random(600) < 0.02
    books.ts_ns += (random.random(600) < 0.1) * random.choice(
        [-(10**16), -(10**9), 10**12, 10**13, 10**18], 600
    )
    books.levels[random.random(600) < 0.05, 1] = -1
    sample = ("all", "changed", "2", "first:15ms")[seed % 4]
    served, reasons, held = sequenced([books], sample)
    assert sequenced(cut(books, seed, 9), sample) == (served, reasons, held)
    assert Counter([row for row, _, _ in served] + list(reasons) + held) == Counter(range(600))


def test_a_trade_gets_the_seq_of_the_next_event_even_if_it_is_late_or_has_a_twin():
    books = ladder(100 + np.arange(7), [0, 1, 2, 2, 2, -50, 3])
    with_trades(books, dict.fromkeys([0, 3, 4, 5], (100.0, 1.0, 1.0)))
    served, reasons, _ = sequenced([books])
    assert served == [
        (1, 0, 0),
        (2, 0, 1),
        (6, 0, 2),
        (0, None, 0),
        *[(row, None, 2) for row in (3, 4, 5)],
    ]
    assert reasons == {}


@pytest.mark.parametrize(
    ("trade", "reason"),
    [
        ((np.nan, 1, 1), "not_finite"),
        ((100, np.inf, 0), "not_finite"),
        ((0, 1, -1), "bad_price"),
        ((100, -1, 1), "negative_size"),
    ],
)
def test_a_faulty_trade_is_dropped_and_breaks_no_run(trade, reason):
    books = with_trades(ladder(100 + np.arange(4)), {2: trade})
    assert sequenced([books]) == ([(0, 0, 0), (1, 0, 1), (3, 0, 2)], {2: reason}, [])


def test_a_period_gives_the_book_that_stands_at_each_of_its_ends():
    books = ladder([10, 11, 12, 13, 14, 15], [1, 4, 5, 6, 21, 26])
    wanted = [(5, 12, 0, 0), (10, 13, 0, 1), (15, 13, 0, 2), (20, 13, 0, 3), (25, 14, 0, 4)]
    assert ticks([books], "5s") == wanted


def test_a_tick_comes_before_any_trade_of_a_later_time():
    books = with_trades(ladder([10, 11, 0, 12], [0.25, 0.5, 1.5, 2.5]), {2: (11, 1, 1)})
    assert sequenced([books], "1s")[0] == [(2, 0, 0), (3, 0, 1), (2, None, 1)]


def test_a_clock_ends_its_run_after_a_thousand_idle_periods():
    seconds = np.array([0.5, 1.5, 1001.25, 2002.5, 2003.5])
    events = ticks([ladder([10, 11, 12, 13, 14], seconds)], "1s")
    assert events[-2:] == [(1001, 11, 0, 1000), (2003, 13, 1001, 1001)]


@pytest.mark.parametrize("period", ["1ms", "7ms", "1s"])
def test_a_clock_does_not_depend_on_how_the_stream_is_cut(period):
    books = market(("A", "B"), 300, trades=True)
    books.ts_ns[400:] += 10**13
    assert ticks(cut(books, 0, 9), period) == ticks([books], period)
    assert sequenced(cut(books, 0, 9), period) == sequenced([books], period)


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("1000ms", "1s"),
        ("250ms", "250ms"),
        ("1", "all"),
        ("first:5000ms", "first:5s"),
        ("10", "10"),
    ],
)
def test_a_sampling_has_one_spelling(text, spelt):
    assert str(Sampling.parse(text)) == spelt
    assert Sampling.parse(spelt) == Sampling.parse(text)
