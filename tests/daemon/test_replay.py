"""`streamer replay` and `train`, from the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from adapters import scores
from adapters.spec import CLASSES
from replay.market.books import concat
from replay.market.trade_table import trades_to_arrow
from streamer import joined_outcomes, load_model
from streamer.errors import StreamerError
from streamer.store.store import Store
from tests.daemons import streamer
from tests.local import InlineTrainer
from tests.markets import assert_store_is_whole, market, saved, stored
from tests.shared_data import data
from tests.stores.building import command

pytestmark = pytest.mark.slow
DAY = 86_400 * 10**9
# `streamer`, but it suspends itself once, while it trains for the request that is named first.
SUSPENDING = """
import os, signal, sys
from streamer.adapt.automation import Automation
from streamer.cli import main

request = sys.argv.pop(1)
collect = Automation._collect

def suspending(self, trainer, training):
    if training.tasks[0].request.id.startswith(request):
        Automation._collect = collect
        os.kill(os.getpid(), signal.SIGSTOP)
    collect(self, trainer, training)

Automation._collect = suspending
main()
"""


def days(*seeds, events=2000):
    parts = [market(("A",), events, seed=seed) for seed in seeds]
    for number, part in enumerate(parts):
        part.ts_ns += number * DAY
    return concat(parts)


def verdicts(store):
    found = reversed(Store.existing(store).requests.verdicts())
    return [(each.trigger, each.outcome, each.from_seq, each.model, each.gain) for each in found]


def replay(folder, *arguments):
    """Replay into the folder's store in this process, and give the scores that were printed."""
    return json.loads(command("replay", *arguments, "--store", folder / "store", "--json"))


@pytest.fixture(scope="module", autouse=True)
def in_this_process():
    """Commands that run here leave pytest's signals alone, and train without a new interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamer.launch.Stop", lambda: lambda: False)
        patch.setattr("streamer.launch.tune_interpreter", lambda: None)
        for module in ("streamer.launch", "streamer.adapt.trainer"):
            patch.setattr(f"{module}.Trainer", lambda *_, **__: InlineTrainer())
        yield


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """Four days, through the real command and its trainer process."""
    folder = tmp_path_factory.mktemp("replayed")
    books = days(1, 2, 3, 4)
    file = saved(books, folder / "books.parquet")
    printed = streamer("replay", file, "--store", folder / "store", "--json").stdout
    return folder, books, json.loads(printed)


def test_it_adapts_each_night_and_prints_the_scores_of_its_predictions(replayed):
    folder, books, table = replayed
    assert [(trigger, seq) for trigger, _, seq, *_ in verdicts(folder / "store")] == [
        ("schedule", seq) for seq in (2002, 4002, 6002)
    ]
    assert [outcome for _, outcome, *_ in verdicts(folder / "store")][:2] == ["skipped", "swapped"]
    predictions = stored(folder / "store", "predictions")
    assert predictions.column_names[:10] == [
        "symbol",
        "ts",
        "seq",
        "bid",
        "ask",
        "p_down",
        "p_flat",
        "p_up",
        "direction",
        "model",
    ]
    mids = books.levels[6000:, [0, 2]].mean(axis=1)
    move = 1e4 * (
        np.array([mids[event + 1 : event + 11].mean() for event in range(9, 1990)]) / mids[9:1990]
        - 1
    )
    calls = np.array(
        [CLASSES.index(call) for call in predictions["direction"].to_pylist()[-1991:-10]]
    )
    confusion = scores.confusion(1 + (move > 0.2) - (move < -0.2), calls)
    assert table[-1]["served"] == pytest.approx(
        {"macro_f1": scores.macro_f1(confusion), "mcc": scores.mcc(confusion)}
    )
    joined = joined_outcomes(
        folder / "store", "A", start=datetime.fromtimestamp(books.ts_ns[6000] // 10**9, UTC)
    )
    np.testing.assert_allclose(joined["move_bps"].to_numpy(), [*move, *[np.nan] * 10], atol=1e-4)
    assert joined["scored"].to_pylist() == [True] * 1981 + [False] * 10


def test_later_events_change_no_earlier_prediction_or_adapter(replayed, tmp_path):
    folder, books, _ = replayed
    changed = concat([books[:5000], days(1, 2, 5, 6)[5000:6500]])
    streamer("replay", saved(changed, tmp_path / "books.parquet"), "--store", tmp_path / "store")
    one, two = (
        stored(path / "store", "predictions").filter(pc.field("seq") < 5000)
        for path in (folder, tmp_path)
    )
    assert one == two and one["model"][-1].as_py().startswith("adapter")


def test_a_killed_replay_ends_as_an_unbroken_one(replayed, tmp_path):
    folder, *_ = replayed
    store = tmp_path / "store"
    arguments = ("replay", folder / "books.parquet", "--store", store)
    for request, number in (
        ("schedule-20240104", signal.SIGKILL),
        ("schedule-20240105", signal.SIGTERM),
    ):
        with subprocess.Popen([sys.executable, "-c", SUSPENDING, request, *arguments]) as process:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            try:
                with pytest.raises(StreamerError, match="is in use"):
                    command(*arguments)
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
        assert process.returncode == (0 if number == signal.SIGTERM else -number)
    for run in (streamer, command):
        run(*arguments)
    for kind in ("journal", "predictions", "outcomes"):
        assert stored(store, kind) == stored(folder / "store", kind)
    assert verdicts(store) == verdicts(folder / "store")


def test_an_input_that_has_grown_adds_only_what_is_new(tmp_path, capsys):
    books = market(events=300)
    for rows in (200, 600):
        replay(tmp_path, saved(books[:rows], tmp_path / "books.parquet"))
    assert "passed over 200 books and trades" in capsys.readouterr().err
    assert_store_is_whole(tmp_path / "store", books)


def test_a_base_from_the_journal_replaces_the_old_one_without_a_stop(replayed, daemons, tmp_path):
    folder, *_ = replayed
    model = tmp_path / "new.safetensors"
    command("train", folder / "store", "--out", model, "--layers", "16x5,tabl:8x3")
    new = load_model(model)
    assert [layer.kind for layer in new.spec.layers] == ["bl", "tabl", "tabl"]
    assert new.card.trained_on[0].symbol == "A"
    books = saved(market(("B",), 30_000), tmp_path / "b.parquet")
    daemon = daemons.start("replay", books, "--speed", 3, "--no-adapt")
    daemon.wait_for_events(50)
    daemon.command("base", model)
    daemon.wait_for(lambda: daemon.symbols()["B"]["prediction"]["model"] == new.id)
    daemon.stop()
    predictions = stored(daemons.store, "predictions")
    assert predictions["model"].unique().to_pylist() == [load_model().id, new.id]
    assert predictions["seq"].to_pylist() == list(range(9, 9 + len(predictions)))


def test_the_cnn_on_the_raw_book_is_trained_adapted_and_served(tmp_path, capsys):
    books = saved(days(1, 2, 3, events=3200)[:7000], tmp_path / "books.parquet")
    table = replay(tmp_path, books, "--network", "cnn", "--input", "book")
    assert "training a base on the first 1 day," in capsys.readouterr().err
    assert [row["events"] for row in table] == [3181, 581]
    (verdict,) = Store.existing(tmp_path / "store").requests.verdicts()
    assert verdict.trained_events > 2000 and np.isfinite(verdict.gain)
    assert stored(tmp_path / "store", "predictions")["model"][-1].as_py() == verdict.model


def test_normalised_fi2010_selects_the_papers_preset(tmp_path, capsys):
    file = data("fi2010/zscore/Test_Dst_NoAuction_ZScore_CF_2.txt.xz")
    (row,) = replay(tmp_path, file, "--symbol", "stock1", "--layers", "8x5")
    assert "selects --preset paper" in capsys.readouterr().err
    assert 1900 < row["events"] < 1952 and row["last_move"]["macro_f1"] > 0.6


def test_settings_that_contradict_the_store_are_refused(replayed):
    folder, *_ = replayed
    adapter = next((folder / "store" / "models").glob("adapter*"))
    for flags, cause in (
        (("--horizon", 20), "horizon asks for 20"),
        (("--sample", "changed"), "the store was made with all"),
        (("--base", adapter), "the store's base is"),
        (("--base-days", 1), "the store has base-"),
    ):
        with pytest.raises(StreamerError, match=cause):
            replay(folder, folder / "books.parquet", *flags)


def test_a_finished_replay_is_not_passed_off_as_one_with_other_settings(replayed, tmp_path, capsys):
    folder, books, table = replayed
    store = shutil.copytree(folder / "store", tmp_path / "store")
    for file in (folder / "books.parquet", saved(books[1000:], tmp_path / "part.parquet")):
        with pytest.raises(StreamerError, match="with the setting rank at its default, not 2"):
            replay(tmp_path, file, "--rank", 2)
    assert Store.existing(store).policy().settings["rank"] is None
    assert replay(tmp_path, folder / "books.parquet") == table
    assert "has nothing new" in capsys.readouterr().err


def test_trades_are_one_more_file_for_replay_and_train(tmp_path):
    rows = market(("A",), 3500, trades=True)
    pq.write_table(trades_to_arrow(rows[rows.is_trade]), tmp_path / "trades.parquet")
    files = (saved(rows[~rows.is_trade], tmp_path / "books.parquet"), tmp_path / "trades.parquet")
    model = tmp_path / "base.safetensors"
    command("train", *files, "--out", model, "--horizons", "250ms,2s", "--layers", "8x2")
    base = load_model(model)
    assert [horizon.name for horizon in base.spec.horizons] == ["250ms", "2s"]
    assert base.card.sample == "all"
    (row,) = replay(tmp_path, *files, "--no-adapt")
    assert list(row["r2"]) == ["100ms", "1s", "5s", "30s"] and row["r2"]["100ms"] > 0
    assert len(stored(tmp_path / "store", "trades")) == rows.is_trade.sum()


def test_one_command_gives_a_running_store_of_format_1_its_expected_moves(daemons, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stores" / "format-1.zip", tmp_path / "old")
    shutil.copytree(tmp_path / "old" / "store", daemons.store, dirs_exist_ok=True)
    books = saved(market(("A",), 60_000)[3200:], tmp_path / "books.parquet")
    daemon = daemons.start("replay", books, "--speed", 1)

    def latest():
        return daemon.symbols().get("A", {}).get("prediction") or {}

    daemon.wait_for(lambda: latest().get("seq", 0) > 3200)
    assert latest()["expected_bps_1s"] is None
    daemon.ask("/v1/pause", {"paused": True})  # or it might adapt between the two commands
    daemon.command("unpin", "A")
    daemon.command("base", "--packaged")
    daemon.ask("/v1/pause", {"paused": False})
    daemon.wait_for(lambda: len(verdicts(daemons.store)) >= 3)
    daemon.stop()
    assert [trigger for trigger, *_ in verdicts(daemons.store)[1:3]] == ["new_base", "first"]
    assert Store.existing(daemons.store).requests.verdicts()[-3].trained_events > 2000
    joined = joined_outcomes(daemons.store, "A")
    assert joined["seq"].to_pylist() == list(range(9, 9 + len(joined)))
    assert joined["expected_bps_1s"].is_null().unique().to_pylist() == [True, False]
