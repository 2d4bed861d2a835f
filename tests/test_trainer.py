"""A trainer's memory is bounded, since a container is killed as a whole."""

import time
from contextlib import closing

import numpy as np
import pytest

from adapters.spec import LabelRule
from replay.market.books import Books
from streamer.adapt import reservoir
from streamer.adapt.jobs import Adaptation
from streamer.adapt.reservoir import Reservoir
from streamer.adapt.trainer import Trainer
from streamer.errors import StreamerError
from tests.daemons import wait_for
from tests.markets import cut


class Hoarding(Adaptation):
    """Takes so many megabytes, and gives their number."""

    def __init__(self, megabytes):
        object.__setattr__(self, "megabytes", megabytes)

    def run(self, progress):
        hoard = [np.ones(10**7, np.uint8) for _ in range(self.megabytes // 10)]
        time.sleep(0.3)
        return 10 * len(hoard)


@pytest.mark.slow
def test_an_adaptation_is_stopped_at_its_memory_limit_and_the_next_one_runs():
    def result_of(job):
        trainer.start(job, 60)
        return wait_for(lambda: trainer.result(0.1))

    with closing(Trainer(in_background=False, memory_gb=0.5)) as trainer:
        with pytest.raises(StreamerError, match=r"0\.5 GB of memory .* trainer_gb"):
            result_of(Hoarding(800))
        assert result_of(Hoarding(10)) == 10


def busy_market(events, trades_each):
    """Each event has this many trades before it."""
    seq = np.repeat(np.arange(events), trades_each + 1)
    trade = np.ones((len(seq), 3))
    trade[trades_each :: trades_each + 1] = np.nan
    symbol_id = np.zeros(len(seq), np.int32)
    rows = Books(("A",), symbol_id, seq * 10**9, np.ones((len(seq), 40)), trade=trade)
    rows.seq = seq
    rows.run = np.zeros_like(seq)
    return rows


@pytest.mark.parametrize("kept_from", [None, 100])
def test_a_sample_bounds_its_trades_too_and_keeps_all_those_of_its_events(kept_from, monkeypatch):
    monkeypatch.setattr(reservoir, "STRETCH", 10)
    rows = busy_market(200, 40)
    books_first = [rows[~rows.is_trade], *cut(rows[rows.is_trade], 0, 300)]
    kept = []
    for parts in ([rows], cut(rows, 1, 300), books_first):
        sample = Reservoir(200, kept_from)
        for part in parts:
            sample.add(part)
        (history,) = sample.histories(LabelRule())
        assert len(history.trades) == 8 * 200
        assert np.bincount(history.trades.before).tolist() == [40] * len(history)
        kept.append((history.ts_ns // 10**9).tolist())
    assert kept[0] == kept[1] == kept[2]
    assert kept_from is None or kept[0] == list(range(160, 200))
