from dataclasses import replace

import msgspec
import numpy as np
import pyarrow.compute as pc
import pytest
from numpy.lib import recfunctions

from adapters.spec import LabelRule, Spec
from streamer.engine import States, records
from tests.engine.runs import adapted_engine, base, run, tables
from tests.markets import engine, made_up_adapter, market, random_model


def resumed(states, sample="all"):
    served = engine(base(), sample)
    served.restore(States.from_bytes(states.to_bytes()))
    served.swap("B", made_up_adapter(base(), "B"))
    return served


@pytest.mark.parametrize("sample", ["all", "3", "25ms"])
@pytest.mark.parametrize("end", [2, 30, 401, 700])
def test_a_restored_engine_goes_on_bit_for_bit(end, sample):
    books = market(("A", "B", "C"), 300, trades=True)
    books.ts_ns[400:] += 10**13
    unbroken = adapted_engine(sample=sample)
    run(unbroken, books[:end])
    restored = resumed(unbroken.export(), sample)
    assert restored.held_origins() == unbroken.held_origins()
    assert tables(run(restored, books[end:])) == tables(run(unbroken, books[end:]))
    assert restored.export().to_bytes() == unbroken.export().to_bytes()


def test_a_symbol_that_is_parked_goes_on_in_another_slot_and_leaves_nothing_behind():
    books = market(("A", "B"), 200, trades=True)
    newcomer = market(("C",), 100, seed=5, trades=True)
    unbroken = adapted_engine()
    run(unbroken, books[:300])
    served = adapted_engine()
    earlier = run(served, books[:300])
    wanted = tables(earlier)
    parked = served.export(["B"])
    served.drop(["B"])
    assert tables(run(served, newcomer)) == tables(run(engine(base()), newcomer))
    assert served.symbols == ["C", "A"]
    served.restore(parked)
    served.swap("B", made_up_adapter(base(), "B"))
    assert tables(run(served, books[300:])) == tables(run(unbroken, books[300:]))
    assert tables(earlier) == wanted


def test_a_forgotten_symbol_is_new_but_for_its_seq():
    books = market(("B",), 200)
    served = adapted_engine()
    run(served, books[:100])
    served.forget(["B"])
    got = records.predictions(run(served, books[100:]))
    wanted = records.predictions(run(engine(base()), books[100:]))
    assert got.drop_columns("seq") == wanted.drop_columns("seq")
    assert got["seq"].to_pylist() == [*range(109, 200)]


def test_a_callers_table_travels_with_the_state():
    record = np.dtype([("quiet_seconds", np.float64)])
    served = engine(base())
    table = served.declare("activity", record)
    served.add("ABC")
    table.rows["quiet_seconds"] = [1, 2, 3]
    states = served.export()
    joined = States.from_bytes(States.join([states.select("C"), states.select("A")]).to_bytes())
    other = engine(base())
    table = other.declare("activity", record)
    other.restore(joined)
    assert (other.symbols, table.rows["quiet_seconds"].tolist()) == (["C", "A"], [3, 1])


def test_a_field_that_was_not_saved_starts_at_zero_and_an_unknown_one_is_ignored():
    served = adapted_engine()
    run(served, market(events=100))
    states = served.export()
    older = recfunctions.rename_fields(states["scoreboard"], {"scored": "since_removed"})
    saved = replace(states, tables={**states.tables, "scoreboard": older}).to_bytes()
    readings = States.from_bytes(saved).readings()
    assert readings.scored.tolist() == [0, 0]
    assert readings.recent_labels.tolist() == [81, 81]


def test_a_part_of_another_version_starts_afresh():
    served = adapted_engine()
    run(served, market(events=100))
    stored = msgspec.msgpack.decode(served.export().to_bytes())
    stored["tables"]["scoreboard"]["version"] = 0
    readings = States.from_bytes(msgspec.msgpack.encode(stored)).readings()
    assert (readings.recent_labels.tolist(), readings.next_seq.tolist()) == ([0, 0], [100, 100])


@pytest.mark.parametrize(
    ("old", "first_seq"), [(Spec(), 100), (Spec(label=LabelRule(horizon=5)), 109)]
)
def test_a_new_base_takes_over_without_a_gap_unless_its_classes_differ(old, first_seq):
    books = market(("A",), 200)
    served = engine(random_model(old))
    run(served, books[:100])
    restored = engine(base())
    restored.restore(served.export())
    served.set_base(base())
    for readings in (served.readings(), restored.readings()):
        latest = readings.latest([0])[0]
        assert (latest.seq, latest.expected_bps_1s, readings.has_filled[0]) == (99, None, True)
    got = records.predictions(run(served, books[100:]))
    assert got["seq"].to_pylist() == [*range(first_seq, 200)]
    assert pc.unique(got["model"]).to_pylist() == [base().id]
    assert got["expected_bps_1s"].null_count == 0
    assert records.predictions(run(restored, books[100:])) == got
