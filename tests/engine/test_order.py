"""The three rules of a symbol's order, held against a plain statement of them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import streamer
from replay.market import repeats
from replay.market.books import NO_TIME, concat
from replay.market.sequencer import REASONS, Sampling, Sequencer
from streamer.engine import records
from tests.markets import PAUSE, SECOND, START, cut, engine, ladder, market

MINUTE = 60 * SECOND


class Past:
    """Rules 2 and 3 for one symbol's books, or for its trades, in plain lists."""

    def __init__(self):
        self.spans = []  # the last is the one that the last row extended
        self.rows = []  # (stamp, content) of all that were served
        self.has_break = False
        self.is_dropping = False
        self.matched = []

    def drops(self, stamp, content):
        self.is_dropping = self._is_repeat(stamp, content)
        if not (self.is_dropping and stamp == self.rows[-1][0]):
            self.matched = []
        return self.is_dropping

    def _is_repeat(self, stamp, content):
        if not self.rows:
            return False
        first, last = self.spans[-1]
        if not first <= stamp <= last:
            return any(first <= stamp <= last for first, last in self.spans)
        seam = self.rows[-64:]
        newest = seam[-1][0]
        may_have_left = len(self.rows) > 64 and stamp <= min(seam)[0]
        if stamp != newest:
            is_catching_up = self.is_dropping and stamp < newest
            return may_have_left or is_catching_up or (stamp, content) in seam
        if not self.is_dropping:
            return False
        if seam.count((stamp, content)) > self.matched.count(content):
            self.matched.append(content)
            return True
        return self.is_dropping and may_have_left and len(self.matched) < 64

    def serve(self, stamp, content):
        if self.rows and not self.has_break and self._is_near(stamp):
            self.spans[-1] = (min(self.spans[-1][0], stamp), max(self.spans[-1][1], stamp))
        else:
            self.spans = [*self._at_most(255, sorted(self.spans, key=min)), (stamp, stamp)]
        self.rows.append((stamp, content))
        self.has_break = False

    def _is_near(self, stamp):
        first, last = self.spans[-1]
        return min(first, self.rows[-1][0] - SECOND) <= stamp <= last + MINUTE

    @staticmethod
    def _at_most(count, spans):
        if len(spans) <= count:
            return spans
        at = np.argmin([later[0] - earlier[1] for earlier, later in pairwise(spans)])
        return [*spans[:at], (spans[at][0], max(spans[at][1], spans[at + 1][1])), *spans[at + 2 :]]


def by_the_rules(rows):
    """For each (stamp, content, is a trade, after a loss): its time as an event, or its reason."""
    pasts = {False: Past(), True: Past()}
    outcomes = ["held"] * len(rows)
    clock = last_book = held = None

    def goes_on(earlier, stamp):
        return earlier is not None and earlier - SECOND <= stamp <= earlier + PAUSE

    for number, (stamp, content, is_trade, after_loss) in enumerate(rows):
        is_dropped = pasts[is_trade].drops(stamp, content)
        if after_loss and not is_dropped:
            pasts[False].has_break = pasts[True].has_break = True
        if held is not None and not is_trade:
            held_stamp, held_content, *_ = rows[held]
            if (stamp, content) == (held_stamp, held_content):
                outcomes[number] = "repeat"
                continue
            is_behind = clock is not None and held_stamp < clock
            follows = stamp >= held_stamp - PAUSE
            if is_behind:
                follows = stamp < clock and goes_on(held_stamp, stamp)
            if follows and not is_dropped and not goes_on(clock, stamp):
                pasts[False].serve(held_stamp, held_content)
                outcomes[held] = clock = held_stamp
                last_book = (held_stamp, held_content)
            else:
                outcomes[held] = "time_backwards" if is_behind else "time_jump"
            held = None
        if is_dropped:
            outcomes[number] = "already_stored"
        elif is_trade:
            pasts[True].serve(stamp, content)
            outcomes[number] = stamp
        elif goes_on(clock, stamp):
            pasts[False].serve(stamp, content)
            clock = max(clock, stamp)
            outcomes[number] = "repeat" if (stamp, content) == last_book else clock
            last_book = (stamp, content)
        else:
            held = number
    return outcomes


def untidy(random, count):
    """Rows of a feed with coarse stamps, jitter, pauses, resends, backfills and wild stamps."""
    rows = []
    now = START
    step = random.choice([10**6, SECOND, 2 * MINUTE])
    tie = random.choice([0.1, 0.6, 0.99])
    while len(rows) < count:
        happens = random.random()
        if happens < 0.01 and rows:
            start = max(len(rows) - random.choice([2, 20, 200]), 0)
            late = random.choice([0, 0, 50_000])
            rows += [(stamp + late, *rest) for stamp, *rest in rows[start:][: random.integers(300)]]
        elif happens < 0.02:
            now += random.choice([-86_400, -70, -3, 3, 70, 86_400]) * SECOND
        now += step * (random.random() > tie)
        off = random.choice(
            [0, -(10**6), -SECOND, -(10**14), 10**15], p=[0.9, 0.07, 0.01, 0.01, 0.01]
        )
        rows.append(
            (now + off, random.integers(100, 104), random.random() < 0.3, random.random() < 0.005)
        )
    return rows


def as_books(rows):
    stamps, contents, is_trade, after_loss = map(np.array, zip(*rows, strict=True))
    books = replace(ladder(contents), ts_ns=stamps, after_loss=after_loss)
    books.trade = np.where(is_trade[:, None], books.levels[:, :3] * [1, 1, 0], np.nan)
    books.levels[is_trade] = np.nan
    return books


def outcomes_of(batches, count):
    sequencer = Sequencer(PAUSE, Sampling(), serves_once=True)
    outcomes = ["held"] * count
    for batch in batches:
        result = sequencer.process(batch)
        for served in filter(len, (result.events, result.trades)):
            for origin, ts_ns in zip(served.origin, served.ts_ns, strict=True):
                outcomes[origin] = ts_ns
        for row, reason in enumerate(result.reasons):
            outcomes[result.dropped.origin[row]] = REASONS[reason]
    return outcomes, sequencer


@pytest.mark.parametrize("seed", range(40))
def test_the_sequencer_keeps_the_rules_however_the_stream_is_cut(seed):
    random = np.random.default_rng(seed)
    rows = untidy(random, 1500)
    outcomes, _ = outcomes_of(cut(as_books(rows), seed, random.choice([5, 2000])), len(rows))
    assert outcomes == by_the_rules(rows)


@pytest.mark.parametrize("seed", range(20))
def test_resends_change_nothing_whatever_the_stamps(seed):
    """Each resend reaches back past the newest stamp, and up to the newest row."""
    random = np.random.default_rng(seed)
    per_stamp = random.choice([1, 5, 40, 150])
    stamps = START + np.arange(1200) // per_stamp * random.choice([10**6, SECOND, 2 * MINUTE])
    is_trade = seed % 2 == 1
    contents = (
        random.integers(100, 103, 1200) if is_trade and per_stamp < 64 else 100 + np.arange(1200)
    )
    rows = [
        (stamp, content, is_trade, False) for stamp, content in zip(stamps, contents, strict=True)
    ]
    stream = []
    is_new = []
    for start, end in pairwise([0, *sorted(random.integers(300, 1200, 6)), 1200]):
        again = rows[max(start - per_stamp - random.integers(1, 100), 0) : start]
        stream += again + rows[start:end]
        is_new += [False] * len(again) + [True] * (end - start)
    outcomes, _ = outcomes_of(cut(as_books(stream), seed), len(stream))
    assert [outcome != "already_stored" for outcome in outcomes] == is_new


@pytest.mark.parametrize("has_new_source", [False, True])
def test_only_a_new_source_and_not_a_lost_book_makes_an_equal_trade_a_repeat(has_new_source):
    trade = (START, 100, True, False)
    book_after_a_loss = (START, 100, False, True)
    sequencer = Sequencer(PAUSE, Sampling(), serves_once=True)
    sequencer.process(as_books([trade, book_after_a_loss]))
    if has_new_source:
        sequencer.change_source()
    served = sequencer.process(as_books([trade])).trades
    assert len(served) == (0 if has_new_source else 1)


def test_past_256_spans_the_two_closest_merge():
    gaps = np.full(300, 600)
    gaps[100:144] = 200
    seconds = np.cumsum(gaps)
    holes = seconds[[250, 120]] + 100
    stream = [(START + each * SECOND, 100, True, False) for each in (*seconds, *holes)]
    outcomes, sequencer = outcomes_of([as_books(stream)], len(stream))
    assert outcomes[-2:] == [stream[-2][0], "already_stored"]
    assert sequencer.pasts.rows["closed_count"].max() == repeats.MOST_SPANS - 1


def test_a_fingerprint_never_changes_since_it_is_stored():
    _, sequencer = outcomes_of([ladder([100, 101])], 2)
    assert sequencer.pasts.rows["seam_prints"][0, repeats.BOOKS, 0] == 16074526050642486688


@pytest.mark.parametrize("sample", ["all", "50ms"])
def test_jitter_stands_the_clock_still_in_the_engine_and_in_a_forecaster_alike(sample):
    books = market(("A",), 400)
    books.ts_ns -= (np.random.default_rng(0).random(400) < 0.3) * 40 * 10**6
    step, _ = engine(sample=sample).process(books)
    assert not step.events.run.any() and (np.diff(step.events.ts_ns) >= 0).all()
    if sample == "all":
        assert step.events.ts_ns.tolist() == np.maximum.accumulate(books.ts_ns).tolist()
        own_ns = np.where(step.events.own_ns == NO_TIME, step.events.ts_ns, step.events.own_ns)
        assert own_ns.tolist() == books.ts_ns.tolist()
    forecaster = streamer.Forecaster(sample=sample)
    made = [
        forecaster.update("A", int(ts_ns), book.reshape(10, 4)[:, 2:], book.reshape(10, 4)[:, :2])
        for ts_ns, book in zip(books.ts_ns, books.levels, strict=True)
    ]
    wanted = records.predictions(step)
    made = list(filter(None, made))
    assert len(made) > 0.8 * len(wanted)
    wanted = wanted.take([each.seq - 9 for each in made])
    assert [each.ts for each in made] == wanted["ts"].cast("int64").to_pylist()
    np.testing.assert_allclose([each.p_up for each in made], wanted["p_up"], atol=1e-5)


def test_the_clock_of_restamped_books_is_their_recorded_time():
    books = ladder(100 + np.arange(4), [0, 2, 1.5, 3])
    books = replace(books, recorded_ns=books.ts_ns, ts_ns=2 * START + np.arange(4))
    events = Sequencer(PAUSE, Sampling()).process(concat([books])).events
    assert events.ts_ns.tolist() == books.ts_ns.tolist()
    assert ((events.recorded_ns - START) / SECOND).tolist() == [0, 2, 2, 3]
    assert events.own_ns.tolist() == [NO_TIME, NO_TIME, books.recorded_ns[2], NO_TIME]
