"""The one error that this package raises to its callers."""

from collections.abc import Sequence

_MOST_NAMED = 5


class DataError(ValueError):
    """Market data cannot be read. The message is one line: the source, the place and the cause."""


def first_few(names: Sequence[str]) -> str:
    """The names as a message lists them, cut short if they are many."""
    more = ", ..." if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
