from collections import Counter

import numpy as np
import pytest

from replay.market.books import concat
from replay.market.sequencer import FATES, Sampling, Sequencer
from replay.market.slots import Slots
from tests.markets import PAUSE, cut, ladder, market

YEAR = 365 * 86_400


def sequenced(batches, sample="all"):
    """The rows served with their runs and `seq`s, the fates of the dropped rows, and the rows still held."""
    sequencer, served, fates = Sequencer(Slots(), PAUSE, Sampling.parse(sample)), [], {}
    for books in batches:
        result = sequencer.process(books)
        events, dropped, codes = result.events, result.dropped, result.fates
        served += zip(events.origin.tolist(), events.run.tolist(), events.seq.tolist(), strict=True)
        fates |= {int(dropped.origin[row]): FATES[code] for row, code in enumerate(codes)}
    return served, fates, sequencer.held.origin.tolist()


def at(*seconds):
    served, fates, held = sequenced([ladder(100 + np.arange(len(seconds)), seconds)])
    return {row: run for row, run, _ in served}, fates, held


@pytest.mark.parametrize(
    ("seconds", "runs", "fates", "held"),
    [
        ((0,), {}, {}, [0]),
        ((0, 0, 0), {0: 0, 1: 0, 2: 0}, {}, []),
        ((0, 1800, 3601, 3602), {0: 0, 1: 0, 2: 2, 3: 2}, {}, []),
        ((0, 1, YEAR, 2), {0: 0, 1: 0, 3: 0}, {2: "time_jump"}, []),
        ((YEAR, 0, 1), {1: 0, 2: 0}, {0: "time_jump"}, []),
        ((0, 1, YEAR, 9000, 9001), {0: 0, 1: 0, 3: 2, 4: 2}, {2: "time_jump"}, []),
        ((10, 11, 5, 12), {0: 0, 1: 0, 3: 0}, {2: "time_backwards"}, []),
        ((10, 11, 5, 6), {0: 0, 1: 0, 2: 2, 3: 2}, {}, []),
        ((0, 9000, 18000), {0: 0, 1: 1}, {}, [2]),
    ],
)
def test_time(seconds, runs, fates, held):
    assert at(*seconds) == (runs, fates, held)


@pytest.mark.parametrize(
    ("columns", "value", "fate"),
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
def test_a_faulty_book_is_dropped_and_breaks_no_run(columns, value, fate):
    books = ladder([100] * 4)
    books.levels[2, columns] = value
    served, fates, _ = sequenced([books])
    assert fates == ({2: fate} if fate else {})
    assert served[-1] == (3, 0, 2 if fate else 3)


def test_only_an_exact_repeat_is_dropped():
    assert sequenced([ladder([5, 5, 5, 5, 6], [0, 0, 1, 1, 1])])[1] == {1: "repeat", 3: "repeat"}


def test_a_known_loss_opens_a_run_even_if_its_first_book_is_faulty():
    books = ladder(100 + np.arange(5))
    books.after_loss, books.levels[2, 1] = np.arange(5) == 2, -1
    assert [run for _, run, _ in sequenced([books])[0]] == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("sample", "rows"), [("changed", [0, 2, 5]), ("3", [0, 3]), ("1000ms", [0, 3, 4])]
)
def test_sampling(sample, rows):
    books = ladder([5, 5, 6, 6, 6, 7], [0, 0.25, 0.5, 1.25, 3, 3.5])
    assert [row for row, _, _ in sequenced([books], sample)[0]] == rows


@pytest.mark.parametrize("seed", range(8))
def test_every_book_has_one_fate_however_the_stream_is_cut(seed):
    random, books = np.random.default_rng(seed), market(("A", "B", "C"), 200, seed=seed)
    books = concat([books[np.sort(random.integers(0, 600, 600))]])
    books.origin, books.after_loss = np.arange(600), random.random(600) < 0.02
    books.ts_ns += (random.random(600) < 0.1) * random.choice(
        [-(10**16), -(10**9), 10**12, 10**13, 10**18], 600
    )
    books.levels[random.random(600) < 0.05, 1] = -1
    sample = ("all", "changed", "2", "15ms")[seed % 4]
    served, fates, held = sequenced([books], sample)
    assert sequenced(cut(books, seed, 9), sample) == (served, fates, held)
    assert Counter([row for row, _, _ in served] + list(fates) + held) == Counter(range(600))
