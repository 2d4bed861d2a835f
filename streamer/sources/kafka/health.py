"""What the log, `/readyz` and the metrics say of Kafka."""

import re
import threading
from collections.abc import Callable

import structlog

from streamer import clock
from streamer.daemon.daemon import Daemon
from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka.client import TIMEOUT_SECONDS

log = structlog.get_logger(__name__)
_UNREACHABLE = "Kafka unreachable"
_UNCONFIRMED = "Kafka does not confirm predictions"
_FAILING = "Kafka connection fails"
_NO_ANSWER = re.compile("^cannot reach|^asking.*(timed out|timeout|in time)", re.IGNORECASE)


class Health:
    """Reports each outage of Kafka once, from the serving loop, the writer or the watcher.

    Some faults end every connection soon after it begins. These must show as one long outage, or
    no alert would fire. So after a fault, a new connection counts only once it has lasted.
    """

    def __init__(
        self, daemon: Daemon, settings: FeedSettings, stopping: Callable[[], bool]
    ) -> None:
        self._meter = daemon.meter
        self._settings = settings
        self._stopping = stopping
        self._trial_seconds = daemon.settings.commit_seconds + 2 * TIMEOUT_SECONDS
        self._lock = threading.Lock()
        self._logged = ""
        self._trial_ends: float | None = None  # of the connection in hand
        self._next_trial_seconds = 0.0
        self._is_unconfirmed = False

    def connected(self) -> None:
        self._trial_ends = clock.monotonic() + self._next_trial_seconds
        self._is_unconfirmed = False
        self.still_connected()

    def still_connected(self) -> None:
        if self._trial_ends is not None and clock.monotonic() >= self._trial_ends:
            self._up()

    def disconnected(self, error: BrokerError) -> None:
        was_connected = self._trial_ends is not None
        self._next_trial_seconds = self._trial_seconds * was_connected
        self._trial_ends = None
        cause = _UNREACHABLE if _NO_ANSWER.search(str(error)) else _FAILING
        outlook = "trying again"
        if self._stopping():
            outlook = "the next owner repeats what was not committed"
        self._down(cause, str(error), f"{error}; {outlook}")

    def silent(self, since_ns: int, detail: str) -> None:
        """Report that Kafka has given no sign of life since that time."""
        self._trial_ends = None
        self._down(_UNREACHABLE, detail, f"{detail}; trying again", since_ns)

    def waited(self, confirmed: bool) -> None:
        """Kafka has confirmed the predictions, or five more seconds have passed without that.

        The client keeps trying for minutes, so this shows the daemon as alive, and lets it stop.
        """
        self._meter.beat()
        self._is_unconfirmed = not confirmed
        if not confirmed and self._stopping():
            raise BrokerError("Kafka has not confirmed the last predictions")
        if not confirmed:
            message = "Kafka does not confirm the predictions; reading waits until it does"
            outage = self._meter.feed_outage
            if outage is None or outage.cause != _UNREACHABLE:
                self._down(_UNCONFIRMED, "", message)
        elif self._trial_ends is not None:
            self._up()

    def _down(self, cause: str, detail: str, message: str, since_ns: int | None = None) -> None:
        with self._lock:
            if message != self._logged:
                log.warning(message)
            self._logged = message
            self._meter.feed_down(cause, since_ns, detail)

    def _up(self) -> None:
        with self._lock:
            if self._meter.connected or self._is_unconfirmed:
                return
            settings = self._settings
            log.info(
                "connected",
                brokers=settings.brokers,
                topics=settings.topic,
                output=settings.output_topic,
            )
            self._logged = ""
            self._meter.feed_up()
