"""The manual's commands run, and its list of settings is true."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from streamer.cli import app
from streamer.settings import Settings, load
from tests.daemons import streamer
from tests.topics import Topics

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(block):
    lines = block.replace("\\\n", " ").replace(".venv/bin/", "").splitlines()
    return [
        shlex.split(line.removesuffix("&"), comments=True)[1:]
        for line in lines
        if line.startswith("streamer ")
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_its_flags_and_every_link_its_file(page, tmp_path):
    known = typer.main.get_command(app).commands
    for name, *words in commands("".join(blocks(page, "sh"))):
        flags = {
            flag
            for parameter in known[name].params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= flags | {"--help"}
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for block in blocks(page, "toml"):
        (tmp_path / "streamer.toml").write_text(block)
        load(Settings, tmp_path / "streamer.toml", {})


def test_the_list_of_settings_is_true():
    rows = re.findall(
        r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$",
        (ROOT / "docs" / "settings.md").read_text(),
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
def test_the_walk_through_on_kafka(brokers, daemons, tmp_path):
    topics = Topics(brokers)
    block = blocks("kafka.md", "sh")[0].replace("127.0.0.1:9092", brokers)
    block = block.replace("--topic books", f"--topic {topics.name}")
    simulate, run, publish, status, *others = commands(block)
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
def test_the_demo_tells_its_story_and_adapting_pays():
    printed = streamer("demo").stdout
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
