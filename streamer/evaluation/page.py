"""The report: a store's evidence as one HTML page that loads nothing and runs no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jinja2

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from streamer.errors import StreamerError
from streamer.evaluation import report_charts
from streamer.evaluation.class_scores import BANDS
from streamer.evaluation.evidence import Evidence, Swap
from streamer.evaluation.fitting import FIRST_FIT
from streamer.evaluation.frozen import FirstAdapter
from streamer.evaluation.intervals import FEWEST_EVENTS
from streamer.evaluation.peers import PEERS
from streamer.evaluation.summary import Summary
from streamer.evaluation.taker import Terms
from streamer.store.requests import Verdict
from streamer.store.store import Store

_MOST_SWAPS = 200
_MOST_VERDICTS = 20_000


def render(
    store: Store, symbol: str | None, terms: Terms, first_adapters: Mapping[str, FirstAdapter]
) -> str:
    """The report on the whole store, or on one symbol of it."""
    evidence = Evidence(store, symbol, terms, first_adapters)
    if symbol is not None and not evidence.symbols:
        raise StreamerError(
            f"the store {store.location} has no predictions of a symbol called {symbol!r}"
        )
    summary = Summary(evidence) if evidence.symbols else None
    verdicts = store.requests.verdicts(symbol, _MOST_VERDICTS)
    swaps = sorted((swap for each in evidence.symbols for swap in each.swaps), reverse=True)
    names = {
        "served": "served",
        "base": "base",
        "naive": "naive",
        "free": "served, at the mid and with no fee",
    }
    return _template().render(
        evidence=evidence,
        symbols=evidence.symbols,
        spec=evidence.spec,
        terms=terms,
        summary=summary,
        symbol=symbol,
        names=names,
        timeline=report_charts.Timeline(evidence) if summary else None,
        swap_count=len(swaps),
        swaps=[(swap, _cause(swap, verdicts)) for swap in swaps[:_MOST_SWAPS]],
        outcomes=Counter(each.outcome for each in verdicts if not each.dry_run).most_common(),
        all_verdicts=len(verdicts) < _MOST_VERDICTS,
    )


def _cause(swap: Swap, verdicts: Sequence[Verdict]) -> Verdict | None:
    """The newest verdict that put the swap's model in place before it."""
    causes = (
        each
        for each in verdicts
        if each.model == swap.model != each.previous
        and each.symbol == swap.symbol
        and each.from_seq <= swap.seq
    )
    return next(causes, None)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamer.evaluation", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "over": _over, "moment": report_charts.utc_time}
    shared: dict[str, Any] = {
        "BANDS": BANDS,
        "CLASSES": CLASSES,
        "FEWEST_EVENTS": FEWEST_EVENTS,
        "FIRST_FIT": FIRST_FIT,
        "FORECASTERS": FORECASTERS,
        "PEERS": PEERS,
        "charts": report_charts,
        "version": version("lob-streamer"),
        "zip": zip,
    }
    environment.globals |= shared
    return environment.get_template("report.html")


def _number(value: float | None, decimals: int = 0, sign: str = "", scale: float = 1) -> str:
    if value is None:
        return "–"
    return f"{scale * value:{sign}z,.{decimals}f}".replace("-", "−")


def _over(above: float, below: float) -> float | None:
    return above / below if below else None
