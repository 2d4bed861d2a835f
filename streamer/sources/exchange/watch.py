"""How one symbol's subscription stands, and when it may be tried again."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import structlog

from streamer import clock

log = structlog.get_logger(__name__)
MOST_IN_BATCH = 10  # symbols in one request, which is the most that Bybit's spot takes
SILENCE_SECONDS = 30.0
_LONGEST_SILENCE_SECONDS = 480.0
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30.0
_LONGEST_REFUSED_SECONDS = 300.0
_HEALTHY_SECONDS = 60.0  # a subscription that lasts this long clears the count of failures


class Ending(Enum):
    """Why a symbol leaves its connection."""

    BROKEN = auto()  # updates are known to be lost, or the connection is
    REFUSED = auto()  # no book came, although the exchange could be reached
    SILENT = auto()  # the subscription may be dead, or the market quiet
    MOVED = auto()  # there are too many connections


@dataclass(eq=False)
class Watch:
    """One symbol. While `is_taken`, only the thread of its connection changes it."""

    name: str  # as the user spells it
    market: dict[str, Any] = field(default_factory=dict)  # ccxt's
    is_taken: bool = False
    is_new: bool = True  # until its first book
    # Since when it has had no right book, and why. None while it has one, or may have.
    outage: tuple[int, str] | None = field(default_factory=lambda: (time.time_ns(), "connecting"))
    due: float = 0.0  # when it may be subscribed again
    batch: int = MOST_IN_BATCH  # the most symbols that it is subscribed with
    silence_seconds: float = SILENCE_SECONDS  # after which it is subscribed again
    _failures: int = 0  # in a row
    _live_since: float | None = None

    @property
    def group(self) -> tuple[Any, ...]:
        """Symbols of one group can share a request. Spot and futures have different servers."""
        return self.market.get("type"), self.market.get("linear"), self.batch

    def begin(self, is_unchanged: bool) -> None:
        """Note a subscription's first book. If it is unchanged, the market was only quiet."""
        longer = min(2 * self.silence_seconds, _LONGEST_SILENCE_SECONDS)
        self.silence_seconds = longer if is_unchanged else SILENCE_SECONDS
        self.batch = MOST_IN_BATCH
        self.is_new = False
        self._live_since = clock.monotonic()
        if self.outage:
            log.info("subscribed", symbol=self.name)
        self.outage = None

    def check_wait(self) -> None:
        """Count the symbol as missing if it has long waited for a new connection."""
        if not (self.is_taken or self.outage) and clock.monotonic() > self.due + SILENCE_SECONDS:
            self.outage = (time.time_ns(), "it waits for its turn to be subscribed again")

    def end(self, ending: Ending, cause: str) -> None:
        """Leave the connection. Each failure in a row doubles the wait for the next."""
        now = clock.monotonic()
        if self._live_since is not None and now > self._live_since + _HEALTHY_SECONDS:
            self._failures = 0
        self._live_since = None
        longest = _LONGEST_REFUSED_SECONDS if ending is Ending.REFUSED else _LONGEST_WAIT_SECONDS
        self.due = now + min(_FIRST_WAIT_SECONDS * 2 ** min(self._failures, 10), longest)
        if ending in (Ending.BROKEN, Ending.REFUSED):
            self._failures += 1
            if not self.outage or self.outage[1] != cause:
                log.warning(f"cannot read {self.name}: {cause}; trying again")
            self.outage = (self.outage[0] if self.outage else time.time_ns(), cause)
        self.is_taken = False
