"""Configuring, connecting and closing a librdkafka client of any role."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from streamer.errors import BrokerError
from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka import client, options, tokens
from streamer.sources.kafka.client import TIMEOUT_SECONDS

_COMMON = {"socket.nagle.disable": True, "topic.metadata.refresh.interval.ms": 5_000}
_SIZES = ("fetch.max.bytes", "receive.message.max.bytes")
# Defaults of ours that the client would refuse beside a setting of the user's.
_RULED_OUT = {
    "group.protocol=consumer": (
        "session.timeout.ms",
        "heartbeat.interval.ms",
        "partition.assignment.strategy",
    ),
    "acks=1": ("enable.idempotence",),
    **dict.fromkeys(_SIZES, _SIZES),
}


def translated(settings: KafkaSettings, role: options.Role) -> dict[str, Any]:
    """The user's settings as this client takes them."""
    given = options.given(settings, role)
    options.check_known([name for name in given if name != tokens.PROVIDER], settings)
    provider = (
        tokens.from_function(given.pop(tokens.PROVIDER)) if tokens.PROVIDER in given else None
    )
    if given.get("sasl.mechanism") == "AWS_MSK_IAM":
        given["sasl.mechanism"] = "OAUTHBEARER"
        provider = tokens.from_msk()
    if provider:
        given["oauth_cb"] = lambda _: tuple(provider())
    if tokens.ENDPOINT in given:
        given.setdefault(tokens.METHOD, "oidc")
    if "ssl.certificate.location" in given and "ssl.key.pem" not in given:
        given.setdefault("ssl.key.location", given["ssl.certificate.location"])  # one file for both
    return given


def connect(
    kind: Any,
    settings: KafkaSettings,
    role: options.Role,
    defaults: Mapping[str, object],
    own: dict[str, Any],
) -> Any:
    """A client that has reached the cluster. The user's settings beat `defaults`, but not `own`."""
    given = translated(settings, role)
    said = [*given, *(f"{name}={value}" for name, value in given.items())]
    ruled_out = {name for each in said for name in _RULED_OUT.get(each, ())}
    kept = {name: value for name, value in defaults.items() if name not in ruled_out}
    causes: deque[KafkaError] = deque(maxlen=8)
    brokers = ",".join(settings.brokers)
    config = (
        _COMMON | kept | given | {"bootstrap.servers": brokers, "error_cb": causes.append} | own
    )
    try:
        made = kind(config, logger=_logger(given))
    except KafkaException as error:
        if error.args[0].code() == KafkaError.SASL_AUTHENTICATION_FAILED:
            raise BrokerError(f"cannot get a token for Kafka: {error.args[0].str()}") from None
        raise options.wrong(error.args[0].str()) from None
    try:
        made.list_topics(timeout=TIMEOUT_SECONDS)
    except KafkaException as error:
        made.poll(0)
        close_client(made)
        telling = [cause for cause in causes if cause.code() != KafkaError._ALL_BROKERS_DOWN]
        cause = [*telling, error.args[0]][0]
        raise BrokerError(f"cannot reach Kafka at {brokers}: {cause.str()}") from None
    return made


@contextmanager
def broker_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise BrokerError(f"{doing}: {error.args[0].str()}") from None
    except BufferError:
        raise BrokerError(f"{doing}: the client's queue is full") from None


def _logger(given: Mapping[str, object]) -> logging.Logger:
    """The client logs every retry, so its lines are shown only to a user who asks for them."""
    if not given.keys() & {"log_level", "debug"}:
        return logging.getLogger("kafka")
    logger = logging.getLogger("librdkafka")
    logger.setLevel(logging.DEBUG)
    return logger


def close_client(made: Any) -> None:
    """`close` waits for answers that a broker may never give. Nothing we promise rests on it."""
    if hasattr(made, "close"):
        with suppress(KafkaException, BrokerError):
            client.in_time(made.close)
