"""Prometheus metrics of this process's own partitions, worked out when they are scraped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import accumulate, product
from typing import get_args

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from replay.wire import rejects as wire
from streamer.daemon.daemon import Daemon
from streamer.daemon.meter import LATENCY_BOUNDS_SECONDS, OTHERS, Meter
from streamer.daemon.rejecting import DROP_REASONS, REJECT_REASONS
from streamer.store.requests import Outcome, Trigger
from streamer.web.status import Flag, Status, SymbolState, SymbolStatus
from streamer.web.survey import Survey

_REJECT_REASONS = tuple(dict.fromkeys((*wire.REASONS, *REJECT_REASONS, "offsets_lost")))
# A series: its labels' values, then its own. One whose value is None is left out.
Series = tuple[*tuple[str, ...], float | None]


def registry(daemon: Daemon) -> CollectorRegistry:
    metrics = CollectorRegistry()
    metrics.register(_DaemonCollector(daemon))
    ProcessCollector("streamer", registry=metrics)
    return metrics


class _DaemonCollector(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._version = version("lob-streamer")

    def collect(self) -> Iterator[Metric]:
        daemon = self._daemon
        survey = Survey(daemon, everywhere=False)
        awake = {name: each for name, each in survey.entries.items() if each.state != "dormant"}
        confusion = daemon.meter.confusion(awake)
        status = survey.status([entry for name, entry in awake.items() if name in confusion])
        if len(awake) < len(confusion) and not confusion[OTHERS].any():
            del confusion[OTHERS]

        build = [(self._version, status.base, 1)]
        yield _gauge("build_info", "The version and the base.", "version base", build)
        yield from _health(status)
        yield from _feed(daemon.meter, status)
        yield from _store(status)
        yield from _adaptation(daemon, status)
        yield from _symbol_feeds(status.symbols)
        yield from _symbol_predictions(status.symbols)
        yield from _symbol_models(status.symbols)
        yield from _symbol_scores(status.symbols, confusion)


def _health(status: Status) -> Iterator[Metric]:
    outages = {"feed": status.feed_outage, "store": status.store_outage}
    yield _single("connected", "Whether the feed is connected.", status.connected)
    yield _gauge(
        "outage_start_timestamp_seconds",
        "When the outage of the feed or the store began, while it lasts.",
        "part cause",
        ((part, each.cause, each.since_ns / 1e9) for part, each in outages.items() if each),
    )
    states = ((state, status.counts[state]) for state in get_args(SymbolState))
    yield _gauge("symbols", "Symbols by state.", "state", states)
    flags = ((flag, status.counts[flag]) for flag in get_args(Flag))
    yield _gauge("flagged_symbols", "Symbols by flag.", "flag", flags)


def _feed(meter: Meter, status: Status) -> Iterator[Metric]:
    books = meter.books.copy()
    yield _counter("events", "Events served.", "", [(books["served"],)])
    dropped = ((reason, books[reason]) for reason in DROP_REASONS)
    yield _counter("dropped", "Sound books that are no events.", "reason", dropped)
    rejects = ((reason, books[reason]) for reason in _REJECT_REASONS)
    yield _counter("rejects", "Faulty messages, books and trades.", "reason", rejects)
    lost = [(meter.lost_messages,)]
    yield _counter("lost_messages", "Messages that Kafka deleted before they were read.", "", lost)
    lags = ((each.name, each.lag or 0) for each in status.partitions)
    yield _gauge("lag_messages", "Messages not yet read.", "partition", lags)
    yield _gauge(
        "behind_seconds",
        "The age of the last message read while more wait; 0 under five seconds.",
        "partition",
        ((each.name, each.behind_seconds) for each in status.partitions),
    )
    bounds = (*map(str, LATENCY_BOUNDS_SECONDS), "+Inf")
    yield HistogramMetricFamily(
        "streamer_prediction_seconds",
        "From an event's arrival in the process until its prediction is handed on.",
        list(zip(bounds, accumulate(meter.latency_counts), strict=True)),
        meter.latency_sum,
    )


def _store(status: Status) -> Iterator[Metric]:
    is_stalled = status.store_outage is not None
    yield _single("store_stalled", "Whether reading waits for the store.", is_stalled)
    waited = status.commit_wait_seconds
    yield _single(
        "commit_wait_seconds", "How long the oldest unfinished commit has waited.", waited
    )
    yield _single("disk_free_bytes", "Free space on the store's disk.", status.disk_free_bytes)
    yield _single("disk_size_bytes", "The size of the store's disk.", status.disk_size_bytes)


def _adaptation(daemon: Daemon, status: Status) -> Iterator[Metric]:
    kinds = product(get_args(Trigger), get_args(Outcome))
    verdicts = ((*kind, daemon.meter.verdicts[kind]) for kind in kinds)
    yield _counter("verdicts", "Verdicts, without dry runs.", "trigger outcome", verdicts)
    due_ns = status.next_adaptation_ns
    due = None if due_ns is None else (due_ns - status.clock_ns) / 1e9
    yield _single("next_adaptation_seconds", "Until the schedule fires.", due)
    yield _single("adaptation_paused", "Whether adaptation is paused.", status.paused)
    waiting = daemon.queued_symbols()
    yield _single("adaptation_waiting_symbols", "Symbols that wait for a verdict.", waiting)
    oldest = status.oldest_request_seconds
    yield _single("oldest_request_seconds", "How long the oldest open request has waited.", oldest)


def _symbol_feeds(symbols: Sequence[SymbolStatus]) -> Iterator[Metric]:
    states = ((each.symbol, each.state, 1) for each in symbols)
    yield _gauge("symbol_state", "1 for the symbol's state.", "symbol state", states)
    flags = ((each.symbol, flag, 1) for each in symbols for flag in each.flags)
    yield _gauge("symbol_flag", "1 for each of the symbol's flags.", "symbol flag", flags)
    events = ((each.symbol, each.events) for each in symbols)
    yield _counter("symbol_events", "The symbol's events, since its first.", "symbol", events)
    trades = ((each.symbol, each.trades) for each in symbols)
    yield _counter("symbol_trades", "The symbol's trades, since its first.", "symbol", trades)
    quiet = ((each.symbol, each.quiet_seconds) for each in symbols)
    yield _gauge("symbol_quiet_seconds", "Trading time without an event.", "symbol", quiet)
    lateness = ((each.symbol, each.delay_seconds) for each in symbols)
    yield _gauge("symbol_delay_seconds", "From a book's stamp to its arrival.", "symbol", lateness)
    signals = ((each.symbol, *signal, 1) for each in symbols for signal in each.signals.items())
    yield _gauge("signal_state", "1 for the signal's state.", "symbol signal state", signals)
    delays = ((each.symbol, _seconds(each.horizon_ms)) for each in symbols)
    yield _gauge("horizon_seconds", "How long a label takes to arrive.", "symbol", delays)
    offsets = ((each.symbol, _seconds(each.clock_offset_ms)) for each in symbols)
    yield _gauge("clock_offset_seconds", "Books' stamps less trades'.", "symbol", offsets)
    yield _gauge(
        "input_drift_ratio",
        "The inputs' recent means off their long means, in deviations.",
        "symbol",
        ((each.symbol, each.input_drift) for each in symbols),
    )


def _symbol_predictions(symbols: Sequence[SymbolStatus]) -> Iterator[Metric]:
    """Each live symbol's latest prediction. That of any other would pass for a current one."""
    live = [each for each in symbols if each.state == "live"]
    latest = {each.symbol: asdict(each.prediction) for each in live if each.prediction}
    mids = ((symbol, (own["bid"] + own["ask"]) / 2) for symbol, own in latest.items())
    yield _gauge("mid_price", "The mid at the latest prediction.", "symbol", mids)
    qualities = ((symbol, own["quality"], 1) for symbol, own in latest.items())
    yield _gauge("quality", "1 for the latest prediction's quality.", "symbol quality", qualities)
    for name, field, text in (
        ("expected_move_bps", "expected_bps", "expected move of the mid"),
        ("sigma_bps", "sigma_bps", "standard deviation around its expected move"),
    ):
        yield _gauge(
            name,
            f"The latest prediction's {text}, while the symbol is live.",
            "symbol horizon",
            (
                (each.symbol, horizon, getattr(each.prediction, f"{field}_{horizon}", None))
                for each in live
                for horizon in each.moves
            ),
        )


def _symbol_models(symbols: Sequence[SymbolStatus]) -> Iterator[Metric]:
    models = ((each.symbol, each.model, 1) for each in symbols)
    yield _gauge("model_info", "1 for the model that serves.", "symbol model", models)
    ages = ((each.symbol, each.model_age_seconds) for each in symbols)
    yield _gauge("model_age_seconds", "How long the model has served.", "symbol", ages)
    pins = ((each.symbol, each.pinned) for each in symbols)
    yield _gauge("model_pinned", "Whether the operator has pinned the model.", "symbol", pins)
    yield _gauge(
        "model_change_timestamp_seconds",
        "When the served model last changed, and how.",
        "symbol outcome model",
        (
            (each.symbol, served.outcome, served.model, served.decided_ns / 1e9)
            for each in symbols
            for served in each.models[-1:]
            if served.outcome
        ),
    )
    verdicts = [each.verdict for each in symbols if each.verdict]
    yield _gauge(
        "last_verdict_timestamp_seconds",
        "When the last verdict was given, what it was and why.",
        "symbol trigger outcome reason",
        (
            (each.symbol, each.trigger, each.outcome, each.reason, each.decided_ns / 1e9)
            for each in verdicts
        ),
    )


def _symbol_scores(
    symbols: Sequence[SymbolStatus], confusion: dict[str, NDArray[np.int64]]
) -> Iterator[Metric]:
    cells = list(product(FORECASTERS, CLASSES, CLASSES))
    yield _counter(
        "confusion",
        "Scored predictions. Symbols past metric_symbols share an empty name.",
        "symbol forecaster label call",
        (
            (symbol, *cell, count)
            for symbol, counts in confusion.items()
            for cell, count in zip(cells, counts.ravel().tolist(), strict=True)
        ),
    )
    yield _gauge(
        "recent_log_loss_nats",
        "Log-loss over the last few thousand labels of the model that serves.",
        "symbol forecaster",
        (
            (each.symbol, forecaster, score.log_loss)
            for each in symbols
            for forecaster, score in each.scores.items()
        ),
    )
    widths = [(each.symbol, *pair) for each in symbols for pair in each.widths.items()]
    errors = ((symbol, horizon, score.error_sigmas) for symbol, horizon, score in widths)
    yield _gauge("width_error_sigmas", "Recent errors in sigmas.", "symbol horizon", errors)
    gains = ((symbol, horizon, score.gain) for symbol, horizon, score in widths)
    yield _gauge("width_gain_nats", "Recent gain over a constant width.", "symbol horizon", gains)
    for figure in ("r2", "correlation", "slope"):
        yield _gauge(
            f"move_{figure}",
            f"The recent {figure} of the real move against the expected one.",
            "symbol horizon forecaster",
            (
                (each.symbol, horizon, forecaster, getattr(score, figure))
                for each in symbols
                for horizon, by_forecaster in each.moves.items()
                for forecaster, score in by_forecaster.items()
            ),
        )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1e3


def _single(name: str, text: str, value: float | None) -> Metric:
    return _gauge(name, text, "", [(value,)])


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
) -> Callable[[str, str, str, Iterable[Series]], Metric]:
    def build(name: str, text: str, labels: str, series: Iterable[Series]) -> Metric:
        family = kind(f"streamer_{name}", text, labels=labels.split())
        for *label_values, value in series:
            if value is not None:
                family.add_metric(label_values, float(value))
        return family

    return build


_gauge = _family(GaugeMetricFamily)
_counter = _family(CounterMetricFamily)
