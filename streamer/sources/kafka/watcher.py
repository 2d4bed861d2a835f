"""A thread that keeps asking the cluster what a consumer is never told."""

import threading

import structlog

from streamer import clock
from streamer.errors import BrokerError, StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import topics
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Admin, TopicPartition
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.ownership import Ownership

log = structlog.get_logger(__name__)
_PING_SECONDS = 1.0
_SURVEY_SECONDS = 5.0
_POLICY_SECONDS = 15.0  # for which a topic's cleanup.policy is taken to stay the same


class Watcher:
    """Notices a cluster that has gone silent, topics that are missing, and a second store.

    A client is as quiet without its broker, or its topic, as it is without messages. The questions
    have a thread of their own, so that no book waits for an answer.
    """

    def __init__(
        self, admin: Admin, settings: FeedSettings, ownership: Ownership, health: Health
    ) -> None:
        self.partition_counts = admin.topics()  # by topic
        self.heard_at = clock.monotonic()  # the serving loop moves it on too
        self._admin = admin
        self._settings = settings
        self._ownership = ownership
        self._health = health
        self._fault: StreamerError | None = None
        self._warnings: set[str] = set()
        self._compacted: dict[str, tuple[float, bool]] = {}  # by topic, with when that was asked
        self._surveys = 0
        self._missing_since: dict[TopicPartition, int] = {}  # the count of surveys by then
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="kafka watcher", daemon=True).start()

    def check(self) -> None:
        """Raise, in the serving loop, any fault that ends this connection."""
        if self._fault:
            raise self._fault
        self._ownership.check_store_not_moved()
        self._health.still_connected()

    def is_gone(self, partition: TopicPartition) -> bool:
        """Whether the partition has been deleted, so that no symbol need wait for its messages.

        One that has only just been added may be missing from one list of topics, so it takes two.
        """
        topic, number = partition
        if number < self.partition_counts.get(topic, 0):
            self._missing_since.pop(partition, None)
            return False
        return self._surveys > self._missing_since.setdefault(partition, self._surveys) + 1

    def is_compacted(self, topic: str) -> bool:
        """Whether Kafka deletes all but each key's last message. The first such answer warns."""
        asked_at, was_compacted = self._compacted.get(topic, (None, False))
        if asked_at is not None and clock.monotonic() < asked_at + _POLICY_SECONDS:
            return was_compacted
        policy = self._admin.cleanup_policy(topic)
        if policy is None and asked_at is None:
            log.warning(f"the cleanup.policy of {topic} may not be read; is the topic compacted?")
        is_compacted = "compact" in (policy or "")
        if is_compacted and not was_compacted:
            log.warning(
                f"the topic {topic} is compacted (cleanup.policy={policy}), so Kafka deletes books"
                " that are not read in time; each gap is counted and opens new runs"
            )
        self._compacted[topic] = clock.monotonic(), is_compacted
        return is_compacted

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        survey_at = 0.0
        while not self._fault:
            try:
                self._ownership.check_same_cluster(self._admin.cluster_id())
                self.heard_at = clock.monotonic()
                if self.heard_at >= survey_at:
                    survey_at = self.heard_at + _SURVEY_SECONDS
                    self._survey()
            except BrokerError as error:
                self._note_silence(error)
            except StreamerError as error:
                self._fault = error
            if self._closed.wait(_PING_SECONDS):
                return

    def _note_silence(self, error: BrokerError) -> None:
        silent_seconds = clock.monotonic() - self.heard_at
        if silent_seconds >= TIMEOUT_SECONDS and not self._closed.is_set():
            detail = f"cannot reach Kafka at {','.join(self._settings.brokers)}: {error}"
            self._health.silent(clock.now_ns() - int(silent_seconds * 1e9), detail)
            self._fault = BrokerError(detail)

    def _survey(self) -> None:
        self.partition_counts = self._admin.topics()
        self._surveys += 1
        warnings = set(self._topic_faults())
        for warning in sorted(warnings - self._warnings):
            log.warning(warning)
        self._warnings = warnings
        self._ownership.check_still_alone(self._admin)

    def _topic_faults(self) -> list[str]:
        counts = self.partition_counts
        missing = [
            pattern
            for pattern in self._settings.topic
            if not any(topics.matches(topic, [pattern]) for topic in counts)
        ]
        faults = []
        for topic, count in counts.items():
            trade_topic = topics.trade_topic_of(topic, self._settings)
            if trade_topic and trade_topic not in counts:
                missing.append(trade_topic)
            elif trade_topic and counts[trade_topic] != count:
                faults.append(
                    f"{topic} has {count} partitions and {trade_topic} has {counts[trade_topic]};"
                    " a trade is used only on the partition that has its symbol's books"
                )
        waiting = "does not exist, or may not be read; waiting for it"
        return [*faults, *(f"the topic {topic} {waiting}" for topic in missing)]
