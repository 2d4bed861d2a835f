"""The daemon. The names in `__all__` are its Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamer.api.forecaster import Forecaster
    from streamer.api.models import load_model
    from streamer.api.research import joined_outcomes, predict
    from streamer.api.study import compare, explain, read, replay, report, table, train

__all__ = [
    "Forecaster",
    "compare",
    "explain",
    "joined_outcomes",
    "load_model",
    "predict",
    "read",
    "replay",
    "report",
    "table",
    "train",
]
_MODULES = {  # all other names are in `study`
    "Forecaster": "forecaster",
    "load_model": "models",
    "joined_outcomes": "research",
    "predict": "research",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'streamer' has no attribute {name!r}")
    return getattr(import_module(f"streamer.api.{_MODULES.get(name, 'study')}"), name)


def __dir__() -> list[str]:
    return __all__
