"""The requests that a partition makes by itself: on schedule, on drift, and as events grow."""

from collections.abc import Collection
from datetime import UTC, datetime

import numpy as np

from replay.market.hours import MINUTE_NS
from streamer.adapt.retries import restraint
from streamer.daemon.views import PartitionView
from streamer.store.policy import Policy
from streamer.store.requests import Action, Request, Trigger
from streamer.store.store import digest


def scheduled(
    partition: str, view: PartitionView, due_ns: int, busy: Collection[str], dormant_hours: float
) -> Request | None:
    """The request for a firing of the schedule, unless no symbol needs one.

    Its id has the time of the first firing that was missed, so that any number of missed firings
    make one request. It leaves out dormant symbols, and those that are being adapted already.
    """
    is_wanted = view.readings.has_filled & (view.quiet_seconds < 3600 * dormant_hours)
    symbols = tuple(
        name for name in sorted(view.records) if name not in busy and is_wanted[view.slot_of[name]]
    )
    moment = datetime.fromtimestamp(due_ns // 10**9, UTC)
    name = f"schedule-{moment:%Y%m%dT%H%M%SZ}-{digest(partition)[:8]}"
    return Request(name, "adapt", "schedule", symbols, due_ns) if symbols else None


def early(
    view: PartitionView, policy: Policy, busy: Collection[str], now_ns: int, cooldown_minutes: float
) -> list[Request]:
    """The requests that do not wait for the schedule.

    An adapter that is worse than the base is withdrawn. A symbol adapts if its skill has fallen,
    or if it is young and its events have grown to its `retry_seq`.
    """
    readings = view.readings
    is_worse = readings.worse_than_base > 0
    has_fallen = readings.fall_in_skill > 0
    records = [view.records.get(name) for name in readings.symbols]
    retry_seq = np.array([record.attempts.retry_seq if record else 0 for record in records])
    has_grown = (retry_seq > 0) & (retry_seq <= readings.next_seq)

    asking: dict[Trigger, list[tuple[str, int, int]]] = {}
    for slot in np.flatnonzero(is_worse | has_fallen | has_grown).tolist():
        record = records[slot]
        if record is None or record.name in busy or restraint(record, policy, now_ns, False):
            continue
        if record.models[-1].since_seq > readings.next_seq[slot]:
            continue  # its scores are those of a model that is about to go
        attempts = record.attempts
        trigger: Trigger
        if is_worse[slot]:
            trigger = "live_score"
        elif has_fallen[slot] and now_ns >= attempts.drifted_ns + cooldown_minutes * MINUTE_NS:
            trigger = "drift"
        elif has_grown[slot]:
            trigger = "follow_up" if attempts.attempted_seq else "first"
        else:
            continue
        moment = (record.name, int(readings.next_seq[slot]), attempts.retry_seq)
        asking.setdefault(trigger, []).append(moment)

    requests = []
    for trigger, moments in asking.items():
        # Whoever repeats these events after a crash makes the same request, not a second one.
        name = f"{trigger}-{digest(repr((view.header.base, sorted(moments))))}"
        action: Action = "withdraw" if trigger == "live_score" else "adapt"
        symbols = tuple(sorted(symbol for symbol, *_ in moments))
        requests.append(Request(name, action, trigger, symbols, now_ns))
    return requests
