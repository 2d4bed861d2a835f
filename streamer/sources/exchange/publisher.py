"""Publishing the predictions of a feed that cannot wait for Kafka."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing

import structlog

from streamer.engine import Step
from streamer.errors import BrokerError, StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import ownership, topics
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Producer
from streamer.sources.kafka.libraries import library
from streamer.sources.kafka.output import Output

log = structlog.get_logger(__name__)
_CHECK_SECONDS = 1.0


class Publisher:
    """Sends predictions while Kafka confirms them. During an outage they go to the store alone."""

    def __init__(self, settings: FeedSettings) -> None:
        topics.check_output(settings)
        self.outage: tuple[int, str] | None = (time.time_ns(), "connecting")  # since when, and why
        self._settings = settings
        self._library = library(settings)
        self._output: Output | None = None
        self._lock = threading.Lock()  # so that no producer is closed in the middle of a send
        self._fault: StreamerError | None = None
        self._has_tried = threading.Event()
        self._closed = threading.Event()
        self._thread: threading.Thread

    def start(self, store: str) -> None:
        """Returns after the first try to connect, so that the first predictions are sent too."""
        self._thread = threading.Thread(
            target=self._work, args=(store,), name="output", daemon=True
        )
        self._thread.start()
        self._has_tried.wait()
        if self._fault:
            raise self._fault

    def send(self, step: Step, streams: Sequence[str]) -> None:
        if self._fault:
            raise self._fault
        with self._lock:
            try:
                if self._output:
                    self._output.send_predictions(step, streams, 0)
                    self._output.push()
            except BrokerError as error:
                self._output = None
                self._note_outage(error)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * TIMEOUT_SECONDS)

    def _work(self, store: str) -> None:
        while not self._closed.is_set() and not self._fault:
            try:
                self._stay_connected(store)
            except BrokerError as error:
                self._note_outage(error)
            except StreamerError as error:
                self._fault = error
            self._has_tried.set()
            self._closed.wait(_CHECK_SECONDS)

    def _stay_connected(self, store: str) -> None:
        settings = self._settings
        if not self._has_tried.is_set():
            with closing(self._library.admin(settings)) as admin:
                ownership.wait_until_alone(admin, settings, store, None, self._closed.is_set)
        with closing(self._library.producer(settings, settings.output_topic)) as producer:
            output = Output(producer, settings.format)
            self._output = output
            self.outage = None
            self._has_tried.set()
            try:
                self._watch(producer, output)
            finally:
                with self._lock:
                    self._output = None

    def _watch(self, producer: Producer, output: Output) -> None:
        """Check each second that Kafka confirms the predictions, and raise if it falls behind."""
        while self._output and not self._closed.wait(_CHECK_SECONDS):
            sent = output.sent
            if producer.flush(TIMEOUT_SECONDS):
                continue
            if producer.unconfirmed() > output.sent - sent:
                raise BrokerError("Kafka does not confirm the predictions")
        producer.flush(TIMEOUT_SECONDS)

    def _note_outage(self, error: BrokerError) -> None:
        if not self.outage or self.outage[1] != str(error):
            log.warning(f"{error}; predictions go only to the store until Kafka is back")
        self.outage = (self.outage[0] if self.outage else time.time_ns(), str(error))
