"""What makes a partition ask, by itself, for a change of model."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime

import numpy as np

from adapters.serving import watch
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import NEXT_SEQ
from streamer.daemon.partition import Partition
from streamer.daemon.state import Symbol
from streamer.store.requests import Request, Trigger
from streamer.store.store import Policy, file_name


def scheduled(partition: Partition, due_ns: int) -> Request:
    """Named by the first firing that is unanswered, so that any number missed make one request."""
    name = f"schedule-{datetime.fromtimestamp(due_ns // 10**9, UTC):%Y%m%dT%H%M%SZ}-{file_name(partition.name)[:8]}"
    return Request(name, "adapt", "schedule", tuple(sorted(partition.served)), due_ns)


def early(
    partition: Partition,
    policy: Policy,
    busy: Collection[str],
    now_ns: int,
    cooldown_minutes: float,
) -> Iterator[Request]:
    """Withdrawals, adaptations for drift, and those for symbols whose events have doubled since they were new."""
    slots, records = partition.engine.slots, partition.state.symbols
    worse = watch.worse_than_base(slots["blocks"], slots["block_counts"]) > 0
    fallen = watch.fall_in_skill(slots["blocks"], slots["block_counts"]) > 0
    retry_seq = np.array([record.retry_seq for record in records], np.int64)
    grown = (retry_seq > 0) & (retry_seq <= slots["clock"][:, NEXT_SEQ])
    asking: dict[Trigger, list[str]] = {}
    for slot in np.flatnonzero(worse | fallen | grown):
        record = records[slot]
        if (
            record.name in busy
            or record.name not in partition.served
            or restraint(record, policy, now_ns, False)
        ):
            continue
        if worse[slot]:
            asking.setdefault("live_score", []).append(record.name)
        elif fallen[slot] and now_ns >= record.drifted_ns + cooldown_minutes * MINUTE_NS:
            asking.setdefault("drift", []).append(record.name)
        elif grown[slot]:
            asking.setdefault("follow_up" if record.attempted_seq else "first", []).append(
                record.name
            )
    for trigger, symbols in asking.items():
        moment = repr(
            [
                (symbol, partition.next_seq(symbol), partition.record(symbol).retry_seq)
                for symbol in symbols
            ]
        )
        name = f"{trigger}-{file_name(moment)}"
        yield Request(
            name,
            "withdraw" if trigger == "live_score" else "adapt",
            trigger,
            tuple(symbols),
            now_ns,
        )


def restraint(record: Symbol, policy: Policy, now_ns: int, by_operator: bool) -> str | None:
    """Why the symbol's model must stay as it is, if it must."""
    if record.name in policy.pinned:
        return "Its model is pinned."
    if policy.paused and not by_operator:
        return "Adaptation is paused."
    if now_ns < record.held_until_ns and not by_operator:
        return "The operator rolled it back, so automation leaves it alone for now."
    return None
