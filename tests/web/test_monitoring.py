"""The dashboards and the alerts, against a real Prometheus that scrapes two stores' daemons."""

import json
import re
import runpy
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml
from msgspec.structs import replace

from replay.market.books import BID_PX
from streamer.evaluation.outcomes import joined_outcomes
from tests.broker import free_port
from tests.daemons import wait_for
from tests.local import ask, swapping
from tests.signals import among
from tests.web.rigs import MANUAL, MARKUP, ROOT, books, in_process, program

pytestmark = pytest.mark.slow
DEPLOY = ROOT / "deploy"
SYMBOLS = (MARKUP, "PLAIN")
BOARDS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in (DEPLOY / "grafana/dashboards").glob("*.json")
}
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
VARIABLES = {
    "$__range": "10m",
    "$__rate_interval": "10m",
    "$window": "10m",
    "$job": "lob-streamer",
    "$horizon": "1s",
    "${symbol:raw}": MARKUP,
}


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.moment = ""  # at which queries are evaluated; empty for the present

    def query(self, expression):
        """Each series' labels and value, as Grafana would ask."""
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        form = urlencode({"query": expression, "time": self.moment}).encode()
        with urllib.request.urlopen(f"http://{self.address}/api/v1/query", form, 60) as answer:
            found = json.load(answer)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def wait_for_scrapes(self, jobs):
        def scraped():
            with suppress(OSError):
                return len(self.query(f"timestamp(streamer_connected) > {since}")) == jobs

        since = time.time()
        wait_for(scraped)

    def stay_at_a_scrape(self, condition):
        """Evaluate all later queries at a scrape that succeeded, and at which the condition held.

        A scrape that takes longer than its short interval fails, and hides every series until the
        next one.
        """

        def holds():
            self.moment = ""
            if scrapes := self.query('timestamp(streamer_connected{job="$job"})'):
                self.moment = scrapes[0][1]
            return scrapes and self.query(condition)

        wait_for(holds)


@contextmanager
def scraping(folder, ports):
    """The stack's own configuration, but for the targets and the pace."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    name = config["scrape_configs"][0]["job_name"]
    config["scrape_configs"] = [
        {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        for job, port in zip((name, f"{name}-trial"), ports, strict=True)
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    server = Prometheus()
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=series"]
    command.append(f"--web.listen-address={server.address}")
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Prometheus has seen swaps, a rollback, a pin, a reject, lost messages and a stalled store.

    The second store has symbols of the same names, which no dashboard may count in.
    """
    folder = tmp_path_factory.mktemp("watched")
    with (
        in_process(folder / "store", swapping(0.3), schedule="0 0 1 1 *") as daemon,
        in_process(folder / "trial", adapt=False) as trial,
        scraping(folder, [daemon.port, trial.port]) as prometheus,
    ):
        for each in (daemon, trial):
            each.serve(books(SYMBOLS, 1))
        prometheus.wait_for_scrapes(2)
        trial.serve(books(SYMBOLS, 500, 0.001, seed=5))
        daemon.serve(books(SYMBOLS, 3_100, 0.001, trades=True, rate=10))
        daemon.daemon.store.amend(lambda policy: replace(policy, pinned=(MARKUP,)))
        daemon.settle()
        later = books(SYMBOLS, 1_500, 0.088, trades=True, rate=10)
        later.levels[np.flatnonzero(~later.is_trade)[100], BID_PX] *= 2
        daemon.serve(later)
        assert ask(daemon.replay, "rollback", "PLAIN").outcome == "rolled_back"
        daemon.serve(books(["PLAIN"], 600, 0.13, trades=True, rate=10))
        signalled = books([MARKUP], 20, 0.13, rate=10)
        daemon.serve(among(signalled, alpha=np.arange(20)))
        daemon.daemon.meter.lost_messages += 1
        daemon.daemon.meter.store_stalled("a test")
        prometheus.stay_at_a_scrape(
            f"count(timestamp(streamer_connected) > {time.time()}) == 2"
            ' and on() ALERTS{job="$job", alertstate="firing"}'
        )
        rows = [
            row
            for symbol in SYMBOLS
            for row in joined_outcomes(daemon.daemon.store, symbol, None, None)
            .drop_columns("ts")
            .to_pylist()
            if row["scored"]
        ]
        yield SimpleNamespace(query=prometheus.query, daemon=daemon, rows=rows)


def queries(board):
    for panel in board["panels"]:
        yield from ((panel["title"], target["expr"]) for target in panel.get("targets", ()))
    yield from ((each["name"], each["expr"]) for each in board["annotations"]["list"])


def shown(watched, board, title, label):
    series = watched.query(dict(queries(BOARDS[board]))[title])
    return {labels[label]: value for labels, value in series}


def f1_of(rows, forecaster):
    call = "direction" if forecaster == "served" else forecaster
    each_class = []
    for name in ("down", "flat", "up"):
        hits = sum(row["label"] == name == row[call] for row in rows)
        either = sum((row["label"] == name) + (row[call] == name) for row in rows)
        each_class.append(2 * hits / max(either, 1))
    return float(np.mean(each_class))


def promtool(*arguments, **options):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["overview", "symbol"])
def test_every_panel_and_annotation_has_data_of_its_own_store_only(watched, name):
    for title, expression in queries(BOARDS[name]):
        assert not re.search(r'streamer_\w+\b(?!{job="\$job")', expression), title
        if title.startswith("Rollbacks"):
            expression = expression.replace("${symbol:raw}", "PLAIN")
        values = [value for _, value in watched.query(expression)]
        assert values, (title, expression)
        assert np.isfinite(values).all(), (title, expression)


@pytest.mark.parametrize("name", ["overview", "symbol"])
@pytest.mark.parametrize("title", ["Macro-F1", "Macro-F1 over the time range"])
def test_the_dashboards_f1_is_that_of_the_stored_predictions(watched, name, title):
    rows = [row for row in watched.rows if name == "overview" or row["symbol"] == MARKUP]
    expected = {forecaster: f1_of(rows, forecaster) for forecaster in ("served", "base", "naive")}
    assert len(set(expected.values())) == 3
    assert shown(watched, name, title, "forecaster") == pytest.approx(expected, abs=1e-9)


def test_the_gain_by_symbol_is_that_of_the_stored_predictions(watched):
    expected = {}
    for symbol in SYMBOLS:
        rows = [row for row in watched.rows if row["symbol"] == symbol]
        expected[symbol] = 100 * (f1_of(rows, "served") - f1_of(rows, "base"))
    assert shown(watched, "overview", "Served less base", "symbol") == pytest.approx(expected)


def test_the_dashboards_signal_is_that_of_the_status(watched):
    status = watched.daemon.symbols()[MARKUP]
    r2 = {name: score["r2"] for name, score in status["moves"]["1s"].items()}
    assert shown(watched, "symbol", "R², $horizon ahead", "forecaster") == r2
    slopes = {name: scores["served"]["slope"] for name, scores in status["moves"].items()}
    known = {name: slope for name, slope in slopes.items() if slope is not None}
    assert "1s" in known
    assert shown(watched, "symbol", "Slope", "horizon") == known
    expected = shown(watched, "overview", "Latest expected move", "symbol")
    assert expected[MARKUP] == status["prediction"]["expected_bps_1s"]


def test_all_that_alerts_and_menus_select_exists(watched):
    menus = [each["query"] for each in BOARDS["symbol"]["templating"]["list"]]
    text = " ".join([*menus, *(rule["expr"] for rule in RULES)])
    # A symbol has a series only for the flags that it has. The count has one for each.
    text = text.replace("streamer_symbol_flag", "streamer_flagged_symbols")
    for selector in set(re.findall(r"\b(?:streamer_\w+|up\b)(?:{.*?})?", text)):
        assert watched.query(selector), selector


def test_the_metrics_follow_prometheus_rules(watched):
    promtool("check", "metrics", input=watched.daemon.get("/metrics"))


def test_the_manual_lists_every_metric_with_its_labels(watched):
    exported = {}
    metrics = watched.daemon.get("/metrics")
    for name, kind in re.findall(r"^# TYPE streamer_(?!process)(\w+) (\w+)", metrics, re.M):
        assert (kind == "counter") == name.endswith("_total")
        series = watched.query(f"streamer_{name}{'_count' * (kind == 'histogram')}")
        names = {label for labels, _ in series for label in labels}
        exported[name] = names - {"__name__", "job", "instance"}
    table = MANUAL.partition("## Metrics")[2].partition("\n## ")[0]
    listed = {
        name: set(re.findall(r"\w+", labels))
        for names, labels in re.findall(r"^\|([^|]*)\|([^|]*)\|", table, re.M)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert listed.pop("symbol_delay_seconds") == {"symbol"}  # a replay has no such series
    assert exported.pop("symbol_delay_seconds") == set()
    assert listed == exported


def test_every_alert_fires_and_is_quiet_where_it_should():
    cases = DEPLOY / "prometheus/alerts.test.yml"
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", cases)
    alerts = {rule["alert"] for rule in RULES if rule["annotations"]["runbook"]}
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == alerts
    table = MANUAL.partition("| Fires when |")[2]
    listed = re.findall(r"^\| `(\w+)` \|.*\| (\w*) ?\| (\w+) \|$", table, re.M)
    assert sorted(listed) == sorted(
        (rule["alert"], rule.get("for", "").removesuffix("m"), rule["labels"]["severity"])
        for rule in RULES
    )


# Grafana 12 still provisions the first schema.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboards_are_those_that_the_script_builds(monkeypatch):
    monkeypatch.syspath_prepend(DEPLOY / "grafana")
    built = runpy.run_path(str(DEPLOY / "grafana/build.py"))["dashboards"]()
    assert {name.removesuffix(".json"): json.loads(text) for name, text in built.items()} == BOARDS


def test_every_axis_has_a_unit():
    panels = [panel for board in BOARDS.values() for panel in board["panels"]]
    units = {
        each["fieldConfig"]["defaults"]["unit"] for each in panels if each["type"] == "timeseries"
    }
    assert units
    assert not units & {"", "none", "short"}
