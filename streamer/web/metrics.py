"""Prometheus metrics of this process's own partitions, worked out when they are scraped."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import accumulate, product
from typing import get_args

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
from replay.market.sequencer import FATES, REJECTED, REPEAT
from replay.wire.decoder import REASONS
from streamer.daemon.meter import LATENCY_BOUNDS_SECONDS, OTHERS
from streamer.daemon.status import Observer, Status, SymbolState, SymbolStatus
from streamer.store.requests import Outcome, Requests, Trigger

REJECT_REASONS = tuple(
    dict.fromkeys((*REASONS, *FATES[REJECTED:], "other_partition", "offsets_lost"))
)
_CELLS = list(product(FORECASTERS, CLASSES, CLASSES))
Rows = Iterable[tuple[Sequence[str], float | None]]


def registry(observer: Observer) -> CollectorRegistry:
    metrics = CollectorRegistry()
    metrics.register(_Metrics(observer))
    ProcessCollector("streamer", registry=metrics)
    return metrics


class _Metrics(Collector):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._daemon, self._meter = observer, observer.daemon, observer.daemon.meter
        self._requests = Requests(observer.daemon.store)

    def collect(self) -> Iterator[Metric]:
        status = self._observer.status(everywhere=False)
        awake = dict.fromkeys(each.symbol for each in status.symbols if each.state != "dormant")
        confusion = self._meter.confusion(awake)
        yield from self._feed(status)
        yield from self._adaptation(status)
        yield from _symbols([each for each in status.symbols if each.symbol in confusion])
        yield _counter(
            "confusion",
            "Scored predictions by forecaster, true label and call. Symbols past metric_symbols share an empty name.",
            ("symbol", "forecaster", "label", "call"),
            (
                ((symbol, *cell), count)
                for symbol, counts in confusion.items()
                if symbol != OTHERS or len(awake) >= len(confusion) or counts.any()
                for cell, count in zip(_CELLS, counts.ravel().tolist(), strict=True)
            ),
        )

    def _feed(self, status: Status) -> Iterator[Metric]:
        meter, fates, disk = (
            self._meter,
            self._meter.fates,
            shutil.disk_usage(self._daemon.store.path),
        )
        partitions, states = status.partitions, Counter(each.state for each in status.symbols)
        yield _gauge(
            "build_info",
            "The version and the base.",
            ("version", "base"),
            [((version("lob-streamer"), status.base), 1)],
        )
        yield _one("connected", "Whether the feed is connected.", meter.connected)
        yield _counter("events", "Events served.", (), [((), fates["served"])])
        yield _counter(
            "dropped",
            "Sound books that are no events.",
            ("reason",),
            (((fate,), fates[fate]) for fate in FATES[REPEAT:REJECTED]),
        )
        yield _counter(
            "rejects",
            "Faulty messages and books.",
            ("reason",),
            (((reason,), fates[reason]) for reason in REJECT_REASONS),
        )
        yield _counter(
            "lost_messages",
            "Messages that Kafka deleted before they were read.",
            (),
            [((), meter.lost_offsets)],
        )
        yield _gauge(
            "lag_messages",
            "Messages not yet read.",
            ("partition",),
            (((each.name,), each.lag or 0) for each in partitions),
        )
        yield _gauge(
            "behind_seconds",
            "The age of the last message read while more wait; 0 under five seconds.",
            ("partition",),
            (((each.name,), each.behind_seconds) for each in partitions),
        )
        yield _gauge(
            "symbols",
            "Symbols by state.",
            ("state",),
            (((state,), states[state]) for state in get_args(SymbolState)),
        )
        buckets = list(
            zip(
                (*map(str, LATENCY_BOUNDS_SECONDS), "+Inf"),
                accumulate(meter.latency_counts),
                strict=True,
            )
        )
        yield HistogramMetricFamily(
            "streamer_prediction_seconds",
            "From an event's arrival in the process until its prediction is handed on.",
            buckets,
            meter.latency_sum,
        )
        yield _one("disk_free_bytes", "Free space on the store's disk.", disk.free)
        yield _one("disk_size_bytes", "The size of the store's disk.", disk.total)

    def _adaptation(self, status: Status) -> Iterator[Metric]:
        due = (
            None
            if status.next_adaptation_ns is None
            else (status.next_adaptation_ns - status.clock_ns) / 1e9
        )
        kinds = product(get_args(Trigger), get_args(Outcome))
        yield _counter(
            "verdicts",
            "Verdicts.",
            ("trigger", "outcome"),
            ((kind, self._meter.verdicts[kind]) for kind in kinds),
        )
        yield _one(
            "next_adaptation_seconds", "Until the schedule fires, by the daemon's clock.", due
        )
        yield _one(
            "adaptation_paused", "Whether the operator has paused adaptation.", status.paused
        )
        yield _one(
            "adaptation_waiting_symbols",
            "Symbols that wait for a verdict.",
            len(self._daemon.adaptations.busy),
        )
        oldest = max(map(self._requests.age, self._requests.open()), default=0)
        yield _one("oldest_request_seconds", "How long the oldest open request has waited.", oldest)


def _symbols(symbols: list[SymbolStatus]) -> Iterator[Metric]:
    def each_one(name: str, text: str, values: Iterable[float | None]) -> Metric:
        return _gauge(
            name, text, ("symbol",), zip(((each.symbol,) for each in symbols), values, strict=True)
        )

    verdicts = [each.verdict for each in symbols if each.verdict]
    changes = [
        (each.symbol, each.models[-1])
        for each in symbols
        if each.models and each.models[-1].outcome
    ]
    yield _gauge(
        "symbol_state",
        "1 for the state that the symbol is in.",
        ("symbol", "state"),
        (((each.symbol, each.state), 1) for each in symbols),
    )
    yield _counter(
        "symbol_events",
        "The symbol's events, since its first.",
        ("symbol",),
        (((each.symbol,), each.events) for each in symbols),
    )
    yield each_one(
        "symbol_quiet_seconds",
        "Trading time without an event.",
        (each.quiet_seconds for each in symbols),
    )
    yield each_one(
        "horizon_seconds",
        "How long a label takes to arrive.",
        (each.horizon_ms and each.horizon_ms / 1e3 for each in symbols),
    )
    yield each_one(
        "input_drift_ratio",
        "The inputs' recent means off their long means, in deviations.",
        (each.input_drift for each in symbols),
    )
    yield _gauge(
        "model_info",
        "The model that serves.",
        ("symbol", "model"),
        (((each.symbol, each.model), 1) for each in symbols),
    )
    yield each_one(
        "model_age_seconds",
        "How long it has served, by the daemon's clock.",
        (each.model_age_seconds for each in symbols),
    )
    yield each_one(
        "model_pinned", "Whether the operator has pinned it.", (each.pinned for each in symbols)
    )
    yield _gauge(
        "model_change_timestamp_seconds",
        "When the served model last changed, and how.",
        ("symbol", "outcome", "model"),
        (
            ((symbol, served.outcome, served.model), served.decided_ns / 1e9)
            for symbol, served in changes
        ),
    )
    yield _gauge(
        "recent_log_loss_nats",
        "Log-loss over about the last twenty blocks.",
        ("symbol", "forecaster"),
        (
            ((each.symbol, name), score.log_loss)
            for each in symbols
            for name, score in each.scores.items()
        ),
    )
    yield _gauge(
        "last_verdict_timestamp_seconds",
        "When the last verdict was given, what it was and why.",
        ("symbol", "trigger", "outcome", "reason"),
        (
            ((each.symbol, each.trigger, each.outcome, each.reason), each.decided_ns / 1e9)
            for each in verdicts
        ),
    )


def _one(name: str, text: str, value: float | None) -> Metric:
    return _gauge(name, text, (), [((), value)])


def _gauge(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"streamer_{name}", text, labels=labels), rows)


def _counter(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"streamer_{name}", text, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric(labels, float(value))
    return family
