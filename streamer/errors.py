"""Errors whose message is one line that names the cause."""

from pathlib import Path


class StreamerError(Exception):
    """The command cannot go on."""


class BrokerError(StreamerError):
    """Kafka cannot be reached, or did not take what was sent. A daemon connects again."""


class Damaged(StreamerError):
    """A file of the store is not as it was written."""

    def __init__(self, path: str | Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({str(cause).rstrip('.')}); restore it from a backup")
        self.path = path


class Fenced(StreamerError):
    """Another process has taken the partition. The message is the partition's name."""
