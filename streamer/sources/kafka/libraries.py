"""The choice between the two client libraries."""

from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka import librdkafka, librdkafka_setup
from streamer.sources.kafka.client import Library
from streamer.sources.kafka.librdkafka_admin import Admin


def library(settings: KafkaSettings) -> Library:
    """The client that the settings name. Its own settings are checked before anything connects."""
    if settings.client == "librdkafka":
        translated = librdkafka_setup.translated
        chosen = Library(librdkafka.Member, librdkafka.Reader, librdkafka.Producer, Admin)
    else:
        from streamer.sources.kafka import kafka_python as python  # slow to import

        translated = python.translated
        chosen = Library(python.Member, python.Reader, python.Producer, python.Admin)
    translated(settings, "consumer")
    translated(settings, "producer")
    return chosen
