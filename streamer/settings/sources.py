"""Where live books and trades come from."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_settings import NoDecode

from streamer.settings.fields import Address, SettingsGroup, about, listed, pairs


class KafkaSettings(SettingsGroup):
    """How to reach Kafka and a topic."""

    brokers: Annotated[list[Address], NoDecode, BeforeValidator(listed)] = about(
        "Kafka's HOST:PORT.", []
    )
    topic: Annotated[list[str], NoDecode, BeforeValidator(listed)] = about(
        "The topic of the books. `run` takes several, and patterns such as 'book-*'.", []
    )
    format: Literal["json", "arrow"] = about(
        "How to write messages: json or arrow. Both are always read.", "json"
    )
    client: Literal["kafka-python", "librdkafka"] = about(
        "The Kafka client: kafka-python, or librdkafka, which is faster and an extra.",
        "kafka-python",
    )
    kafka: Annotated[dict[str, Any], NoDecode, BeforeValidator(pairs)] = about(
        "KEY=VALUE passed to the Kafka client, such as security_protocol=SASL_SSL.", {}, repr=False
    )


class FeedSettings(KafkaSettings):
    """The live feed of a daemon, and where its predictions go."""

    group: str = about("The consumer group of the store's replicas.", "lob-streamer", min_length=1)
    output_topic: str = about("The topic of the predictions.", "lob.predictions")
