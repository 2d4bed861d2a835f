"""The daemon. For research, `load_model`, `predict` and `joined_outcomes` are the public names."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamer.api.research import joined_outcomes, load_model, predict

__all__ = ["joined_outcomes", "load_model", "predict"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(name)
    from streamer.api import research

    return getattr(research, name)
