"""The one error that this package raises to its callers."""


class DataError(ValueError):
    """Market data cannot be read. The message is one line: the source, the place and the cause."""
