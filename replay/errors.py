"""The one error of this package."""


class DataError(ValueError):
    """Market data cannot be read. The message is one line that names the source, the place and the cause."""
