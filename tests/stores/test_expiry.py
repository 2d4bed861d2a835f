"""What expires, and what must not."""

from types import SimpleNamespace

import pyarrow as pa
import pytest
from msgspec.structs import replace

from streamer import load_model
from streamer.store.compaction import compact
from streamer.store.expiry import SymbolNeeds
from streamer.store.requests import Request, Verdict
from streamer.store.upkeep import Upkeep
from streamer.store.verifying import verify
from tests.local import local
from tests.markets import made_up_adapter
from tests.stores.building import TIME, Writer, seqs

DAY = 86_400 * 10**9


@pytest.fixture
def clock(monkeypatch):
    """A wall clock that the test sets, and a steady one that it may advance."""
    now = SimpleNamespace(wall=20_000 * DAY, steady=0)
    monkeypatch.setattr("streamer.clock.now_ns", lambda: now.wall)
    monkeypatch.setattr("streamer.clock.monotonic", lambda: now.steady / 1e9)
    return now


def daily(writer, clock, days, symbols="A"):
    for _ in range(days):
        clock.wall += DAY
        writer.commit(symbols)


def expire(writer, needed_seq=None, **limits):
    writer.store.amend(lambda policy: replace(policy, **limits))
    upkeep = Upkeep(writer.store, lambda: writer.needs(needed_seq))
    upkeep.expire([writer.log])
    return seqs(writer.store.scan("journal"))


def test_files_expire_by_age_and_the_store_is_still_whole(store, clock):
    writer = Writer(store)
    daily(writer, clock, 35)
    assert expire(writer) == {"A": list(range(4, 35))}
    assert len(list(store.folder.glob("journal/p/*"))) == 31
    assert verify(store, writer.needs).problems == []


def test_a_start_that_gives_no_limits_deletes_nothing_that_the_daemon_would_keep(tmp_path, clock):
    with local(tmp_path, keep_days=365, keep_gb=900):
        pass
    with local(tmp_path) as backfill:
        writer = Writer(backfill.daemon.store)
        daily(writer, clock, 35)
        assert expire(writer) == writer.expected()
    with local(tmp_path, keep_days=7) as shorter:
        policy = shorter.daemon.store.policy()
    assert (policy.keep_days, policy.keep_gb) == (7, 900)


def test_a_wall_clock_that_jumps_forward_costs_a_day_at_most(store, clock):
    writer = Writer(store)
    daily(writer, clock, 31)
    clock.wall += 3_650 * DAY
    assert expire(writer) == {"A": list(range(1, 31))}
    writer.commit("A")
    assert expire(writer) == {"A": list(range(1, 32))}
    clock.wall -= 3_650 * DAY  # it is put right, and what it stamped ages like the rest
    daily(writer, clock, 32)
    assert expire(writer) == {"A": list(range(33, 64))}


def test_a_store_that_stands_idle_in_a_running_daemon_still_ages(store, clock):
    writer = Writer(store)
    daily(writer, clock, 3)
    upkeep = Upkeep(store, writer.needs)
    upkeep.expire([writer.log])
    clock.wall += 30 * DAY
    clock.steady += 30 * DAY
    upkeep.expire([writer.log])
    assert seqs(store.scan("journal")) == {"A": [2]}


@pytest.mark.parametrize("limit", [{"keep_days": 1e-9}, {"keep_gb": 1e-9}])
def test_what_adaptation_needs_stays(limit, store, clock):
    writer = Writer(store)
    for symbols in (["A"], ["A", "thin"], ["A"], ["A"], ["A"]):
        daily(writer, clock, 1, symbols)
    for _ in range(4):
        daily(writer, clock, 1, "B")
    assert expire(writer, {"A": 3, "thin": 0, "B": 1}, **limit) == {
        "A": [1, 3, 4],
        "thin": [0],
        "B": [1, 2, 3],
    }
    assert verify(store, writer.needs).problems == []


def test_a_needed_journal_is_still_compacted_while_other_tables_expire(store, small_files):
    writer = Writer(store)
    for _ in range(3):
        writer.commit("A")
        writer.commit("B", "predictions")
        expire(writer, {"A": 0}, keep_gb=1e-9)
    compact(store, writer.log, set())
    assert [(file.table, file.rows) for file in store.manifest("p").files.values()] == [
        ("journal", 3)
    ]


def test_a_released_partition_is_expired_by_others_but_a_served_one_is_not(store, clock):
    released, served, own = (Writer(store, name) for name in ("released", "served", "own"))
    released.commit("R", state=b"kept", final=True)
    served.commit("S")
    daily(own, clock, 3)
    assert expire(own, keep_days=2) == {"A": [0, 1, 2], "S": [0]}
    assert (store.latest("released").state, store.latest("released").final) == (b"kept", True)
    served.commit("S")  # it has not been fenced


def test_an_adapter_stays_for_as_long_as_a_state_or_a_prediction_names_it(store):
    base = load_model()
    serving, predicted, stray = (made_up_adapter(base, "A", seed) for seed in range(3))
    for model in (base, serving, predicted, stray):
        store.save(model)
    writer = Writer(store)
    row = {"symbol": ["A"], "ts": pa.array([0], TIME), "seq": [0], "model": [predicted.id]}
    answer = Verdict(request="night", symbol="A", trigger="schedule", outcome="kept", reason="")
    writer.log.commit(b"", {"predictions": pa.table(row)}, [answer])
    store.requests.close(Request("night", "adapt", "schedule", ("A",), 0))
    needs = {"A": SymbolNeeds(1, 0, 0, (serving.id,))}
    store.amend(lambda policy: replace(policy, keep_gb=1e-9))
    upkeep = Upkeep(store, lambda: needs)
    upkeep.sweep()
    assert len(store.model_ids()) == 4  # a commit might have been about to name the stray
    upkeep.sweep()
    assert set(store.model_ids()) == {base.id, serving.id, predicted.id}
    assert store.requests.progress("night").verdicts == [answer]
    upkeep.expire([writer.log])
    upkeep.sweep()
    upkeep.sweep()
    assert set(store.model_ids()) == {base.id, serving.id}
    assert store.requests.progress("night") is None
