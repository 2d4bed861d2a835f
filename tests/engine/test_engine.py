from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from msgspec import structs

from adapters import scores
from adapters.errors import ModelError
from adapters.history import History, Trades
from adapters.labels import labels_of
from adapters.model import Model, Span
from adapters.serving import threads
from adapters.serving.pipeline import CALL
from adapters.spec import FLAT, Spec
from adapters.training import predict as by_torch
from replay.market.book_table import to_arrow
from replay.market.books import concat
from replay.market.trade_table import trades_from_arrow
from streamer.engine import records
from streamer.engine.step import confusion_of
from tests.engine.runs import adapted_engine, base, run, tables
from tests.markets import ORDER, cut, engine, made_up_adapter, market, random_model


def rough_market(seed=0, events=700):
    """Books and trades of three symbols, with a pause, late trades and unknown sides."""
    books = market(("A", "B", "C"), events, seed=seed, trades=True, rate=20)
    random = np.random.default_rng(seed)
    books.ts_ns[len(books) // 3 :] += 10**13
    books.ts_ns[books.is_trade & (random.random(len(books)) < 0.2)] -= 10**9
    books.trade[books.is_trade & (random.random(len(books)) < 0.2), 2] = 0
    return books


@pytest.mark.parametrize(
    ("most", "sample"), [(2, "all"), (7, "changed"), (300, "all"), (9, "70ms")]
)
def test_batching_changes_no_bit(most, sample):
    books = rough_market(events=300)
    whole = adapted_engine(sample=sample)
    in_parts = adapted_engine(sample=sample)
    predictions, outcomes = tables(run(whole, books))
    assert tables(run(in_parts, *cut(books, most, most))) == [predictions, outcomes]
    assert in_parts.export().to_bytes() == whole.export().to_bytes()
    assert pc.stddev(predictions["expected_bps_100ms"]).as_py() > 0


@pytest.mark.parametrize("seed", range(4))
def test_threads_change_no_bit(seed, monkeypatch):
    random = np.random.default_rng(seed)
    books = market(tuple("ABCDEFG"), 200, seed=seed, trades=True)
    books = books[random.random(len(books)) < random.random(7)[books.symbol_id]]
    books = books[books.is_trade | (books.symbol_id != seed)]  # one symbol has only trades
    alone = adapted_engine()
    wanted = tables(run(alone, books))
    monkeypatch.setattr(threads, "LEAST_EVENTS", 5)
    monkeypatch.setattr(pa, "cpu_count", lambda: 2 + 2 * seed)
    together = adapted_engine()
    assert tables(run(together, *cut(books, seed, 300))) == wanted
    assert together.export().to_bytes() == alone.export().to_bytes()
    assert together._threads._others


def test_a_restored_window_replaces_what_was_projected_of_the_old_one():
    books = market(("A",), 200)
    restored = engine(base())
    run(restored, market(("A",), 50, seed=1))
    unbroken = engine(base())
    run(unbroken, books[:100])
    restored.restore(unbroken.export())
    assert tables(run(restored, books[100:])) == tables(run(unbroken, books[100:]))


@pytest.mark.parametrize("seed", range(12))
def test_no_later_book_or_trade_changes_a_forecast(seed):
    random = np.random.default_rng(seed)
    sample = ("all", "changed", "70ms")[seed % 3]
    books = rough_market(seed)
    end = int(random.integers(len(books) // 2, len(books) - 300))
    later = rough_market(seed + 100)[end:]
    later.ts_ns += random.choice([0, -(10**8), 10**13], len(later), p=[0.9, 0.09, 0.01])
    known = records.predictions(run(adapted_engine(sample=sample), books[:end]))
    real, other = (
        records.predictions(run(adapted_engine(sample=sample), stream))
        for stream in (books, concat([books[:end], later]))
    )
    assert real[: len(known)] == known == other[: len(known)]
    assert real != other


def test_trades_change_the_forecasts_and_their_table_replays_them():
    books = rough_market()
    step = run(adapted_engine(), books)
    assert tables(run(adapted_engine(), books[~books.is_trade]))[0] != tables(step)[0]
    assert records.trades(step).schema == records.TRADES
    rows = concat([trades_from_arrow(records.trades(step)), step.events])
    assert tables(run(adapted_engine(), rows[rows.seq.argsort(kind="stable")])) == tables(step)


def test_predictions_and_scores_are_the_trainers():
    books = market(("A",), 3000, trades=True)
    books.ts_ns[np.flatnonzero(~books.is_trade)[999] + 1 :] += 10**13
    step = run(engine(base()), *cut(books, 0))
    events = step.events
    trades = Trades(step.trades.seq, step.trades.ts_ns, step.trades.trade)
    history = History("A", events.ts_ns, events.seq == events.run, events.levels, trades=trades)
    wanted = by_torch(base(), history)[:, :3]
    is_full = ~np.isnan(wanted[:, 0])
    assert records.predictions(step)["seq"].to_pylist() == np.flatnonzero(is_full).tolist()
    assert is_full.sum() == 3000 - 18
    np.testing.assert_allclose(step.forecasts[is_full, :3], wanted[is_full], atol=1e-5)
    labels = labels_of(history, base().spec.label)
    newest = np.roll(labels, 10)
    naive = np.where(is_full, np.where(newest < 0, FLAT, newest), -1)
    calls = step.classes[:, CALL]
    confusion = [scores.confusion(labels, call).tolist() for call in (calls, calls, naive)]
    assert confusion_of([step])[1][0].tolist() == confusion


def test_an_adapters_call_is_the_class_with_the_highest_weighted_probability():
    step = run(adapted_engine(), market(("B",), 500))
    wanted = scores.calls(step.forecasts[9:, :3], base().weights["call"])
    assert step.classes[9:, CALL].tolist() == wanted.tolist()


@pytest.mark.parametrize("spec", [Spec(), base().spec])
def test_every_form_of_a_prediction_has_the_one_schema(spec):
    served = engine(random_model(spec))
    table = records.predictions(run(served, market(("A",), 400)))
    assert table.schema == records.prediction_schema(spec)
    assert table["expected_bps_30s"].null_count == (0 if spec.horizons else len(table))
    last = table.set_column(1, "ts", table["ts"].cast(pa.int64())).to_pylist()[-1]
    assert structs.asdict(served.readings().latest([0])[0]) == last


def test_the_stored_tables_are_the_same_rows_sorted_by_symbol():
    step = run(adapted_engine(), rough_market())
    stored = records.stored_tables([step])
    assert [stored["predictions"], stored["outcomes"]] == tables(step)
    assert stored["journal"] == to_arrow(step.events).sort_by(ORDER)


@pytest.mark.parametrize("sample", ["all", "7", "70ms"])
def test_any_few_steps_can_be_stored_even_if_they_hold_only_trades(sample):
    books = rough_market(events=200)
    whole = records.stored_tables([run(engine(sample=sample), books)])
    served = engine(sample=sample)
    steps = [served.process(books[row : row + 1])[0] for row in range(len(books))]
    commits = [steps[start : start + 2] for start in range(0, len(steps), 2)]
    assert any(all(len(step.trades) and not len(step) for step in each) for each in commits)
    for groups in (commits, [steps]):
        stored = list(map(records.stored_tables, groups))
        for name, table in whole.items():
            rows = pa.concat_tables(
                [table[:0], *(each[name] for each in stored if len(each[name]))]
            )
            assert rows.sort_by(ORDER) == table.sort_by(ORDER)


def scored_seqs(served, books):
    outcomes = records.outcomes(run(served, books))
    return outcomes.filter(outcomes["scored"])["seq"].to_pylist()


def test_nothing_that_a_model_trained_on_or_that_is_excluded_is_scored():
    books = market(("A",), 200)
    span = Span("A", int(books.ts_ns[50]), int(books.ts_ns[99]))
    trained = Model(structs.replace(base().card, trained_on=(span,)), base().weights)
    around = [*range(9, 50), *range(100, 190)]
    assert scored_seqs(engine(trained), books) == around
    restamped = replace(books, ts_ns=books.ts_ns + 10**16, recorded_ns=books.ts_ns)
    assert scored_seqs(engine(trained), restamped) == around
    adapted = engine(base())
    adapted.swap("A", made_up_adapter(base(), "A", last_ns=span.last_ns))
    assert scored_seqs(adapted, books) == [*range(100, 190)]
    excluding = engine(base())
    excluding.excluded = [span, Span("B", 0, 2**62)]
    assert scored_seqs(excluding, books) == around


def test_an_adapter_of_another_base_is_never_merged():
    with pytest.raises(ModelError, match="was trained on"):
        engine(random_model(seed=1)).swap("A", made_up_adapter(base(), "A"))


@pytest.mark.parametrize("most", [3, 100, 5000])
def test_a_planned_swap_begins_at_its_event_however_the_stream_is_cut(most):
    books = market(("A", "B"), 300, trades=True)
    adapter = made_up_adapter(base(), "B")
    row = np.flatnonzero(~books.is_trade & (books.symbol_id == 1))[120]
    by_hand = engine(base())
    before = run(by_hand, books[:row])
    by_hand.swap("B", adapter)
    wanted = tables(before.join([before, run(by_hand, books[row:])]))
    planned = engine(base())
    planned.swap("B", planned.prepare(adapter), from_seq=120)
    assert planned.model_of("B") == base().id
    assert tables(run(planned, *cut(books, 0, most))) == wanted
    adapted = wanted[0].filter(pc.field("model") == adapter.id)
    assert adapted["seq"].to_pylist() == [*range(120, 300)]
