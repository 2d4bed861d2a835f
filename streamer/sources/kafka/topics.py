"""The topics that the settings name, as names or as patterns with `*` and `?`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from streamer.errors import StreamerError
from streamer.settings.sources import FeedSettings, KafkaSettings

_WILDCARD = re.compile(r"[*?]")


def check_topics(settings: KafkaSettings) -> None:
    if not settings.brokers or not settings.topic:
        raise StreamerError(f"the setting {'topic' if settings.brokers else 'brokers'} is missing")
    check_names("topic", settings.topic)


def check_names(setting: str, topics: Iterable[str]) -> None:
    for topic in topics:
        if not re.fullmatch(r"[\w.*?-]{1,200}", topic, re.ASCII):
            advice = "up to 200 letters, digits, '.', '_' or '-'"
            raise StreamerError(f"wrong setting {setting}: {topic!r} is not {advice}")


def check_output(settings: FeedSettings) -> None:
    check_names("output_topic", [settings.output_topic])
    if is_pattern(settings.output_topic):
        raise StreamerError("wrong setting output_topic: it is one topic, given by its name")


def check_feed(settings: FeedSettings) -> None:
    """Refuse topics that would be read twice, or that are also written."""
    check_topics(settings)
    check_output(settings)
    check_names("trade_topic", settings.trade_topic)
    for setting, topics in (("topic", settings.topic), ("trade_topic", settings.trade_topic)):
        if matches(settings.output_topic, topics):
            cause = f"it takes in the output topic, {settings.output_topic}"
            raise StreamerError(f"wrong setting {setting}: {cause}")
    if not settings.trade_topic:
        return
    wildcards = [
        list(map(_WILDCARD.findall, each)) for each in (settings.topic, settings.trade_topic)
    ]
    if wildcards[0] != wildcards[1] or len(set(settings.trade_topic)) < len(settings.topic):
        advice = "give one for each topic, in the same order and with the same wildcards"
        raise StreamerError(f"wrong setting trade_topic: {advice}")
    for topic in settings.trade_topic:
        if matches(topic, settings.topic):
            raise StreamerError(f"wrong setting topic: it takes in the trade topic, {topic}")


def is_pattern(topic: str) -> bool:
    return bool(_WILDCARD.search(topic))


def matches(topic: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(topic, pattern) for pattern in patterns)


def subscription(topics: Sequence[str]) -> str | None:
    """The topics as one regular expression that both clients read, if any is a pattern."""
    if not any(map(is_pattern, topics)):
        return None
    return f"^({'|'.join(map(_regex, topics))})$"


def trade_topic_of(topic: str, settings: FeedSettings) -> str | None:
    """The trade topic that goes with a book topic: `book-*` and `trades-*` pair by their stars."""
    for books, trades in zip(settings.topic, settings.trade_topic, strict=False):
        if match := re.fullmatch(_regex(books), topic):
            return _WILDCARD.sub("{}", trades).format(*match.groups())
    return None


def _regex(pattern: str) -> str:
    return pattern.replace(".", "[.]").replace("?", "(.)").replace("*", "(.*)")
