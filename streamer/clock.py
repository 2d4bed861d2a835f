"""The one clock that the daemon's timers read, so that a test can advance it instead of waiting."""

import time

_ahead_seconds = 0.0


def monotonic() -> float:
    """Seconds that only ever rise, for timeouts and periods."""
    return time.monotonic() + _ahead_seconds


def now_ns() -> int:
    """Nanoseconds since 1970, for times that are stored or shown. They can jump."""
    return time.time_ns() + int(_ahead_seconds * 1e9)


def advance(seconds: float) -> None:
    """Let so much time pass at once, for every timer of this process."""
    global _ahead_seconds
    _ahead_seconds += seconds


class Periodic:
    """Something that is done at most once in so many seconds."""

    def __init__(self, seconds: float, at_once: bool = False) -> None:
        self._seconds = seconds
        self._last = monotonic() - (seconds if at_once else 0)

    def elapsed(self) -> float:
        """The seconds since it was last due, if it is due again now. Otherwise 0."""
        seconds = monotonic() - self._last
        if seconds < self._seconds:
            return 0.0
        self._last += seconds
        return seconds
