"""What the log, `/readyz` and the metrics say of Kafka."""

import time
from collections.abc import Callable

import structlog

from streamer.daemon.meter import Meter
from streamer.errors import BrokerError
from streamer.settings import Settings
from streamer.sources.kafka.client import TIMEOUT_SECONDS

log = structlog.get_logger(__name__)


class Health:
    """A fault that ends every connection soon after it begins shows as one long outage, so that an alert fires."""

    def __init__(self, meter: Meter, settings: Settings, stopping: Callable[[], bool]) -> None:
        self._meter, self._settings, self._stopping = meter, settings, stopping
        self._cause = ""
        self._began: float | None = None  # the connection in hand
        self._trial_seconds = (
            0.0  # for which it must last, unless Kafka confirms predictions before
        )

    def begin(self) -> None:
        self._began = time.monotonic()
        self.last()

    def last(self) -> None:
        if self._began is not None and time.monotonic() >= self._began + self._trial_seconds:
            self._recover()

    def end(self, error: BrokerError) -> None:
        self._trial_seconds = (
            0.0 if self._began is None else self._settings.commit_seconds + 2 * TIMEOUT_SECONDS
        )
        self._began = None
        outlook = (
            "the next owner repeats what was not committed" if self._stopping() else "trying again"
        )
        self._fail(f"{error}; {outlook}")

    def waited(self, confirmed: bool) -> None:
        """The client keeps trying for minutes. Meanwhile the daemon is alive but not ready, and can be stopped."""
        self._meter.alive_at = time.monotonic()
        if confirmed:
            self._recover()
        elif self._stopping():
            raise BrokerError("Kafka has not confirmed the last predictions")
        else:
            self._fail("Kafka does not confirm the predictions; reading waits until it does")

    def _fail(self, cause: str) -> None:
        if cause != self._cause:
            log.warning(cause)
        self._meter.connected, self._cause = False, cause

    def _recover(self) -> None:
        if not self._meter.connected:
            settings = self._settings
            log.info(
                "connected",
                brokers=settings.brokers,
                topics=settings.topic,
                output=settings.output_topic,
            )
        self._meter.connected, self._cause, self._trial_seconds = True, "", 0.0
