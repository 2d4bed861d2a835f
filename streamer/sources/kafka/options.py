"""The user's client settings, checked and spelt as each library wants them."""

from collections.abc import Callable
from typing import Any, Literal

import confluent_kafka
import msgspec

from streamer.errors import StreamerError
from streamer.settings.sources import KafkaSettings

Role = Literal["consumer", "producer", "admin"]

# The same TLS or SASL setting in kafka-python and in librdkafka. Either name works on both.
_SYNONYMS = {
    "sasl.plain.username": "sasl.username",
    "sasl.plain.password": "sasl.password",
    "ssl.cafile": "ssl.ca.location",
    "ssl.certfile": "ssl.certificate.location",
    "ssl.keyfile": "ssl.key.location",
    "ssl.password": "ssl.key.password",
    "ssl.crlfile": "ssl.crl.location",
    "ssl.ciphers": "ssl.cipher.suites",
}
_CHECK_HOSTNAME = "ssl.check.hostname"
_IDENTIFICATION = "ssl.endpoint.identification.algorithm"
_RESPELT = {"log.level": "log_level", "sasl.mechanisms": "sasl.mechanism"}
_RESERVED = (
    "enable.auto.commit",
    "auto.offset.reset",
    "group.id",
    "bootstrap.servers",
    "metadata.broker.list",
    "transactional.id",
)


def wrong(cause: object) -> StreamerError:
    return StreamerError(f"wrong setting kafka: {cause}")


def given(settings: KafkaSettings, role: Role) -> dict[str, Any]:
    """The settings for a client in this role, in librdkafka's names.

    A name that opens with `consumer.` or `producer.` is for that side only. Questions about the
    cluster concern what is read, so an admin client takes the consumer's.
    """
    side = "producer" if role == "producer" else "consumer"
    named = {_dotted(name): value for name, value in settings.kafka.items()}
    shared = {
        name: value
        for name, value in named.items()
        if not name.startswith(("consumer.", "producer."))
    }
    own = {
        name.removeprefix(f"{side}."): value
        for name, value in named.items()
        if name.startswith(f"{side}.")
    }
    options = {
        (_SYNONYMS | _RESPELT).get(name, name): value for name, value in (shared | own).items()
    }
    for name in ("security.protocol", "sasl.mechanism"):
        if name in options:
            options[name] = str(options[name]).upper()
    if _CHECK_HOSTNAME in options:
        checks = typed(_CHECK_HOSTNAME, options.pop(_CHECK_HOSTNAME), True)
        options[_IDENTIFICATION] = "https" if checks else "none"
    _check_promises(options)
    return options


def in_kafka_pythons_names(options: dict[str, Any]) -> dict[str, Any]:
    names = {librdkafka: own for own, librdkafka in _SYNONYMS.items()}
    options = dict(options)
    if _IDENTIFICATION in options:
        options[_CHECK_HOSTNAME] = options.pop(_IDENTIFICATION) != "none"
    return {names.get(name, name).replace(".", "_"): value for name, value in options.items()}


def typed(name: str, value: Any, default: Any) -> Any:
    """Flags and variables give text, where kafka-python wants the type of its default."""
    is_number = isinstance(default, int | float) or name.endswith("_bytes")
    if not isinstance(value, str) or value == "all" or not is_number:
        return value
    try:
        return msgspec.convert(value, bool if isinstance(default, bool) else int, strict=False)
    except msgspec.ValidationError:
        raise wrong(f"{name} takes a value such as {default}") from None


def check_known(names: list[str], settings: KafkaSettings) -> None:
    """Refuse a setting that the chosen client lacks, and name the other if that one has it."""
    client = settings.client
    other = next(each for each in _KNOWS if each != client)
    for name in names:
        if _KNOWS[client](name):
            continue
        spelt = next((own for own in settings.kafka if _dotted(own).endswith(_dotted(name))), name)
        if _KNOWS[other](name):
            raise wrong(f"only {other} has the setting {spelt}; drop it, or give --client {other}")
        raise wrong(f"{client} has no setting {spelt}")


def _dotted(name: str) -> str:
    return name.lower().replace("_", ".")


def _librdkafka_knows(name: str) -> bool:
    """It lists no settings, but names the first that it lacks. A made-up second ends the call."""
    if name == "max.poll.records":  # which it takes, but heeds only in a share consumer
        return False
    try:
        confluent_kafka.Producer({name: "0", "no such setting": ""})
    except (confluent_kafka.KafkaException, TypeError, ValueError) as error:
        return f'No such configuration property: "{name}"' not in str(error)
    return True


def _kafka_python_knows(name: str) -> bool:
    from kafka import KafkaConsumer, KafkaProducer  # slow to import, and seldom needed

    known = KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
    return all(each in known for each in in_kafka_pythons_names({name: ""}))


_KNOWS: dict[str, Callable[[str], bool]] = {
    "librdkafka": _librdkafka_knows,
    "kafka-python": _kafka_python_knows,
}


def _check_promises(options: dict[str, Any]) -> None:
    for name in _RESERVED:
        if name in options:
            raise wrong(f"{name} is the daemon's own to set")
    if any(str(options.get(name)) == "0" for name in ("acks", "request.required.acks")):
        raise wrong("with acks=0 predictions could be lost unnoticed")
