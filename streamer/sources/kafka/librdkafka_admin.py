"""Questions about the cluster, asked through librdkafka. `client.Admin` describes each method."""

from collections.abc import Sequence
from concurrent import futures
from typing import Any

import confluent_kafka as kafka
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

from streamer.errors import BrokerError
from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka import client
from streamer.sources.kafka.client import TIMEOUT_SECONDS
from streamer.sources.kafka.librdkafka_setup import broker_errors, connect

_LONGEST_REQUEST_SECONDS = 3_600  # that librdkafka allows


class Admin:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._client: Any = None
        self._connected()

    def cluster_id(self) -> str:
        admin = self._connected()
        admin.poll(0)  # or its log and errors would pile up
        with broker_errors("asking about the cluster"):
            answer = admin.describe_cluster(request_timeout=TIMEOUT_SECONDS).result()
        return answer.cluster_id or ""

    def topics(self) -> dict[str, int]:
        with broker_errors("asking for topics"):
            found = self._connected().list_topics(timeout=TIMEOUT_SECONDS).topics
        return {name: len(topic.partitions) for name, topic in found.items()}

    def cleanup_policy(self, topic: str) -> str | None:
        admin = self._connected()
        asked = ConfigResource("topic", topic)
        try:
            answer = admin.describe_configs([asked], request_timeout=TIMEOUT_SECONDS)
            entry = answer[asked].result().get("cleanup.policy")
        except KafkaException as error:
            if error.args[0].code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT):
                raise BrokerError(f"asking about {topic}: {error.args[0].str()}") from None
            return None
        return None if entry is None else str(entry.value)

    def groups(self) -> list[str]:
        admin = self._connected()
        with broker_errors("asking for groups"):
            found = admin.list_consumer_groups(request_timeout=TIMEOUT_SECONDS).result()
        empty = kafka.ConsumerGroupState.EMPTY
        return [group.group_id for group in found.valid if group.state != empty]

    def client_ids(self, groups: Sequence[str]) -> dict[str, list[str]]:
        """librdkafka aborts the process if it finds a group's coordinator after giving up on it.

        So it is never let give up. We do the waiting, and end a late request with its client.
        See https://github.com/confluentinc/librdkafka/issues/4605.
        """
        admin = self._connected()
        answers = admin.describe_consumer_groups(
            list(groups), request_timeout=_LONGEST_REQUEST_SECONDS
        )
        if futures.wait(answers.values(), TIMEOUT_SECONDS).not_done:
            self._client = None
            raise BrokerError("asking about groups: no answer in time")
        found: dict[str, list[str]] = {}
        for group, answer in answers.items():
            error = answer.exception()
            if error and error.args[0].code() == KafkaError._TIMED_OUT:
                raise BrokerError(f"asking about the group {group}: {error.args[0].str()}")
            found[group] = [] if error else [each.client_id for each in answer.result().members]
        return found

    def close(self) -> None:
        """The client has no `close`, and ends with its last reference."""

    def _connected(self) -> Any:
        """The client. Hold it while waiting for an answer, since another thread may drop it."""
        made = self._client
        if made is None:
            made = connect(AdminClient, self._settings, "admin", client.COMMON, {})
            self._client = made
        return made
