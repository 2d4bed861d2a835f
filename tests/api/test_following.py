import gc
import pickle
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import pairwise

import psutil
import pytest
from msgspec.structs import replace

from replay.market.hours import Market
from streamer import Forecaster, load_model
from streamer.adapt import bases
from streamer.engine import Prepared
from streamer.errors import StreamerError
from tests.api.ticks import as_dicts, feed
from tests.daemons import wait_for
from tests.local import ask, local, swapping
from tests.markets import market, random_model, stored
from tests.s3 import error, new_location

POLL = 0.005


def caught_up(forecaster):
    """Wait until a reading of the store that began after this call has succeeded."""
    asked = time.monotonic()
    while time.monotonic() - asked < forecaster.age_seconds:
        assert time.monotonic() < asked + 30, forecaster.store_error
        time.sleep(POLL)


def failed(forecaster):
    deadline = time.monotonic() + 30
    while forecaster.store_error is None:
        assert time.monotonic() < deadline
        time.sleep(POLL)
    return forecaster.store_error


def test_it_follows_swaps_rollbacks_and_a_new_base_as_the_daemon_serves_them(tmp_path):
    rows = market(("A", "B"), 4000, trades=True)
    edges = [0, *(len(rows) * percent // 100 for percent in range(80, 101, 5))]
    parts = [rows[start:end] for start, end in pairwise(edges)]
    got = []
    with local(tmp_path, swapping(0.1), adapt=False) as replay:
        store = replay.daemon.store
        changes = [
            lambda: ask(replay, "adapt", "A"),
            lambda: ask(replay, "adapt", "A"),
            lambda: ask(replay, "rollback", "A"),
            lambda: (bases.install(store, random_model()), replay.serve(rows[:0])),
            lambda: None,
        ]
        with Forecaster.follow(tmp_path, poll_seconds=POLL) as forecaster:
            for part, change in zip(parts, changes, strict=True):
                replay.serve(part)
                got += feed(forecaster, part)
                change()
                caught_up(forecaster)
    got.sort(key=lambda prediction: (prediction["symbol"], prediction["seq"]))
    assert got == as_dicts(stored(tmp_path, "predictions"))
    assert len({prediction["model"] for prediction in got}) == 4


def test_its_expected_moves_go_on_from_the_daemons_also_after_it_forgets_a_symbol(tmp_path):
    evening = market(("A", "B"), 3100)
    morning = market(("A", "B"), 300, seed=1, start_ns=int(evening.ts_ns[-1]) + 12 * 3600 * 10**9)
    with local(tmp_path, swapping(0.1), adapt=False) as replay:
        replay.serve(evening)
        ask(replay, "adapt", "A")
        forecaster = Forecaster.follow(tmp_path)
        replay.serve(morning)
    wanted = [row for row in as_dicts(stored(tmp_path, "predictions")) if row["seq"] > 3100]
    assert all(row["expected_bps_1s"] for row in wanted)
    with forecaster:
        for _ in range(2):
            got = sorted(feed(forecaster, morning), key=lambda prediction: prediction["symbol"])
            assert [row | {"seq": row["seq"] + 3100} for row in got] == wanted
            for symbol in "AB":
                forecaster.forget(symbol)


def test_it_takes_up_the_stores_trading_hours(tmp_path):
    """Outside the hours no outcome matures, so nothing is learnt and the symbol stays cold."""
    rows = market(("A", "B"), 3000)
    closed = Market("A", days="sun")
    assert not closed.calendar(rows.ts_ns)[1].any()
    with local(tmp_path, adapt=False) as replay, Forecaster.follow(tmp_path) as forecaster:
        feed(forecaster, rows[:10])
        replay.daemon.store.amend(partial(replace, markets=(closed,)))
        caught_up(forecaster)
        last = {each["symbol"]: each["quality"] for each in feed(forecaster, rows[10:])}
    assert last == {"A": "warming_up", "B": "ok"}


@pytest.fixture
def adapted(tmp_path):
    """A store in which A and B have adapters, and their ids."""
    with local(tmp_path / "store", swapping(), adapt=False) as replay:
        replay.serve(market(events=3100))
        adapters = {name: ask(replay, "adapt", name).model for name in "AB"}
    assert all(name.startswith("adapter") for name in adapters.values())
    return tmp_path / "store", adapters


def models_of(forecaster, seed=0):
    books = market(("A", "B", "C"), 20, seed=seed, start_ns=(1_800_000_000 + seed) * 10**9)
    return {prediction["symbol"]: prediction["model"] for prediction in feed(forecaster, books)}


def test_it_loads_only_the_symbols_that_are_asked_for(adapted):
    store, adapters = adapted
    with Forecaster.follow(store, symbols=["B"]) as forecaster:
        base = load_model().id
        assert models_of(forecaster) == {"A": base, "B": adapters["B"], "C": base}


def test_an_unreachable_store_leaves_the_last_models_serving_with_their_age(adapted):
    store, adapters = adapted
    with Forecaster.follow(store, poll_seconds=POLL) as forecaster:
        store.rename(store.with_name("away"))
        failed(forecaster)
        since = time.monotonic()
        time.sleep(10 * POLL)
        assert str(store) in forecaster.store_error
        assert time.monotonic() - since < forecaster.age_seconds
        assert models_of(forecaster) == adapters | {"C": load_model().id}
        store.with_name("away").rename(store)
        caught_up(forecaster)
        assert forecaster.store_error is None


@pytest.mark.slow
def test_it_follows_a_store_on_s3_through_a_swap_and_an_outage_and_only_reads(s3):
    location = new_location()
    with local(location, swapping(), adapt=False) as replay:
        replay.serve(market(events=3100))
        adapter_of_a = ask(replay, "adapt", "A").model
        forecaster = Forecaster.follow(location, poll_seconds=POLL)
        base = load_model().id
        assert models_of(forecaster) == {"A": adapter_of_a, "B": base, "C": base}
        adapter_of_b = ask(replay, "adapt", "B").model
    with forecaster:
        s3.requests.clear()
        caught_up(forecaster)
        swapped = {"A": adapter_of_a, "B": adapter_of_b, "C": base}
        assert models_of(forecaster, 1) == swapped

        s3.fault = lambda request, forward: error(403, "AccessDenied", "Access Denied")
        assert failed(forecaster).startswith(f"the store {location} cannot be used: S3 answered")
        assert models_of(forecaster, 2) == swapped
        s3.fault = None
        caught_up(forecaster)
        assert forecaster.store_error is None
    assert {method for method, _ in s3.requests} == {"GET"}


def test_a_store_that_is_made_anew_is_followed(adapted):
    store, _ = adapted
    with Forecaster.follow(store, poll_seconds=POLL) as forecaster:
        models_of(forecaster)
        shutil.rmtree(store)
        with local(store, swapping(), adapt=False) as replay:
            replay.serve(market(("C",), 3100))
            adapter = ask(replay, "adapt", "C").model
        caught_up(forecaster)
        base = load_model().id
        assert models_of(forecaster, 1) == {"A": base, "B": base, "C": adapter}


def test_a_damaged_adapter_is_named_and_the_others_serve(adapted):
    store, adapters = adapted
    (store / "models" / f"{adapters['A']}.safetensors").write_bytes(b"rotten")
    with Forecaster.follow(store) as forecaster:
        base = load_model().id
        assert models_of(forecaster) == {"A": base, "B": adapters["B"], "C": base}
        assert forecaster.store_error.startswith("A: ") and adapters["A"] in forecaster.store_error


def test_a_folder_that_is_no_store_is_refused(tmp_path):
    with pytest.raises(StreamerError, match="store"):
        Forecaster.follow(tmp_path)


def readers(parent=None):
    children = psutil.Process(parent).children()
    return {each for each in children if "streamer.api.model_reader" in command_of(each)}


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def test_its_thread_and_its_reader_end_with_it(adapted):
    threads = set(threading.enumerate())
    others = readers()
    forecaster = Forecaster.follow(adapted[0])
    (thread,) = set(threading.enumerate()) - threads
    (reader,) = wait_for(lambda: readers() - others)
    del forecaster
    gc.collect()
    thread.join(30)
    assert not thread.is_alive() and not reader.is_running()


def test_a_killed_reader_is_named_and_replaced_and_no_swap_is_missed(adapted):
    store, adapters = adapted
    others = readers()
    with Forecaster.follow(store, poll_seconds=POLL) as forecaster:
        (reader,) = wait_for(lambda: readers() - others)
        reader.suspend()
        with local(store, swapping(), adapt=False) as replay:
            ask(replay, "rollback", "A")
        reader.kill()
        assert failed(forecaster) == "the store's reader was killed by SIGKILL"
        caught_up(forecaster)
        base = load_model().id
        assert models_of(forecaster) == {"A": base, "B": adapters["B"], "C": base}
        assert forecaster.store_error is None


def test_a_relative_path_keeps_its_meaning_after_a_chdir(adapted, monkeypatch):
    store, adapters = adapted
    others = readers()
    monkeypatch.chdir(store.parent)
    with Forecaster.follow(store.name, poll_seconds=POLL) as forecaster:
        monkeypatch.chdir(store / "models")
        (reader,) = wait_for(lambda: readers() - others)
        reader.kill()
        failed(forecaster)
        with local(store, swapping(), adapt=False) as replay:
            ask(replay, "rollback", "A")
        caught_up(forecaster)
        base = load_model().id
        assert models_of(forecaster) == {"A": base, "B": adapters["B"], "C": base}


def test_a_script_runs_once_and_its_reader_ends_when_it_is_killed(adapted, tmp_path):
    script = tmp_path / "strategy.py"
    script.write_text(
        "import sys, streamer\n"
        "print('started', flush=True)\n"
        "forecaster = streamer.Forecaster.follow(sys.argv[1], poll_seconds=600)\n"
        "sys.stdin.read()\n"
    )
    command = [sys.executable, script, adapted[0]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as strategy:
        wait_for(lambda: readers(strategy.pid))
        strategy.kill()
        assert strategy.stdout.read() == b"started\n"  # which waits for the reader's end too


def test_an_adapter_from_another_process_lies_on_a_cache_line():
    prepared = Prepared.of(load_model())
    copies = [pickle.loads(pickle.dumps(prepared)) for _ in range(8)]
    assert all(copy.address % 64 == 0 for copy in copies)
    assert all((copy.weights == prepared.weights).all() for copy in copies)
