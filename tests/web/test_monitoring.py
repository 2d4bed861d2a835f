"""The dashboards and the alerts, against a real Prometheus that scrapes a replay."""

import json
import re
import runpy
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import yaml

from tests.broker import free_port
from tests.daemons import Daemons, wait_for
from tests.evaluation.stores import (
    DEPLOY,
    LATER_NS,
    MARKUP,
    ROOT,
    SYMBOLS,
    f1_of,
    held_open,
    program,
    stored,
)

BOARDS = {
    path.stem: json.loads(path.read_text())
    for path in (DEPLOY / "grafana/dashboards").glob("*.json")
}
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
MANUAL = (ROOT / "docs/operating.md").read_text(encoding="utf-8")
VARIABLES = {
    "$__range": "10m",
    "$__rate_interval": "10m",
    "$window": "10m",
    "${symbol:raw}": MARKUP,
}
EVENTS = 2_000


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def query(self, expression):
        """Each series' labels and value, as Grafana would ask."""
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        url = f"http://{self.address}/api/v1/query"
        with urllib.request.urlopen(
            url, urlencode({"query": expression}).encode(), timeout=60
        ) as answer:
            return [
                (each["metric"], float(each["value"][1]))
                for each in json.load(answer)["data"]["result"]
            ]

    def wait_for(self, expression):
        def holds():
            try:
                return self.query(expression)
            except OSError:
                return False

        wait_for(holds, what=lambda: expression)


@contextmanager
def scraping(folder, port):
    """The stack's own configuration, but for the target and the pace."""
    config, server = (
        yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text()),
        Prometheus(),
    )
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=series"]
    with subprocess.Popen(
        [*command, f"--web.listen-address={server.address}"], cwd=folder
    ) as process:
        try:
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def watched(copied, tmp_path_factory):
    """After a replay with adapters, a crossed book and a rollback, all of which Prometheus has seen from the start."""
    with Daemons(tmp_path_factory.mktemp("watched")) as daemons:
        copied(daemons.store)
        books = held_open(
            daemons.folder / "books.parquet", SYMBOLS, EVENTS, lead_seconds=3, crossed=1
        )
        daemon = daemons.start("replay", books, "--speed", 1, "--commit-seconds", 0.5)
        daemon.process.send_signal(signal.SIGSTOP)
        with scraping(daemons.folder, daemon.port) as prometheus:
            prometheus.wait_for("up")
            daemon.process.send_signal(signal.SIGCONT)
            prometheus.wait_for(f"streamer_events_total == {2 * EVENTS - 2}")
            daemon.ask("/v1/rollbacks", {"symbol": "PLAIN"})  # which commits all before it
            prometheus.wait_for('streamer_verdicts_total{outcome="rolled_back"} == 1')
            prometheus.wait_for(f"timestamp(streamer_confusion_total) > {time.time()}")
            yield (
                prometheus,
                daemon,
                [row for row in stored(daemons.store) if row["scored"] and row["ts"] >= LATER_NS],
            )


def queries(board):
    yield from (
        (panel["title"], target["expr"])
        for panel in board["panels"]
        for target in panel.get("targets", ())
    )
    yield from ((each["name"], each["expr"]) for each in board["annotations"]["list"])


def promtool(*arguments, **options):
    done = subprocess.run(
        [program("promtool"), *arguments], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["overview", "symbol"])
def test_every_panel_and_annotation_has_data(watched, name):
    prometheus = watched[0]
    for title, expression in queries(BOARDS[name]):
        if title.startswith("Rollbacks"):
            expression = expression.replace("${symbol:raw}", "PLAIN")
        values = [value for _, value in prometheus.query(expression)]
        assert values and all(abs(value) < float("inf") for value in values), (title, expression)


@pytest.mark.parametrize("name", ["overview", "symbol"])
@pytest.mark.parametrize("title", ["Macro-F1", "Macro-F1 over the time range"])
def test_the_dashboards_f1_is_that_of_the_stored_predictions(watched, name, title):
    prometheus, _, rows = watched
    rows = [row for row in rows if name == "overview" or row["symbol"] == MARKUP]
    expected = {forecaster: f1_of(rows, forecaster) for forecaster in ("served", "base", "naive")}
    shown = {
        labels["forecaster"]: value
        for labels, value in prometheus.query(dict(queries(BOARDS[name]))[title])
    }
    assert len(rows) > 1_500 and len(set(expected.values())) == 3
    assert shown == pytest.approx(expected, abs=1e-9)


def test_the_gain_by_symbol_is_that_of_the_stored_predictions(watched):
    prometheus, _, rows = watched
    own = {symbol: [row for row in rows if row["symbol"] == symbol] for symbol in SYMBOLS}
    shown = prometheus.query(dict(queries(BOARDS["overview"]))["Served less base"])
    expected = {
        symbol: 100 * (f1_of(own[symbol], "served") - f1_of(own[symbol], "base"))
        for symbol in SYMBOLS
    }
    assert {labels["symbol"]: value for labels, value in shown} == pytest.approx(expected)


def test_all_that_alerts_and_menus_select_exists(watched):
    menus = [each["query"] for each in BOARDS["symbol"]["templating"]["list"]]
    text = " ".join([*menus, *(rule["expr"] for rule in RULES)])
    for selector in set(re.findall(r"\b(?:streamer_\w+|up\b)(?:{.*?})?", text)):
        assert watched[0].query(selector), selector


def test_the_metrics_follow_prometheus_rules(watched):
    promtool("check", "metrics", input=watched[1].get("/metrics"))


def test_the_manual_lists_every_metric_with_its_type_and_labels(watched):
    exported = {}
    for name, kind in re.findall(
        r"^# TYPE streamer_(?!process)(\w+) (\w+)", watched[1].get("/metrics"), re.M
    ):
        series = watched[0].query(f"streamer_{name}{'_count' * (kind == 'histogram')}")
        exported[name] = (
            kind,
            {label for labels, _ in series for label in labels} - {"__name__", "job", "instance"},
        )
    rows = re.findall(r"^\| `streamer_(\w+)` \| (\w+) \|([^|]*)\|", MANUAL, re.M)
    assert {
        name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows
    } == exported


def test_every_alert_fires_and_is_quiet_where_it_should():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", cases := DEPLOY / "prometheus/alerts.test.yml")
    alerts = {rule["alert"] for rule in RULES if rule["annotations"]["runbook"]}
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == alerts
    assert set(re.findall(r"^\| `(Streamer\w+)`", MANUAL, re.M)) == alerts


@pytest.mark.filterwarnings(
    "ignore:Prefer using dashboardv2"
)  # Grafana 12 provisions the first schema
def test_the_committed_dashboards_are_those_that_the_script_builds():
    built = runpy.run_path(str(DEPLOY / "grafana/build.py"))["dashboards"]()
    assert {name.removesuffix(".json"): json.loads(text) for name, text in built.items()} == BOARDS


def test_every_axis_has_a_unit():
    graphs = [
        panel
        for board in BOARDS.values()
        for panel in board["panels"]
        if panel["type"] == "timeseries"
    ]
    assert graphs and all(
        panel["fieldConfig"]["defaults"]["unit"] not in ("", "none", "short") for panel in graphs
    )
