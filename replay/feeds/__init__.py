"""The JSON messages of exchanges, for files and for Kafka alike."""

from replay.feeds.exchanges import FORMS, parse
from replay.feeds.forms import Message

__all__ = ["FORMS", "Message", "parse"]
