"""The forms of the status, as `GET /v1/status` gives them in JSON."""

from typing import Literal

import msgspec

from streamer.daemon.meter import Outage
from streamer.store.requests import Verdict
from streamer.store.state import ServedModel

SymbolState = Literal[
    "live",
    "warming_up",
    "closed",
    "dormant",
    "lagging",
    "silent",
    "no_book",
    "unserved",
    "disconnected",
]
# What else an operator should know of a symbol, whatever its state.
Flag = Literal[
    "all_dropped",
    "blocked",
    "late",
    "worse_than_base",
    "adaptation_failed",
    "clock_off",
    "trades_stopped",
    "signal_stopped",
    "pinned",
]
Severity = Literal["critical", "warning", "notice"]


class ClassScore(msgspec.Struct):
    """How well a forecaster has recently called the three classes."""

    macro_f1: float  # 0 to 1
    mcc: float
    log_loss: float | None  # the naive rule gives no probabilities


class MoveScore(msgspec.Struct):
    """How well the expected move has recently matched the real one. None while unknown."""

    r2: float | None  # against a forecast of no move; 1 is perfect
    correlation: float | None
    slope: float | None  # of outcome on forecast; 1 is honest in size


class WidthScore(msgspec.Struct):
    """How well `sigma_bps` has recently matched the errors. None while unknown."""

    error_sigmas: float | None  # their root mean square in sigmas; 1 is right
    gain: float | None  # in nats, over a constant width


class SymbolStatus(msgspec.Struct, kw_only=True):
    """One symbol. Its recent scores begin again when its model changes, so all are `model`'s."""

    symbol: str
    partition: str
    owner: str | None
    state: SymbolState
    flags: tuple[Flag, ...] = ()
    grounds: dict[str, str] = {}  # by flag: why it is set, with the figure that decided it
    events: int = 0
    trades: int = 0
    signals: dict[str, str] = {}  # by name: warming_up, flowing or stopped
    model: str = ""
    models: tuple[ServedModel, ...] = ()  # the last serves; a rollback returns to the one before
    model_age_seconds: float = 0.0
    pinned: bool = False
    held_until_ns: int = 0
    prediction: msgspec.Struct | None = None  # the engine's `prediction_type`
    age_seconds: float | None = None  # of that prediction, from its stamp to the daemon's clock
    delay_seconds: float | None = None  # from a recent book's stamp to its arrival
    scored: int = 0  # labels since its first event
    recent_labels: int = 0  # those on which the recent scores rest
    scores: dict[str, ClassScore] = {}  # by forecaster
    moves: dict[str, dict[str, MoveScore]] = {}  # by horizon, then "served" or "base"
    widths: dict[str, WidthScore] = {}  # by horizon
    class_mix: dict[str, float] = {}
    horizon_ms: float | None = None  # how long a label takes to arrive
    input_drift: float = 0.0
    clock_offset_ms: float | None = None  # by how much books are stamped later than trades
    quiet_seconds: float = 0.0
    drop_reason: str | None = None  # why it has the flag `all_dropped`
    verdict: Verdict | None = None


class PartitionStatus(msgspec.Struct, kw_only=True):
    name: str
    owner: str | None
    next_offset: int
    lag: int | None  # messages not yet read
    behind_seconds: float
    blocked_by: str | None  # the symbol for which it waits to hear from other partitions
    counts: dict[str, int]  # of books served, and of those dropped or rejected by reason
    rejects: dict[str, int]  # those of the counts that are faults
    rejected_ns: int  # when it last rejected something, or 0


class Replica(msgspec.Struct, kw_only=True):
    """A process that serves partitions of this store, or lately did and never let go of them."""

    name: str  # host and process id
    state: Literal["serving", "disconnected", "gone"]
    is_answering: bool  # whether this status comes from it
    heard_ns: int
    partitions: list[str] = []
    symbols: int = 0


class Problem(msgspec.Struct):
    """Something that needs attention. `text` can stand as a clause of the summary."""

    severity: Severity
    text: str
    detail: str = ""


class Status(msgspec.Struct, kw_only=True):
    """The daemon and its replicas at one moment."""

    summary: str
    problems: list[Problem]
    clock_ns: int
    base: str
    horizons: list[str]
    naive: str  # what the naive forecaster does
    connected: bool
    feed_outage: Outage | None
    store_outage: Outage | None
    commit_wait_seconds: float  # for which this process's oldest unfinished commit has waited
    disk_free_bytes: int | None  # None on S3
    disk_size_bytes: int | None
    oldest_request_seconds: float
    paused: bool
    next_adaptation_ns: int | None
    counts: dict[str, int]  # of symbols, by state and by flag
    replicas: list[Replica]
    partitions: list[PartitionStatus]
    symbols: list[SymbolStatus]
