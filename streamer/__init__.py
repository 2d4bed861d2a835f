"""The daemon. For research, `load_model`, `predict` and `joined_outcomes` are the public names."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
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


def _can_write(folder: str) -> bool:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _ensure_compile_cache() -> None:
    """numba raises at import if it can write neither beside the code nor in the user's cache."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    places = (
        os.environ.get("NUMBA_CACHE_DIR"),
        f"{Path(__file__).parent}/__pycache__",
        f"{user_cache}/numba",
    )
    if not any(place and _can_write(place) for place in places):
        os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(prefix="lob-streamer-")
        atexit.register(shutil.rmtree, os.environ["NUMBA_CACHE_DIR"], ignore_errors=True)


_ensure_compile_cache()
