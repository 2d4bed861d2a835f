"""The report: a store's evidence as one HTML page that loads nothing and runs no script."""

from functools import cache
from importlib.metadata import version

import jinja2

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from streamer.evaluation import findings, report_charts
from streamer.evaluation.answers import QUESTIONS
from streamer.evaluation.class_scores import BANDS
from streamer.evaluation.fitting import FIRST_FIT
from streamer.evaluation.intervals import FEWEST_EVENTS
from streamer.evaluation.peers import PEERS
from streamer.evaluation.report import Report


def render(report: Report) -> str:
    """The page shows the report's figures, and takes only the circumstances from its evidence."""
    return _template().render(**vars(report), **report.overview)


@cache
def _template() -> jinja2.Template:
    """It is kept, because compiling it takes longer than all the rest of a small store's report."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamer.evaluation", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = findings.number
    environment.filters["over"] = lambda above, below: above / below if below else None
    environment.filters["moment"] = report_charts.utc_time
    environment.globals.update(
        BANDS=BANDS,
        CLASSES=CLASSES,
        FEWEST_EVENTS=FEWEST_EVENTS,
        FIRST_FIT=FIRST_FIT,
        FORECASTERS=FORECASTERS,
        PEERS=PEERS,
        QUESTIONS=QUESTIONS,
        charts=report_charts,
        counted=findings.counted,
        version=version("lob-streamer"),
        zip=zip,
    )
    return environment.get_template("report.html")
