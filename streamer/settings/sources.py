"""Where live books and trades come from."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from streamer.settings.fields import Address, SettingsGroup, about, from_json, listed, pairs


class KafkaSettings(SettingsGroup):
    """How to reach Kafka, and the topics of books and trades."""

    brokers: Annotated[list[Address], BeforeValidator(listed)] = about(
        "The HOST:PORT of one or more Kafka brokers.", []
    )
    topic: Annotated[list[str], BeforeValidator(listed)] = about(
        "The topic of the books. `run` takes several, and patterns such as 'book-*'.", []
    )
    trade_topic: Annotated[list[str], BeforeValidator(listed)] = about(
        "The topic of the trades, if they have their own. Give one for each topic of books, such "
        "as 'trades-*'.",
        [],
    )
    format: Literal["json", "arrow", "arrow-mixed"] = about(
        "How messages are written: json, arrow, or arrow-mixed, which puts a partition's symbols "
        "into one message. All three are always read.",
        "json",
    )
    client: Literal["librdkafka", "kafka-python"] = about(
        "The Kafka client: librdkafka, or kafka-python, which is slower.", "librdkafka"
    )
    kafka: Annotated[dict[str, Any], BeforeValidator(pairs)] = about(
        "Settings for the Kafka client as KEY=VALUE, such as security_protocol=SASL_SSL.",
        {},
        repr=False,
    )


class ExchangeSettings(SettingsGroup):
    """Which markets to read straight from an exchange."""

    exchange: str | None = about("Read this exchange's public feed, by its name in ccxt.")
    symbols: Annotated[list[str], BeforeValidator(listed)] = about(
        "The exchange's markets, such as BTC/USDT,ETH/USDT.", []
    )
    exchange_options: Annotated[dict[str, Any], BeforeValidator(from_json)] = about(
        "A JSON object passed to ccxt, such as a proxy. Never an API key.", {}, repr=False
    )


class FeedSettings(ExchangeSettings, KafkaSettings):
    """The live feed of a daemon, and where its predictions go."""

    group: str = about(
        "The Kafka consumer group. All replicas of a store share it, and no other store may.",
        "lob-streamer",
        min_length=1,
    )
    output_topic: str = about("The topic of the predictions.", "lob.predictions")
