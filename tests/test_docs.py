"""The manual's commands run, and its names, links and list of settings are true.

The pages on one subject, such as the store, are run by that subject's tests.
"""

import json
import os
import re
import runpy
import sys
import tomllib
from functools import partial

import pytest
import typer
from msgspec.structs import replace

from benchmarks.forecasts import base
from replay.market import checks
from replay.market.book_table import write_parquet
from replay.wire import rejects
from streamer import load_model
from streamer.cli import app
from streamer.engine.records import prediction_schema
from streamer.settings import Settings, load
from tests.daemons import streamer
from tests.manual import PAGES, ROOT, arguments_of, blocks, commands, shell_lines, text_of
from tests.markets import market
from tests.shared_data import data
from tests.topics import Topics

LEARNING = "docs/learning.md"
FLAGS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts, "--help")}
    for name, command in typer.main.get_command(app).commands.items()
}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def flags_among(words):
    return {word for word in words if word.startswith("--")}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_its_file_and_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_exists(page):
    any_flag = set().union(*FLAGS.values())
    for line in shell_lines(page):
        name, *words = line.removeprefix("streamer ").split() or [""]
        if name.startswith("--"):
            assert flags_among([name, *words]) <= any_flag | {"--version"}, line
        elif name in FLAGS or (line.startswith("streamer ") and name != "COMMAND"):
            assert flags_among(words) <= FLAGS[name], line


@pytest.mark.parametrize("page", PAGES)
def test_every_target_module_file_and_extra_exists(page):
    lines = shell_lines(page)
    targets = re.search(r"^\.PHONY: (.*)", text_of("Makefile"), re.MULTILINE)[1].split()
    for target, *variables in arguments_of("make", lines):
        assert target in targets
        folder = {"bench": "benchmarks", "soak": "benchmarks/soak"}.get(target)
        for part in re.findall(r"ONLY=(\w+)", " ".join(variables)):
            assert f'"{part}"' in text_of(f"{folder}/__main__.py")
    for module, *_ in arguments_of("python -m", lines):
        path = ROOT.joinpath(*module.split("."))
        runs = path.with_suffix(".py").exists() or (path / "__main__.py").exists()
        assert runs or module in sys.stdlib_module_names
    own_path = r"\b(?:adapters|replay|streamer|deploy|tests|docs|examples)/[\w/.-]*"
    for path in re.findall(rf"(?<![\w/-]){own_path}", "\n".join(lines)):
        assert (ROOT / path).exists()
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    for named in re.findall(r"(?:extra\S* `|EXTRAS=|--extras |'\.\[)([a-z\d,]+)", text_of(page)):
        assert set(named.split(",")) <= set(extras)


@pytest.mark.parametrize("page", PAGES)
def test_every_file_of_settings_loads(page, tmp_path):
    written_by_shell = re.findall(r"\.toml <<END\n(.*?)END", text_of(page), re.DOTALL)
    for text in blocks(page, "toml") + written_by_shell:
        (tmp_path / "streamer.toml").write_text(text)
        settings = load(Settings, tmp_path / "streamer.toml", {})
        assert settings.model_fields_set >= set(tomllib.loads(text))


def test_the_readmes_prediction_has_fields_that_are_served():
    (shown,) = blocks("README.md", "json")
    assert set(json.loads(shown)) <= set(prediction_schema(load_model().spec).names)


def test_the_list_of_rejects_is_true():
    table = text_of("docs/data-formats.md").partition("| Rejected as")[2].partition("\n\n")[0]
    reasons = {*rejects.REASONS, *checks.REASONS[checks.REJECTED :]}
    assert set(re.findall(r"`(\w+)`", table)) == reasons


def test_the_list_of_settings_is_true():
    rows = re.findall(
        r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$",
        text_of("docs/settings.md"),
        re.MULTILINE,
    )
    assert {name: (default.lower(), text) for name, default, text in rows} == {
        name: (
            "" if field.default in (None, [], {}) else str(field.default).lower(),
            field.description,
        )
        for name, field in Settings.model_fields.items()
    }


@pytest.mark.slow
def test_the_readmes_commands(brokers, daemons, tmp_path):
    """Those that judge files and run on Kafka. The tutorial's test adapts and rolls back."""
    replay, report = commands("README.md", 1)
    (run,) = commands("README.md", 3)
    (tmp_path / "my-data").mkdir()
    write_parquet([market(("MINE",), 500)], tmp_path / "my-data" / "books.parquet")
    assert "MINE" in streamer(*replay, cwd=tmp_path).stdout
    streamer(*report, cwd=tmp_path)
    assert "MINE" in (tmp_path / "report.html").read_text()
    topics = Topics(brokers)
    own = {"STREAMER_GROUP": topics.group, "STREAMER_OUTPUT_TOPIC": topics.output}
    daemon = daemons.start(*topics.in_place_of_the_manuals(run), env=own)
    topics.send(market(("LIVE",), 20))
    daemon.wait_for_events(20)
    assert "<html" in daemon.get("/")


@pytest.mark.slow
def test_the_command_that_made_the_packaged_base(tmp_path, monkeypatch, capsys):
    """With a few steps of training, on a few stretches of each data set."""
    for name in ("fi2010", "binance", "markets"):
        data(name)
    (arguments,) = arguments_of("python -m benchmarks.forecasts.base", shell_lines(LEARNING))
    (tmp_path / "adapters").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["base", *arguments])
    brief = replace(base.RECIPE, min_steps=5, max_steps=5)
    monkeypatch.setattr(base, "train", partial(base.train, recipe=brief))
    for name, data_set in base.DATA_SETS.items():
        monkeypatch.setitem(base.DATA_SETS, name, data_set._replace(events=2 * base.STRETCH))
    base.main()
    made = load_model(tmp_path / arguments[0])
    assert made.id in capsys.readouterr().out
    packaged = load_model()
    assert made.spec == packaged.spec
    assert made.card.trained_on == packaged.card.trained_on
    assert made.card.data == packaged.card.data
    assert packaged.id in text_of(LEARNING)


@pytest.mark.slow
def test_the_forecast_benchmark_on_its_smallest_market(tmp_path, monkeypatch, capsys):
    data("markets")
    assert any(line.startswith("python -m benchmarks.forecasts") for line in shell_lines(LEARNING))
    monkeypatch.chdir(tmp_path)
    few = ["--markets", "betfair_cricket", "--seeds", "1", "--peer-seeds", "1"]
    monkeypatch.setattr(sys, "argv", ["forecasts", *few])
    runpy.run_module("benchmarks.forecasts", run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"ours.*desk.*lightgbm", printed)
    assert re.search(r"betfair_cricket\W+-?\d+\.\d", printed)


@pytest.mark.slow
def test_the_walk_through_on_kafka(brokers, daemons, tmp_path):
    topics = Topics(brokers)
    simulate, run, publish, status, *others = map(
        topics.in_place_of_the_manuals, commands("docs/kafka.md")
    )
    streamer(*simulate, cwd=tmp_path)
    own = {"STREAMER_GROUP": topics.group, "STREAMER_OUTPUT_TOPIC": topics.output}
    daemon = daemons.start(*run, env=own).ready()
    streamer(*publish, cwd=tmp_path)
    daemon.wait_for_events(15_000)
    here = {"cwd": tmp_path, "env": {"STREAMER_URL": daemon.url}}
    printed = streamer(*status, **here).stdout
    assert len(re.findall(r"^SIM-\d +live ", printed, re.MULTILINE)) == 3, printed
    *_, rollback, _ = [streamer(*command, **here).stdout for command in others]
    assert "rolled back" in rollback
    assert "SIM-1" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_demo_tells_its_story_and_adapting_pays(tmp_path):
    # The demo does not wait for its trainer, which at low priority would starve beside other tests.
    (tmp_path / "sitecustomize.py").write_text("import os; os.nice = lambda increment: 0")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = streamer("demo", env={"PYTHONPATH": paths}).stdout
    story = [
        "is simulated",
        r"Status page: http://127\.0\.0\.1:\d+",
        r"SIM-A .* expected move [+-]\d\.\d\d bp in 1 s",
        "changes its regime",
        "and now serves",
        "What adapting gained",
    ]
    assert re.search(".*".join(story), printed, re.DOTALL), printed
    gains = re.findall(r"R² (\S+)% as served, (\S+)% with the frozen base", printed)
    assert len(gains) == 3
    assert sum(float(served) - float(base) for served, base in gains) > 0
