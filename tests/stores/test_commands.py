"""The commands of docs/store.md, on a folder and on S3."""

import re
import shlex
from pathlib import Path

import pytest

from streamer import joined_outcomes
from streamer.errors import StreamerError
from streamer.store.store import Store
from tests.daemons import streamer
from tests.local import ask, local, swapping
from tests.markets import market
from tests.s3 import new_location
from tests.stores.building import command, rot

pytestmark = pytest.mark.slow
MANUAL = Path(__file__).parents[2] / "docs" / "store.md"


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with local(tmp_path / "store", swapping(), adapt=False) as replay:
        rows = market(("A",), 3_500, trades=True)
        replay.serve(rows[:-300])
        assert ask(replay, "adapt").outcome == "swapped"
        replay.serve(rows[-300:])
    return tmp_path / "store"


def test_the_manuals_commands_back_up_check_and_fork(replayed):
    lines = re.search(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].splitlines()
    printed = [command(*shlex.split(line)[1:]) for line in lines]
    assert [re.sub(r"\d+", "N", each) for each in printed] == [
        "copied store to backup\n",
        "backup is whole: N files checked\n",
        "forked store to trial\n",
    ]
    assert joined_outcomes("backup").equals(joined_outcomes("store"))
    assert joined_outcomes("trial").equals(joined_outcomes("store"))


def test_verify_fails_with_the_files_name_until_the_loss_is_accepted(replayed):
    rot(rotten := min(replayed.glob("journal/replay/*")))
    done = streamer("verify", replayed, check=False)
    assert done.returncode == 1 and f"{rotten} is damaged" in done.stdout
    assert done.stderr == f"error: {replayed} is not whole: 1 problem\n"
    assert "is whole" in command("verify", replayed, "--repair")
    assert (replayed / "lost+found" / rotten.relative_to(replayed)).exists()


def test_a_report_is_not_written_over_the_store(replayed):
    with pytest.raises(StreamerError, match="belongs to the store"):
        command("report", replayed, "--out", replayed / "store.json")
    assert "is whole" in command("verify", replayed)


def test_a_replay_of_a_store_predicts_what_the_store_did(tmp_path):
    rows = market(("A", "B"), 400, trades=True)
    late = rows.is_trade & (rows.origin % 3 == 0)
    rows.ts_ns[late] -= 10**9
    with local(tmp_path / "live", adapt=False) as replay:
        replay.serve(rows[:500])
        replay.serve(rows[500:])
    streamer("replay", tmp_path / "live", "--store", tmp_path / "again", "--no-adapt")
    live, again = (Store.existing(tmp_path / name) for name in ("live", "again"))
    assert again.count_rows("trades") == live.count_rows("trades") != {}
    assert joined_outcomes(again.location).equals(joined_outcomes(live.location))


def test_every_command_takes_a_store_on_s3(replayed, s3):
    moved = new_location()
    command("copy", replayed, moved)
    assert joined_outcomes(moved).equals(joined_outcomes(replayed))
    assert "refused (UTC)" in command("rejects", moved)
    command("report", moved, "--out", "report.html")
    assert "s3://" in command("compare", moved, replayed)
    # Its journal is the input of a replay that trains from S3, and writes to it.
    again = new_location()
    streamer("replay", moved, "--store", again)
    (verdict,) = Store.existing(again).requests.verdicts()
    assert verdict.trigger == "first" and verdict.trained_events > 2_000
    assert "is whole" in command("verify", again)
    command("copy", again, "back")
    assert joined_outcomes("back")["seq"].to_pylist() == list(range(9, 3_500))
