"""When each symbol was last heard, and where its days end in the journal."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.recipe import MIN_EVENTS
from replay.market.hours import Market, calendars
from replay.market.sequencer import LAST_NS, NEXT_SEQ
from replay.market.slots import Slots
from streamer.settings.daemon import MAX_DAYS


def declare(slots: Slots) -> None:
    slots.declare(
        quiet_seconds=np.zeros(
            1
        ),  # of trading hours in which the daemon was up to date and heard nothing of it
        heard=np.zeros((1, 2), np.int64),  # its next `seq` and last time when that was counted
        day=np.zeros(1, np.int64),
        day_ends=np.zeros(
            (1, MAX_DAYS + 2), np.int64
        ),  # a `seq` that each of its days reached, newest last
    )


def count_quiet(slots: Slots, markets: Sequence[Market], now_ns: int, seconds: float) -> None:
    heard = slots["clock"][:, [NEXT_SEQ, LAST_NS]]
    _, is_open = calendars(markets, slots.names, np.arange(len(slots)), np.full(len(slots), now_ns))
    still = (heard == slots["heard"]).all(axis=1)
    slots["quiet_seconds"][:] = (slots["quiet_seconds"] + seconds * is_open) * still
    slots["heard"][:] = heard


def mark_days(slots: Slots, markets: Sequence[Market]) -> None:
    """A day that passes unseen between two calls only makes `needed_from` reach further back."""
    clock, ends = slots["clock"], slots["day_ends"]
    day, is_open = calendars(markets, slots.names, np.arange(len(slots)), clock[:, LAST_NS].copy())
    new = is_open & (day != slots["day"])
    ends[new] = np.roll(ends[new], -1, axis=1)
    ends[is_open, -1], slots["day"][is_open] = clock[is_open, NEXT_SEQ], day[is_open]


def needed_from(day_ends: NDArray[np.int64], days: int) -> int:
    """A `seq` before which adaptation reads nothing: it takes today, `days` whole days, and more if those are thin."""
    reached = day_ends[-1 - np.arange(days + 1, len(day_ends))]
    return int(next((seq for seq in reached if seq <= day_ends[-1] - MIN_EVENTS), 0))
