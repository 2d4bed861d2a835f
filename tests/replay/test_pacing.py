import numpy as np
import pytest

from replay import pacing
from replay.market.books import concat
from tests.markets import PAUSE, ladder


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-9


def test_books_come_at_their_pace_and_a_night_or_a_wild_time_takes_none(monkeypatch):
    monkeypatch.setattr(pacing, "time", clock := Clock())
    books = ladder(np.ones(7), [0, 2, 4, 10**8, 6, 50_000, 50_002])
    times = [
        clock.now - 1000
        for part in pacing.paced([books[:2], books[2:]], 2, PAUSE)
        for _ in range(len(part))
    ]
    assert times == pytest.approx([0, 1, 2, 2, 2, 2, 3], abs=1e-3)


def test_restamped_books_move_forward_and_keep_their_own_time():
    books = ladder(np.ones(6))
    stamped = concat(list(pacing.restamped([books[:3], books[3:3], books[3:]])))
    assert (np.diff(stamped.ts_ns) > 0).all() and stamped.ts_ns[0] > books.ts_ns[-1]
    assert stamped.source_ns.tolist() == books.ts_ns.tolist()
