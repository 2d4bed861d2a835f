"""Prometheus metrics of this process's own partitions, worked out when they are scraped."""

from collections.abc import Iterator
from importlib.metadata import version
from itertools import accumulate, chain, product
from typing import Any, get_args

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
from streamer.web.status import Flag, Status, SymbolStatus
from streamer.web.survey import Survey

_REJECT_REASONS = tuple(dict.fromkeys((*wire.REASONS, *REJECT_REASONS, "offsets_lost")))
_CELLS = list(product(FORECASTERS, CLASSES, CLASSES))  # of a symbol's confusion counts
# Each metric's labels and meaning. A name that ends in `_total` is a counter, any other a gauge.
_METRICS = {
    "build_info": ("version base", "The version and the base."),
    "connected": ("", "Whether the feed is connected."),
    "outage_start_timestamp_seconds": ("part cause", "When an outage that still lasts began."),
    "symbols": ("state", "Symbols by state."),
    "flagged_symbols": ("flag", "Symbols by flag."),
    "events_total": ("", "Events served."),
    "dropped_total": ("reason", "Sound books that are no events."),
    "rejects_total": ("reason", "Faulty messages, books and trades."),
    "lost_messages_total": ("", "Messages that Kafka deleted before they were read."),
    "lag_messages": ("partition", "Messages not yet read."),
    "behind_seconds": ("partition", "The age of the backlog; 0 under five seconds."),
    "store_stalled": ("", "Whether reading waits for the store."),
    "commit_wait_seconds": ("", "How long the oldest unfinished commit has waited."),
    "disk_free_bytes": ("", "Free space on the store's disk."),
    "disk_size_bytes": ("", "The size of the store's disk."),
    "verdicts_total": ("trigger outcome", "Verdicts, without dry runs."),
    "next_adaptation_seconds": ("", "Until the schedule fires."),
    "adaptation_paused": ("", "Whether adaptation is paused."),
    "adaptation_waiting_symbols": ("", "Symbols that wait for a verdict."),
    "oldest_request_seconds": ("", "How long the oldest open request has waited."),
    "symbol_state": ("symbol state", "1 for the symbol's state."),
    "symbol_flag": ("symbol flag", "1 for each of the symbol's flags."),
    "symbol_events_total": ("symbol", "The symbol's events, since its first."),
    "symbol_trades_total": ("symbol", "The symbol's trades, since its first."),
    "symbol_quiet_seconds": ("symbol", "Trading time without an event."),
    "symbol_delay_seconds": ("symbol", "From a book's stamp to its arrival."),
    "signal_state": ("symbol signal state", "1 for the signal's state."),
    "horizon_seconds": ("symbol", "How long a label takes to arrive."),
    "clock_offset_seconds": ("symbol", "By how much books are stamped later than trades."),
    "input_drift_ratio": ("symbol", "The inputs' recent means off their long ones, in deviations."),
    "mid_price": ("symbol", "The mid at the latest prediction."),
    "quality": ("symbol quality", "1 for the latest prediction's quality."),
    "expected_move_bps": ("symbol horizon", "The latest prediction's expected move of the mid."),
    "sigma_bps": ("symbol horizon", "The standard deviation around that expected move."),
    "model_info": ("symbol model", "1 for the model that serves."),
    "model_age_seconds": ("symbol", "How long the model has served."),
    "model_pinned": ("symbol", "Whether the operator has pinned the model."),
    "model_change_timestamp_seconds": ("symbol outcome model", "When the model last changed."),
    "last_verdict_timestamp_seconds": ("symbol trigger outcome reason", "When it was decided."),
    "confusion_total": ("symbol forecaster label call", "Scored predictions."),
    "recent_log_loss_nats": ("symbol forecaster", "Log-loss over the last few thousand labels."),
    "width_error_sigmas": ("symbol horizon", "Recent errors in sigmas."),
    "width_gain_nats": ("symbol horizon", "Recent gain over a constant width."),
    "move_r2": ("symbol horizon forecaster", "The recent R² of the expected move."),
    "move_correlation": ("symbol horizon forecaster", "Of recent moves with the expected ones."),
    "move_slope": ("symbol horizon forecaster", "Of recent moves on the expected ones."),
}
# Each is a metric's name, its labels' values, and its value. One whose value is None is left out.
Samples = Iterator[tuple[Any, ...]]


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

        samples = chain(
            [("build_info", self._version, status.base, 1)],
            _of_health(status),
            _of_counts(daemon),
            *map(_of_feed, status.symbols),
            *map(_of_prediction, status.symbols),
            *map(_of_model, status.symbols),
            (
                ("confusion_total", symbol, *cell, count)
                for symbol, counts in confusion.items()
                for cell, count in zip(_CELLS, counts.ravel().tolist(), strict=True)
            ),
        )
        families = {name: _family(name) for name in _METRICS}
        for name, *labels, value in samples:
            if value is not None:
                families[name].add_metric(labels, float(value))
        yield from families.values()
        yield _latency(daemon.meter)


def _family(name: str) -> CounterMetricFamily | GaugeMetricFamily:
    labels, meaning = _METRICS[name]
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"streamer_{name}", meaning, labels=labels.split())


def _latency(meter: Meter) -> Metric:
    bounds = (*map(str, LATENCY_BOUNDS_SECONDS), "+Inf")
    return HistogramMetricFamily(
        "streamer_prediction_seconds",
        "From an event's arrival in the process until its prediction is handed on.",
        list(zip(bounds, accumulate(meter.latency_counts), strict=True)),
        meter.latency_sum,
    )


def _of_health(status: Status) -> Samples:
    yield "connected", status.connected
    for part, outage in (("feed", status.feed_outage), ("store", status.store_outage)):
        if outage:
            yield "outage_start_timestamp_seconds", part, outage.cause, outage.since_ns / 1e9
    for name, count in status.counts.items():
        yield "flagged_symbols" if name in get_args(Flag) else "symbols", name, count
    for partition in status.partitions:
        yield "lag_messages", partition.name, partition.lag or 0
        yield "behind_seconds", partition.name, partition.behind_seconds
    yield "store_stalled", status.store_outage is not None
    yield "commit_wait_seconds", status.commit_wait_seconds
    yield "disk_free_bytes", status.disk_free_bytes
    yield "disk_size_bytes", status.disk_size_bytes
    if status.next_adaptation_ns is not None:
        yield "next_adaptation_seconds", (status.next_adaptation_ns - status.clock_ns) / 1e9
    yield "adaptation_paused", status.paused
    yield "oldest_request_seconds", status.oldest_request_seconds


def _of_counts(daemon: Daemon) -> Samples:
    """Every counter is there from the start, since Prometheus sees no increase in a new series."""
    books = daemon.meter.books.copy()
    yield "events_total", books["served"]
    for reason in DROP_REASONS:
        yield "dropped_total", reason, books[reason]
    for reason in _REJECT_REASONS:
        yield "rejects_total", reason, books[reason]
    yield "lost_messages_total", daemon.meter.lost_messages
    for kind in product(get_args(Trigger), get_args(Outcome)):
        yield "verdicts_total", *kind, daemon.meter.verdicts[kind]
    yield "adaptation_waiting_symbols", daemon.queued_symbols()


def _of_feed(status: SymbolStatus) -> Samples:
    symbol = status.symbol
    yield "symbol_state", symbol, status.state, 1
    for flag in status.flags:
        yield "symbol_flag", symbol, flag, 1
    yield "symbol_events_total", symbol, status.events
    yield "symbol_trades_total", symbol, status.trades
    yield "symbol_quiet_seconds", symbol, status.quiet_seconds
    yield "symbol_delay_seconds", symbol, status.delay_seconds
    for signal, state in status.signals.items():
        yield "signal_state", symbol, signal, state, 1
    yield "horizon_seconds", symbol, status.horizon_ms and status.horizon_ms / 1e3
    yield "clock_offset_seconds", symbol, status.clock_offset_ms and status.clock_offset_ms / 1e3
    yield "input_drift_ratio", symbol, status.input_drift


def _of_prediction(status: SymbolStatus) -> Samples:
    """A live symbol's latest prediction. That of any other would pass for a current one."""
    symbol = status.symbol
    latest: Any = status.prediction
    if latest and status.state == "live":
        yield "mid_price", symbol, (latest.bid + latest.ask) / 2
        yield "quality", symbol, latest.quality, 1
        for horizon in status.moves:
            yield "expected_move_bps", symbol, horizon, getattr(latest, f"expected_bps_{horizon}")
            yield "sigma_bps", symbol, horizon, getattr(latest, f"sigma_bps_{horizon}")


def _of_model(status: SymbolStatus) -> Samples:
    """The model that serves the symbol, and its recent scores."""
    symbol = status.symbol
    yield "model_info", symbol, status.model, 1
    yield "model_age_seconds", symbol, status.model_age_seconds
    yield "model_pinned", symbol, status.pinned
    if status.models and (served := status.models[-1]).outcome:
        change = (served.outcome, served.model)
        yield "model_change_timestamp_seconds", symbol, *change, served.decided_ns / 1e9
    if verdict := status.verdict:
        decision = (verdict.trigger, verdict.outcome, verdict.reason)
        yield "last_verdict_timestamp_seconds", symbol, *decision, verdict.decided_ns / 1e9
    for forecaster, classes in status.scores.items():
        yield "recent_log_loss_nats", symbol, forecaster, classes.log_loss
    for horizon, width in status.widths.items():
        yield "width_error_sigmas", symbol, horizon, width.error_sigmas
        yield "width_gain_nats", symbol, horizon, width.gain
        for forecaster, move in status.moves[horizon].items():
            yield "move_r2", symbol, horizon, forecaster, move.r2
            yield "move_correlation", symbol, horizon, forecaster, move.correlation
            yield "move_slope", symbol, horizon, forecaster, move.slope
