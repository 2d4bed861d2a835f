"""The one error of this package."""


class ModelError(ValueError):
    """A model cannot be read, trained or merged. The message is one line that names the cause."""
