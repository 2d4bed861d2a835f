"""How all three packages compile code with numba, and where they keep the result.

By itself, numba's cache watches only the file that defines a function, so it goes on serving old
code after a callee or a constant changes elsewhere. Here a function is cached in a folder that is
named by the content of its module and of all our modules that it imports. An edit to any of them
leads to another folder, and equal sources share a folder wherever they lie.

`adapters/compiling.py` is a link to `replay/compiling.py`, as neither package imports the other.
"""

import atexit
import fcntl
import gc
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast, overload

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_log = logging.getLogger("streamer.compiling")  # the command line shows what "streamer" logs
_config: Any = numba.config
_njit: Any = numba.njit  # its stubs lack some options
_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(
    r"^(?:from|import) ((?:adapters|replay|streamer)[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE
)
# Division by zero gives infinity and does not raise. No function needs numba's entry point for C.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Without `fastmath=False`, a helper would round as the first of its callers to be compiled does.
_HELPER_OPTIONS = _OPTIONS | {"_nrt": False, "fastmath": False}
_cached_functions: set[Callable[..., Any]] = set()
_saving = ExitStack()  # holds a folder's lock while numba writes to the folder


@overload
def compiled(function: Function, /) -> Function: ...
@overload
def compiled(**options: bool) -> Callable[[Function], Function]: ...
def compiled(function: Any = None, /, **options: bool) -> Any:
    """Compile a function that Python calls, and cache it. `options` are those of `numba.njit`."""
    if function is None:
        return partial(compiled, **options)
    _cached_functions.add(function)
    with _numba_settings(DISABLE_JIT=0, CACHE_LOCATOR_CLASSES=f"{__name__}.{_Locator.__name__}"):
        return _njit(function, cache=True, **_OPTIONS, **options)


def inlined(function: Function) -> Function:
    """Compile a helper into each of its compiled callers. Called from Python, it runs as Python.

    A helper can neither allocate nor return an array. In return it counts no references to the
    arrays that it is passed, which would double the cost of an event.
    """
    return register_jitable(forceinline=True, **_HELPER_OPTIONS)(function)


def subroutine(function: Function) -> Function:
    """Like `inlined`, for a large helper: its callers share one copy, which compiles sooner."""
    return register_jitable(forceinline=False, **_HELPER_OPTIONS)(function)


def spliced(function: Function) -> Function:
    """Compile a step as part of its caller, as if its lines stood there. Python must not call it.

    numba turns each `inlined` helper into machine code, with all that it calls, and then does so
    again for its caller. This spares that work for a step that calls much and has few callers.
    A call of such a step must spell out its arguments, without `*`.
    """
    with _numba_settings(DISABLE_JIT=0):
        return cast(Function, _njit(function, inline="always"))


@cache
def cache_folder(name: str) -> Path:
    """The folder of this name in the cache of compiled code. It exists, and can be written.

    An installation that is read-only, such as an image, may hold compiled code too. The folder
    then begins with links to that code, so that only what is missing there is compiled.
    """
    roots = _cache_roots()
    folder = _first_writable(roots) / name
    folder.mkdir(exist_ok=True)
    installed = roots[0] / name
    if installed != folder:
        for file in installed.glob("*"):
            with suppress(FileExistsError):
                (folder / file.name).symlink_to(file)
    return folder


def source_digest(module: Path) -> list[str]:
    """The checksums of a module and of all our modules that it imports, directly or not."""
    modules = [module]
    for path in modules:
        modules += [imported for imported in _read(path)[1] if imported not in modules]
    return [_read(path)[0] for path in modules]


@contextmanager
def _numba_settings(**settings: object) -> Iterator[None]:
    """Change numba's settings for our code alone, so that a program that imports us keeps its own.

    Ours is compiled even under NUMBA_DISABLE_JIT. It handles addresses and vector registers, so it
    cannot run as Python.
    """
    usual = {name: getattr(_config, name) for name in settings}
    vars(_config).update(settings)
    try:
        yield
    finally:
        vars(_config).update(usual)


def _cache_roots() -> tuple[Path, ...]:
    if _config.CACHE_DIR:
        return (Path(_config.CACHE_DIR).absolute(),)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    environment = [Path(sys.prefix, "var", "cache")] if sys.prefix != sys.base_prefix else []
    return tuple(folder / "lob-streamer" for folder in (*environment, Path(user_cache).absolute()))


@cache
def _first_writable(folders: tuple[Path, ...]) -> Path:
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    temporary = tempfile.mkdtemp(prefix="lob-streamer-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


@cache
def _read(module: Path) -> tuple[str, list[Path]]:
    """A module's checksum, and the files of our modules that it imports at its top level."""
    source = module.read_text("utf-8")
    paths = []
    for parent, members in _IMPORT.findall(source):
        place = _ROOT.joinpath(*parent.split("."))
        for member in re.findall(r"\w+", members) or ["__init__"]:
            homes = (place.with_suffix(".py"), place / f"{member}.py", place / "__init__.py")
            paths += [home for home in homes if home.is_file()][:1]
    return hashlib.sha256(source.encode()).hexdigest(), list(dict.fromkeys(paths))


class _Locator:
    """Tells numba where a function is cached. The methods are those that numba asks of a locator.

    numba itself tells apart the signatures, processors and Pythons within a folder.
    """

    def __init__(self, module: str, source: Path) -> None:
        versions = (numba.__version__, np.__version__)
        key = repr((source_digest(source), versions, _config.BOUNDSCHECK, _config.OPT))
        self._folder = cache_folder(f"{module}-{hashlib.sha256(key.encode()).hexdigest()[:32]}")

    @classmethod
    def from_function(cls, function: Callable[..., Any], source: str) -> Self:
        return cls(function.__module__, Path(source))

    def get_cache_path(self) -> str:
        return str(self._folder)

    def ensure_cache_path(self) -> None:
        """numba calls this before it saves, and `_Unlock` ends the turn that begins here.

        Processes must take turns, or two signatures of a function could be given the same file.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        _saving.callback(os.close, descriptor)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def get_source_stamp(self) -> str:
        return self._folder.name

    def get_disambiguator(self) -> str:
        return "code"


class _Unlock(event.Listener):
    """Gives up a folder's lock when numba gives up its own, which it holds until it has saved."""

    def on_start(self, _: event.Event) -> None:
        pass

    def on_end(self, _: event.Event) -> None:
        _saving.close()


class _Compilation(event.Listener):
    """Tells the user when one of our functions has to be compiled, and sets the process up for it.

    The garbage collector is held off, since the compiler makes millions of objects, and searching
    them for cycles is a sixth of its time.
    """

    def __init__(self) -> None:
        self._undo: list[ExitStack] = []  # several, as a function may compile its callees

    def on_start(self, compiling: event.Event) -> None:
        if compiling.data["dispatcher"].py_func not in _cached_functions:
            return
        _log.info("compiling, which can take a minute; later starts will load the result")
        _log.disabled = True  # once is enough for a process
        undo = ExitStack()
        undo.enter_context(_numba_settings(DISABLE_JIT=0))
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        self._undo.append(undo)

    def on_end(self, compiling: event.Event) -> None:
        if compiling.data["dispatcher"].py_func in _cached_functions:
            self._undo.pop().close()


event.register("numba:compile", _Compilation())
event.register("numba:compiler_lock", _Unlock())
