"""Settings, and the one line that each mistake gets."""

import socket
import sys
from importlib.metadata import version

import pyarrow.parquet as pq
import pytest

from streamer import logs
from streamer.cli.serve import show_scores
from streamer.errors import StreamerError
from streamer.settings import Settings, load
from tests.broker import free_port
from tests.daemons import streamer
from tests.evaluation.pages import run
from tests.local import local
from tests.markets import market, saved


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    config = tmp_path / "streamer.toml"
    config.write_text(
        'rank = 1\nseed = 1\ngroup = "file"\n'
        "[kafka]\na = 1\nb = 1\n"
        '[[markets]]\ntimezone = "Asia/Tokyo"'
    )
    for name, value in {"RANK": "2", "SEED": "2", "KAFKA__B": "2", "BROKERS": "a:1,b:2"}.items():
        monkeypatch.setenv(f"STREAMER_{name}", value)
    settings = load(Settings, config, {"rank": "3", "kafka": ["c=x=y"]})
    assert (settings.rank, settings.seed, settings.group, settings.brokers) == (
        3,
        2,
        "file",
        ["a:1", "b:2"],
    )
    assert (settings.kafka, settings.markets[0].timezone) == (
        {"a": 1, "b": "2", "c": "x=y"},
        "Asia/Tokyo",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("shedule = 1", "unknown setting shedule in .* did you mean schedule"),
        ("rank = 0", "wrong setting rank: "),
        ("keep_days = nan", "wrong setting keep_days: "),
        ('schedule = "daily"', "is not cron"),
        ('schedule_timezone = "Mars"', "is not a time zone"),
        ('sample = "often"', "must be all, changed"),
        ('layers = "64,64"', "must be up to eight layers"),
        ('listen = "8000"', "must be HOST:PORT"),
        ('[[markets]]\nhours = "9 to 5"', "hours must look like"),
        ('[[markets]]\nzone = "UTC"', "wrong setting markets.0.zone"),
        ("kafka = 3", "wrong setting kafka"),
        ("rank = ", "cannot be read"),
    ],
)
def test_a_wrong_setting_is_named(text, cause, tmp_path):
    (tmp_path / "streamer.toml").write_text(text)
    with pytest.raises(StreamerError, match=cause):
        load(Settings, tmp_path / "streamer.toml", {})


def test_a_tilde_in_a_setting_is_the_home_unless_such_a_folder_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    settings = load(Settings, None, {"store": "~/new", "base": "~/base"})
    assert (settings.store, settings.base) == (str(tmp_path / "home/new"), tmp_path / "home/base")
    (tmp_path / "~/old").mkdir(parents=True)
    assert load(Settings, None, {"store": "~/old"}).store == "~/old"


def test_an_unknown_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("STREAMER_STROE", "x")
    with pytest.raises(StreamerError, match="STREAMER_STROE; did you mean store"):
        load(Settings, None, {})


def test_a_variable_adds_one_key_to_a_table_and_an_empty_one_counts_as_unset(monkeypatch):
    given = {"KAFKA__B": "2", "KAFKA": '{"a": 1, "b": 1}', "EXCHANGE_OPTIONS__X": "y", "RANK": ""}
    for name, value in given.items():
        monkeypatch.setenv(f"STREAMER_{name}", value)
    settings = load(Settings, None, {})
    assert (settings.kafka, settings.exchange_options) == ({"a": 1, "b": "2"}, {"x": "y"})
    assert settings.rank is None


def test_a_simulated_market_has_trades_and_begins_when_asked(tmp_path):
    flags = ("--events", "200", "--start", "2025-03-04T10:00+01:00", "--trades-out", "t.parquet")
    run("simulate", "--out", "b.parquet", *flags, cwd=tmp_path)
    books, trades = (pq.read_table(tmp_path / name) for name in ("b.parquet", "t.parquet"))
    assert len(books) == 600 and len(trades) > 0
    assert f"{books['ts'].to_numpy()[0]}".startswith("2025-03-04T09:00:00")


def test_it_tells_its_version():
    assert run("--version") == f"lob-streamer {version('lob-streamer')}\n"


def test_a_progress_bar_leaves_the_lines_of_the_log_whole(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    line = " ".join(["word"] * 100)
    with logs.progress("working"):
        print(line, file=sys.stderr)
    assert line in capsys.readouterr().err


def test_the_scores_name_the_symbols_that_have_none(tmp_path, capsys):
    with local(tmp_path, adapt=False) as replay:
        replay.serve(market(("LONG",), 100))
        replay.serve(market(("SHORT",), 12))
    show_scores(tmp_path, as_json=False)
    printed = capsys.readouterr().out
    assert " LONG " in printed
    assert (
        "No scores for SHORT: the base has trained on these events, or they are too few" in printed
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("replay missing.csv", "missing.csv"),
        ("replay garbage.csv", "garbage.csv"),
        ("replay books.parquet --base garbage.csv", "not a lob-streamer model"),
        ("replay books.parquet --listen {busy}", "cannot listen on {busy}: Address already in use"),
        ("replay books.parquet --no-such-flag", "No such option"),
        ("convert books.parquet --out books.parquet", "both read and written"),
        ("simulate --config empty.toml --out empty.toml", "both read and written"),
        ("publish books.parquet --brokers {closed} --topic t", "cannot reach Kafka at {closed}"),
        ("run --brokers {closed} --topic t --kafka no_such=1", "no setting no_such"),
        ("run --brokers {closed} --topic t --kafka enable.auto.commit=true", "the daemon's own"),
        ("run --brokers {closed} --topic lob.*", "takes in the output topic"),
        ("run --topic t", "brokers is missing"),
        ("status --url {closed}", "no daemon answers at http://{closed}"),
    ],
)
def test_a_mistake_gets_one_line(command, cause, tmp_path):
    saved(market(events=20), tmp_path / "books.parquet")
    (tmp_path / "empty.toml").touch()
    (tmp_path / "garbage.csv").write_text("a,b\n1,2\n")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        places = {
            "busy": f"127.0.0.1:{busy.getsockname()[1]}",
            "closed": f"127.0.0.1:{free_port()}",
        }
        env = {"STREAMER_LISTEN": "127.0.0.1:0"}
        done = streamer(*command.format(**places).split(), check=False, cwd=tmp_path, env=env)
    (line,) = [line for line in done.stderr.splitlines() if '"level": "info"' not in line]
    assert done.returncode and line.startswith("error: ") and cause.format(**places) in line
