"""The choice between the two client libraries."""

from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka import librdkafka, librdkafka_setup
from streamer.sources.kafka.client import Library
from streamer.sources.kafka.librdkafka_admin import Admin


def library(settings: KafkaSettings) -> Library:
    """The client that the settings name. Its own settings are checked before anything connects."""
    if settings.client == "librdkafka":
        librdkafka_setup.check(settings)
        return Library(librdkafka.Member, librdkafka.Reader, librdkafka.Producer, Admin)
    from streamer.sources.kafka import kafka_python as python  # slow to import

    python.check(settings)
    return Library(python.Member, python.Reader, python.Producer, python.Admin)
