"""The tutorial's own commands run against Kafka, and print what the page says they do."""

import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.daemons import STREAMER, streamer
from tests.manual import blocks
from tests.topics import Topics

PAGE = "docs/tutorial.md"


class Desk:
    """Follows the page in a folder, with a broker and topics of the test's own."""

    def __init__(self, folder, topics):
        self.folder = folder
        self.topics = topics
        self.env = {}
        self.outputs = iter(blocks(PAGE, "text"))

    def commands(self, block):
        """Make the block's folders, and give the arguments of its `streamer` commands."""
        found = []
        for line in block.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line)
            if program == "mkdir":
                self.folder.joinpath(*arguments).mkdir()
            else:
                assert program == "streamer"
                found.append(self.topics.in_place_of_the_manuals(arguments))
        return found

    def run(self, block):
        """What the block prints, and the output that the page shows for it."""
        done = [streamer(*each, cwd=self.folder, env=self.env) for each in self.commands(block)]
        return "".join(each.stdout for each in done), next(self.outputs)

    @contextmanager
    def running(self, *command):
        """Run a command as in a terminal of its own. Gives the file of what it prints."""
        terminal = self.folder / f"terminal-{len(list(self.folder.iterdir()))}"
        with terminal.open("w") as file:
            child = subprocess.Popen(command, cwd=self.folder, stdout=file)
        try:
            yield terminal
        finally:
            child.kill()
            child.wait()


def assert_reads_like(printed, shown):
    """The words of each line that is shown were printed. Figures depend on the processor."""

    def lines(text):
        masked = re.sub(r"(adapter|base)-\w{16}|(?<!SIM-)(?<![\w,.])[-+−]?\d[\d,.]*", "#", text)
        masked = masked.replace("# ms", "# s")
        return {frozenset(re.findall(r"[^\s,.]+", line)) for line in masked.splitlines()}

    assert lines(shown.replace("...\n", "")) <= lines(printed), printed


def serving(models):
    return dict(re.findall(r"^(SIM-\d) +(\S+) +serving", models, re.MULTILINE))


@pytest.mark.slow
def test_from_a_folder_of_books_to_live_quotes(brokers, daemons, tmp_path):
    _, monday, replay, report, kafka, run, tuesday, status, adapt, rollback, wednesday, loop = (
        blocks(PAGE, "sh")
    )
    assert (kafka, loop) == ("make kafka\n", "python quote.py\n")
    topics = Topics(brokers)
    desk = Desk(tmp_path, topics)

    # Monday: the files, the replay and the report.
    printed, shown = desk.run(monday)
    assert printed == shown
    printed, shown = desk.run(replay)
    assert_reads_like(printed, shown)
    assert float(re.search(r"\(mean\) +11,962 +\S+ +(\S+)%", printed)[1]) > 30  # R² at 1 s
    printed, shown = desk.run(report)
    assert all(question in printed for question in re.findall(r"^\S.*", shown, re.MULTILINE)[:5])
    assert "foresee the move?\n  Yes." in printed
    assert "maker?\n  The forecast improves the fills." in printed
    assert "SIM-1" in (tmp_path / "report.html").read_text()

    # Tuesday: live, on a market that Monday's adapters get wrong.
    own = {"STREAMER_GROUP": topics.group, "STREAMER_OUTPUT_TOPIC": topics.output}
    daemon = daemons.start(*desk.commands(run)[0], env=own).ready()
    desk.env = {"STREAMER_URL": daemon.url}
    printed, shown = desk.run(tuesday)
    assert printed == shown
    daemon.wait_for_events(24_000)
    daemon.wait_for(lambda: all(each["flags"] for each in daemon.symbols().values()))
    assert_reads_like(*desk.run(status))
    mondays = {symbol: each["model"] for symbol, each in daemon.symbols().items()}

    printed, shown = desk.run(adapt)
    assert_reads_like(printed, shown)
    printed, shown = desk.run(rollback)
    assert_reads_like(printed, shown)
    models = serving(printed)
    assert models["SIM-2"] == mondays["SIM-2"]
    assert models["SIM-1"] != mondays["SIM-1"]

    # Wednesday: the loop quotes while the feed runs.
    simulate, publish = desk.commands(wednesday)
    streamer(*simulate, cwd=tmp_path)
    (source,) = blocks(PAGE, "python")
    source = source.replace("127.0.0.1:9092", brokers).replace("lob.predictions", topics.output)
    with (
        desk.running(sys.executable, "-u", "-c", source) as terminal,
        desk.running(*STREAMER, *publish),
    ):
        daemon.wait_for(lambda: terminal.read_text().count("we quote") >= 5)
    quoted = re.findall(r"^market .*\n", terminal.read_text(), re.MULTILINE)
    assert_reads_like("".join(quoted), next(desk.outputs))
    for line in quoted:
        bid, ask, move, width, our_bid, our_ask = map(float, re.findall(r"-?\d+\.\d+", line))
        assert our_bid <= bid < ask <= our_ask
        assert width > 0
        centre = (bid + ask) / 2 * (1 + move / 10_000)
        assert abs((our_bid + our_ask) / 2 - centre) <= 0.01
    newest = {each["symbol"]: each["model"] for each in daemon.get("/v1/predictions")}
    assert newest == models
