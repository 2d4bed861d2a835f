"""A new symbol is good from its first minute."""

import numpy as np
import pytest

from adapters import scores, targets
from adapters.spec import DEFAULT_HORIZONS
from streamer.engine.step import confusion_of
from tests.engine.runs import run
from tests.markets import engine, made_up_adapter, market

FIVE_SECONDS = 2


def moves_of(step):
    events = step.events
    mids = (events.levels[:, 0] + events.levels[:, 2]) / 2
    horizons_ns = np.array([horizon.ns for horizon in DEFAULT_HORIZONS])
    return targets.moves_bps(events.ts_ns, events.seq == events.run, mids, horizons_ns)


def test_the_first_minute_of_a_new_symbol_has_skill_and_honest_widths():
    steps = [
        run(engine(), market(("A",), 650, rate=10, seed=seed, trades=True)) for seed in range(30)
    ]
    moves = np.concatenate([moves_of(step)[9:590, FIVE_SECONDS] for step in steps])
    forecasts = np.concatenate([step.forecasts[9:590, 3:] for step in steps])
    expected, sigmas = forecasts[:, FIVE_SECONDS::4].T
    errors = moves - expected
    assert 1 - (errors @ errors) / (moves @ moves) > 0.1
    assert 0.6 < np.sqrt(np.mean(errors**2) / np.mean(sigmas**2)) < 1.6


@pytest.mark.parametrize("regime_change_at", [None, 0])
@pytest.mark.parametrize("seed", range(3))
def test_the_bases_calls_keep_up_with_the_naive_rule_even_where_it_is_wrong(regime_change_at, seed):
    rows = market(("A",), 3000, rate=10, seed=seed, regime_change_at=regime_change_at)
    served, _, naive = scores.macro_f1(confusion_of([run(engine(), rows)])[1][0])
    assert served > naive - 0.02


def test_a_new_adapter_inherits_only_a_part_of_the_last_ones_record():
    rows = market(("A",), 9000, rate=10, trades=True)
    served = engine()
    served.swap("A", made_up_adapter(served.base, "A", scale=1.0))
    run(served, rows)
    before = served.export()["blend"]["fits"]["gram"][0]
    served.swap("A", made_up_adapter(served.base, "A", seed=1))
    last = rows[~rows.is_trade][-1:]
    last.levels = last.levels * np.tile([1, 2], 20)
    run(served, last)  # at the same time, so that no outcome matures
    after = served.export()["blend"]["fits"]["gram"][0]
    np.testing.assert_allclose(after[:, 0], 0.3 * before[:, 0], rtol=1e-5)
    np.testing.assert_array_equal(after[:, 1], before[:, 1])  # the base's fit
