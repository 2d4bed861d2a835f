"""A whole study from Python: what the commands of the same names do, with tables in and out.

Each takes that command's settings as keywords. Wherever a command takes a path, these also take a
table: Arrow, pandas, Polars or a dict of columns. It is read just as its file would be.
"""

import html
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from adapters.model import Model
from replay.market.book_table import to_arrow
from replay.market.books import Books
from replay.market.signals import SIGNAL_TABLE, signals_to_arrow
from replay.market.trade_table import trades_to_arrow
from streamer import launch, logs
from streamer.api.research import Time, time_ns
from streamer.engine import records
from streamer.evaluation import comparison, daily, explaining, page
from streamer.evaluation.intervals import Estimate
from streamer.evaluation.report import Report
from streamer.evaluation.taker import Terms
from streamer.settings import from_keywords
from streamer.settings.daemon import ReplaySettings
from streamer.settings.model import TrainSettings
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from streamer.store.guarding import check_out
from streamer.store.manifest import TABLES
from streamer.store.rejects import REJECTS
from streamer.store.requests import verdicts_table
from streamer.store.store import Store, naming_the_store

Location = str | os.PathLike[str]
_ROWS = ("books", "trades", "signals")


class ReportFigures(dict[str, Any]):
    """A report's figures, as `report --json` prints them. A notebook shows its page."""

    html: str

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 80vh; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def read(*inputs: object, rows: str = "books", **settings: Any) -> pa.Table:
    """The books of files, folders, stores or tables, in the order of time, as a book table.

    With `rows="trades"` or `rows="signals"`, it gives those instead. No row has been checked yet.
    """
    if rows not in _ROWS:
        raise ValueError(f"rows must be one of {', '.join(_ROWS)}, not {rows!r}")
    options = from_keywords(ReadingSettings, settings)
    with _Files() as files:
        batches = Recording.of(files.paths(inputs), options).books()
        parts = [_as_table(batch, rows) for batch in batches]
    return pa.concat_tables(parts, promote_options="default")


def train(
    *inputs: object,
    trades: object = None,
    out: Location | None = None,
    days: int | None = None,
    **settings: Any,
) -> Model:
    """Train a base on the inputs, or on their first `days`, and write it to `out` if given."""
    options = from_keywords(TrainSettings, settings)
    with _Files() as files:
        paths = files.paths(inputs, trades)
        return launch.train(paths, options, _positive("days", days), Path(out) if out else None)


def replay(
    *inputs: object,
    trades: object = None,
    signals: object = None,
    base: Model | Location | None = None,
    base_days: int | None = None,
    **settings: Any,
) -> pa.Table:
    """Serve the inputs into `store`, and give the store's scores by day and symbol."""
    with _Files() as files:
        given = {"base": str(files.path(base, "base"))} if base else {}
        options = from_keywords(ReplaySettings, settings | given)
        signals_path = None if signals is None else files.path(signals, "signals")
        paths = files.paths(inputs, trades)
        launch.replay(paths, options, _positive("base_days", base_days), None, signals_path, False)
    scores = daily.score_rows(Store.existing(options.store))
    table = pa.Table.from_pylist(scores).flatten()
    return table.rename_columns([name.replace(".", "_") for name in table.column_names])


def report(
    store: Location,
    symbol: str | None = None,
    out: Location | None = None,
    *,
    delay_ms: float = Terms.delay_ms,
    size: float = Terms.size,
    fee_bps: float = Terms.fee_bps,
    maker_fee_bps: float = Terms.maker_fee_bps,
    delay: int = Terms.delay_events,
) -> ReportFigures:
    """Every figure of the store's report. Its page is `.html`, and is written to `out` if given."""
    terms = Terms(delay_ms, size, fee_bps, delay, maker_fee_bps)
    if out:
        check_out(Path(out), [])
    with _opened(store) as opened:
        found = Report(opened, symbol, terms)
    figures = ReportFigures(found.figures())
    figures.html = page.render(found)
    if out:
        Path(out).write_text(figures.html, encoding="utf-8")
    return figures


def compare(*contenders: object, since: Time | None = None, **settings: Any) -> pa.Table:
    """Stores and your own forecasts side by side: a row for each score and contender.

    `difference` is against the first that has the score. Each figure has its 95% interval.
    """
    options = from_keywords(ReadingSettings, settings)
    with _Files() as files:
        locations = [
            os.fspath(each if isinstance(each, str) else files.path(each, f"table {place}"))
            for place, each in enumerate(contenders, 1)
        ]
        names = {
            each: Path(each).stem if each.startswith(files.name) else each for each in locations
        }
        result = comparison.compare(locations, options, time_ns("since", since))
    for note in result.notes:
        for location, name in names.items():
            note = note.replace(location, name)
        warnings.warn(note, stacklevel=2)
    return pa.Table.from_pylist(
        [
            {"score": contest.score, "events": contest.events, "name": names[each.name]}
            | _with_interval("value", each.score)
            | _with_interval("difference", each.difference)
            for contest in result.scores
            for each in contest.standings
        ]
    )


def explain(
    store: Location, symbol: str | None = None, events: int = explaining.EVENTS
) -> pa.Table:
    """The R² that each group of inputs and each signal adds, at each horizon. 0.01 is one point.

    It is taken on the symbol's newest `events`. A store of one symbol needs no name.
    """
    with _opened(store) as opened:
        found = explaining.explain(opened, symbol, events)
    return pa.Table.from_pylist(
        [
            {"name": each.name, "kind": each.kind, "horizon": each.horizon}
            | {"r2": found.r2[each.horizon].value}
            | _with_interval("gain", each.gain)
            | _with_interval("a_book_late", each.a_book_late)
            | _with_interval("a_second_late", each.a_second_late)
            for each in found.worths
        ]
    )


def table(
    store: Location,
    name: str,
    symbol: str | None = None,
    start: Time | None = None,
    end: Time | None = None,
) -> pa.Table:
    """A stored table with all its columns. One that older rows lack is null there."""
    if name not in TABLES:
        raise ValueError(f"a store's tables are {', '.join(TABLES)}, and not {name!r}")
    times = {"start_ns": time_ns("start", start), "end_ns": time_ns("end", end)}
    with _opened(store) as opened:
        pieces = [_schema(name, opened).empty_table()]
        pieces += opened.scan(name, symbol=symbol, **times)  # type: ignore[arg-type]
    return pa.concat_tables(pieces, promote_options="default")


class _Files(tempfile.TemporaryDirectory[str]):
    """Paths for what the user gave. A table becomes a file, so that one reader reads them all."""

    def __enter__(self) -> "_Files":  # type: ignore[override]
        logs.use_pythons_logging()
        return self

    def paths(self, inputs: tuple[object, ...], trades: object = None) -> list[Path]:
        given = [one for each in inputs for one in (each if isinstance(each, list) else [each])]
        if not given:
            raise TypeError("give at least one path or table")
        paths = [self.path(each, f"{place}/books") for place, each in enumerate(given)]
        return paths if trades is None else [*paths, self.path(trades, "0/trades")]

    def path(self, given: object, name: str) -> Path:
        if isinstance(given, str | os.PathLike):
            return Path(given)
        path = Path(self.name, name)
        path.parent.mkdir(exist_ok=True)
        if isinstance(given, Model):
            path.write_bytes(given.to_bytes())
            return path
        pq.write_table(pa.table(given), path := path.with_suffix(".parquet"), compression="none")
        return path


@contextmanager
def _opened(store: Location) -> Iterator[Store]:
    logs.use_pythons_logging()
    with naming_the_store(os.fspath(store)):
        yield Store.existing(os.fspath(store))


def _schema(table: str, store: Store) -> pa.Schema:
    """The columns that a table has, even if no stored row has them all."""
    if table == "predictions":
        return records.prediction_schema(store.load(store.policy().bases[-1]).spec)
    books = to_arrow(Books.empty()).schema
    return {
        "journal": pa.schema([*books, ("run", pa.int64()), ("seq", pa.int64())]),
        "trades": records.TRADES,
        "signals": records.SIGNALS,
        "outcomes": records.OUTCOMES,
        "rejects": REJECTS,
        "verdicts": verdicts_table([]).schema,
    }[table]


def _positive(name: str, count: int | None) -> int | None:
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count


def _as_table(batch: Books, rows: str) -> pa.Table:
    is_signal = batch.is_signal
    if rows == "books":
        return to_arrow(batch if batch.trade is None else batch[~batch.is_trade])
    if rows == "trades":
        return trades_to_arrow(batch[batch.is_trade & ~is_signal])
    return signals_to_arrow(batch[is_signal]) if is_signal.any() else SIGNAL_TABLE.empty_table()


def _with_interval(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    ends = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
