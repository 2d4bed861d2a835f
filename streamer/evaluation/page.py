"""The report: a store's evidence as one HTML page that loads nothing and runs no script."""

from importlib.metadata import version
from typing import Any

import jinja2

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from streamer.evaluation import findings, report_charts
from streamer.evaluation.class_scores import BANDS
from streamer.evaluation.fitting import FIRST_FIT
from streamer.evaluation.intervals import FEWEST_EVENTS
from streamer.evaluation.peers import PEERS
from streamer.evaluation.report import Report

_NAMES = {
    "served": "served",
    "base": "base",
    "naive": "naive",
    "free": "served, at the mid and with no fee",
}


def render(report: Report) -> str:
    evidence = report.evidence
    shown = {"symbols": evidence.symbols, "spec": evidence.spec, "terms": evidence.terms}
    return _template().render(**vars(report), **shown, names=_NAMES)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamer.evaluation", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": findings.number,
        "over": _over,
        "moment": report_charts.utc_time,
    }
    shared: dict[str, Any] = {
        "BANDS": BANDS,
        "CLASSES": CLASSES,
        "FEWEST_EVENTS": FEWEST_EVENTS,
        "FIRST_FIT": FIRST_FIT,
        "FORECASTERS": FORECASTERS,
        "PEERS": PEERS,
        "charts": report_charts,
        "counted": findings.counted,
        "version": version("lob-streamer"),
        "zip": zip,
    }
    environment.globals |= shared
    return environment.get_template("report.html")


def _over(above: float, below: float) -> float | None:
    return above / below if below else None
