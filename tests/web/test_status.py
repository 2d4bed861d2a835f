"""What the status says, and in what order, on a daemon in this process."""

import json
import re
import threading
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from replay.market.books import BID_PX
from streamer.daemon.source import Checkpoint
from streamer.errors import BrokerError
from streamer.evaluation.outcomes import joined_outcomes
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.watcher import Watcher
from streamer.sources.replaying import REVIEW_ROWS
from streamer.web import problems
from streamer.web.observer import Observer
from streamer.web.sentences import lately
from streamer.web.status import Flag, SymbolState
from tests.daemons import wait_for
from tests.local import InlineTrainer, ask, live, local, swapping
from tests.web.rigs import HORIZONS, MANUAL, books, in_process

SINCE_NS = 1_772_460_300 * 10**9


def overview(replay, search="", only=None, order="attention"):
    return Observer(replay.daemon).overview(None, search, only, order, fresh=True)


def names(overview):
    return [each.symbol for each in overview.status.symbols]


@pytest.fixture
def replay(tmp_path):
    with local(tmp_path, swapping(scale=1.0), adapt=False) as replay:
        yield replay


def test_the_summary_says_that_all_is_well_only_when_it_is(replay):
    assert overview(replay).status.summary == "No book has arrived yet."
    replay.serve(books(["A", "B"], 20))
    replay.serve(books(["C"], 5))
    assert overview(replay).status.summary == (
        "All is well: 2 symbols are live, 1 symbol is warming up."
    )
    crossed = books(["A"], 1, hour=0.01)
    crossed.levels[:, BID_PX] *= 2
    replay.serve(crossed)
    status = overview(replay).status
    assert status.summary == "Messages were rejected in the last five minutes."
    assert status.partitions[0].rejects == {"crossed": 1}


def test_a_symbol_that_has_only_trades_waits_for_a_book(replay):
    replay.serve(books(["A"], 20))
    rows = books(["A.O"], 200, trades=True)
    replay.serve(rows[rows.is_trade])
    replay.daemon.review(1)
    replay.daemon.review(61)
    states = {each.symbol: each.state for each in overview(replay).status.symbols}
    assert states == {"A": "silent", "A.O": "no_book"}


def test_in_an_outage_no_symbol_is_live_although_the_survey_is_reused(replay, monkeypatch):
    monkeypatch.setattr("streamer.web.observer.time", SimpleNamespace(thread_time=count().__next__))
    monkeypatch.setattr("streamer.clock.monotonic", lambda: 0.0)
    replay.serve(books(["A", "B"], 20))
    observer = Observer(replay.daemon)
    assert observer.survey(fresh=False) is observer.survey(fresh=False)
    replay.daemon.meter.feed_down("Kafka unreachable", SINCE_NS)
    replay.daemon.meter.feed_down("Kafka unreachable", time.time_ns(), "timed out")
    replay.daemon.meter.store_stalled("slow", SINCE_NS)
    status = observer.overview(None, "", None, "attention", fresh=False).status
    assert status.summary == (
        "Kafka unreachable since 2026-03-02 14:05:00 UTC; "
        "store not keeping up since 2026-03-02 14:05:00 UTC."
    )
    assert [each.state for each in status.symbols] == ["disconnected"] * 2
    assert status.problems[0].detail == "timed out"


def test_a_silence_of_kafka_is_dated_from_its_last_answer(replay):
    admin = Mock(**{"topics.return_value": {}, "cluster_id.side_effect": BrokerError("timed out")})
    settings = Mock(brokers=["desk:9092"])
    health = Health(replay.daemon, settings, lambda: False)
    with closing(Watcher(admin, settings, Mock(), health)) as watcher:
        heard = time.time() - 600
        watcher.heard_at -= 600
        outage = wait_for(lambda: overview(replay).status.feed_outage)
    assert outage.cause == "Kafka unreachable"
    assert outage.since_ns / 1e9 == pytest.approx(heard, abs=30)


@pytest.mark.slow
def test_among_300_symbols_those_that_need_attention_come_first(replay):
    sound = [f"S{number:03}" for number in range(296)]
    replay.serve(books(["WORSE"], 3_100))
    ask(replay, "adapt", "WORSE")
    replay.daemon.store.amend(lambda old: replace(old, pinned=("Y-PINNED",), paused=True))
    replay.serve(books(["WORSE"], 4_000, hour=0.02))
    replay.serve(books(["X-SILENT", "Y-PINNED", "Z-SILENT"], 20, hour=0.04))
    replay.daemon.review(0)
    replay.daemon.review(61)
    replay.serve(books([*sound, "WORSE", "Y-PINNED"], 12, hour=0.06))

    shown = overview(replay)
    assert names(shown) == ["X-SILENT", "Z-SILENT", "WORSE", "Y-PINNED", *sound[:96]]
    assert (
        shown.status.summary == "2 symbols are silent; 1 symbol is served worse than by the base."
    )
    counts = {name: number for name, number in shown.status.counts.items() if number}
    assert counts == {"live": 298, "silent": 2, "worse_than_base": 1, "pinned": 1}
    assert re.search(
        r"was [\d.]+%? .*above the base's", shown.status.symbols[2].grounds["worse_than_base"]
    )
    assert names(overview(replay, only="pinned")) == ["Y-PINNED"]
    assert names(overview(replay, search="z-s", only="silent")) == ["Z-SILENT"]
    assert names(overview(replay, order="name")) == sound[:100]
    assert names(overview(replay, order="gain"))[0] == "WORSE"


@pytest.mark.slow
def test_scores_start_again_with_each_model(replay):
    def symbol():
        return overview(replay).selected

    replay.serve(books(["A"], 3_100))
    assert symbol().recent_labels == symbol().scored == 3_100 - 19
    for hour, action in ((0.01, "adapt"), (0.02, "rollback")):
        model = ask(replay, action, "A").model
        assert (symbol().model, symbol().scores) == (model, {})
        assert symbol().moves["1s"]["served"].r2 is None
        replay.serve(books(["A"], 60, hour=hour))
        assert (symbol().recent_labels, symbol().scores) == (50, {})
    replay.serve(books(["A"], 150, hour=0.03))
    assert symbol().recent_labels == 200
    assert list(symbol().scores) == ["served", "base", "naive"]


@pytest.mark.slow
def test_it_warns_when_trades_stop_and_when_their_clock_is_off(replay):
    late = books(["LATE"], 6_000, trades=True, rate=10)
    late.ts_ns[~late.is_trade] += 300_000_000
    replay.serve(late[np.argsort(late.ts_ns, kind="stable")])
    replay.serve(books(["SOUND", "STOPPED"], 6_000, trades=True, rate=10))
    replay.serve(books(["STOPPED"], 9_000, hour=1 / 6, rate=10))
    status = overview(replay).status
    flags = {each.symbol: each.flags for each in status.symbols}
    assert flags == {"LATE": ("clock_off",), "SOUND": (), "STOPPED": ("trades_stopped",)}
    assert status.summary == "1 symbol has its trades' clock off; 1 symbol gets no more trades."
    assert status.symbols[0].clock_offset_ms == pytest.approx(300, abs=100)


@pytest.mark.slow
def test_the_command_shows_the_signal_beside_the_peers(tmp_path, command):
    with in_process(tmp_path, adapt=False) as daemon:
        daemon.serve(books(["A"], 6_000, trades=True, rate=10))
        (symbol,) = json.loads(command(daemon, "status", "--json"))["symbols"]
        lines = command(daemon, "status").splitlines()
        stored = joined_outcomes(daemon.daemon.store, "A", None, None).drop_null()
    assert lines[0] == "All is well: 1 symbol is live."
    assert list(symbol["moves"]) == HORIZONS
    served = symbol["moves"]["1s"]["served"]
    peers = [f"{each['1s']:.1%}" for each in symbol["peers"]["r2"].values()]
    expected = f"{symbol['prediction']['expected_bps_1s']:+.3f}"
    live = [f"{served['r2']:.1%}"] * 2 + [
        f"{served[name]:.2f}" for name in ("correlation", "slope")
    ]
    error_sigmas = symbol["widths"]["1s"]["error_sigmas"]
    width = [f"{symbol['prediction']['sigma_bps_1s']:.3f}", f"{error_sigmas:.2f}"]
    assert 0.7 < error_sigmas < 1.4
    assert ["A", "1s", expected, *width, *live, *peers] in [line.split() for line in lines]
    assert len(peers) == 4
    assert f"A: {lately('1s', served['r2'], error_sigmas)}" in lines
    assert "\n".join(lines).index("expected bps") < "\n".join(lines).index("F1")
    # The live score fades and is taken on a sample, so it only comes near the exact one.
    moved, forecast = (stored[f"{name}_bps_1s"].to_numpy() for name in ("move", "expected"))
    assert served["correlation"] == pytest.approx(np.corrcoef(moved, forecast)[0, 1], abs=0.1)


def test_all_is_not_well_with_a_full_disk_a_failed_adaptation_or_only_dormant_symbols(
    tmp_path, monkeypatch
):
    def out_of_memory(job):
        raise ValueError("the trainer ran out of memory")

    with local(tmp_path, InlineTrainer(out_of_memory), dormant_hours=1) as replay:
        replay.serve(books(["A"], REVIEW_ROWS))
        assert overview(replay).status.summary == "1 symbol has failed to adapt."
        monkeypatch.setattr(replay.daemon.store, "disk_usage", lambda: (10**9, 10**11))
        replay.daemon.review(0)
        replay.daemon.review(3_601)
        assert overview(replay).status.summary == (
            "The store's disk is nearly full; every symbol is dormant."
        )


def test_a_commit_that_hangs_is_told_long_before_reading_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "_SLOW_COMMIT_SECONDS", 0)
    answers = threading.Event()
    with live(tmp_path, commit_seconds=0.001) as source:
        source.checkpoint = lambda partition: Checkpoint(confirm=answers.wait)
        try:
            source.serve(books(["A"], 20))
            wait_for(lambda: source.daemon.tick() or overview(source).status.commit_wait_seconds)
            assert overview(source).status.summary == "The store is not taking commits."
        finally:
            answers.set()


def test_other_replicas_symbols_are_as_their_last_commit_left_them(tmp_path, monkeypatch):
    def states():
        watching.daemon.snapshots.all()
        status = overview(watching).status
        others = [each.state for each in status.replicas if not each.is_answering]
        return {each.symbol: each.state for each in status.symbols}, others

    # The status waits only so long for the store, and then shows what it knew before.
    monkeypatch.setattr("streamer.daemon.daemon._REVIEW_SECONDS", 60)
    monkeypatch.setattr("socket.gethostname", iter(["watching", "other"]).__next__)
    with live(tmp_path) as watching, live(tmp_path) as other:
        other.checkpoint = lambda partition: Checkpoint(waiting=["NEW"])
        other.serve(books(["A"], 20))
        other.settle()
        assert states() == ({"A": "live", "NEW": "no_book"}, ["serving"])
        other.daemon.meter.feed_down("Kafka unreachable")
        other.settle()
        assert states() == ({"A": "disconnected", "NEW": "disconnected"}, ["disconnected"])
        with monkeypatch.context() as later:
            later.setattr(time, "time_ns", lambda now=time.time_ns: now() + 61 * 10**9)
            assert states() == ({"A": "unserved", "NEW": "unserved"}, ["gone"])
        other.release()
        assert states() == ({"A": "unserved", "NEW": "unserved"}, [])
        assert overview(watching).status.summary == "2 symbols have no replica."


@pytest.mark.parametrize(
    ("r2", "error_sigmas", "words"),
    [
        (None, None, "has no score yet"),
        (0.123, 1.0, "has explained 12.3% .* about right .* 1.00 times"),
        (-0.0001, 0.5, r"about as well as expecting no move \(R² 0.0%\).* too wide"),
        (-0.08, 1.6, r"worse than expecting no move \(R² -8.0%\).* too narrow"),
        (0.2, None, r"\(R²\)\.$"),
    ],
)
def test_the_sentence_on_how_it_has_done_follows_from_its_figures(r2, error_sigmas, words):
    assert re.search(words, lately("1s", r2, error_sigmas))


def test_the_manual_explains_every_state_and_flag():
    table = MANUAL.partition("## States and flags")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", table, re.M)))
    assert sorted(listed) == sorted([*SymbolState.__args__, *Flag.__args__])
