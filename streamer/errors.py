"""Errors whose message is one line that names the cause."""


class StreamerError(Exception):
    """The command cannot go on."""


class BrokerError(StreamerError):
    """Kafka cannot be reached, or did not take what was sent. A daemon connects again."""


class Fenced(StreamerError):
    """Another process has taken the partition."""
