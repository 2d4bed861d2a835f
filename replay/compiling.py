"""How all three packages compile code with numba, and where they keep the result.

numba's own cache watches only the file that defines a function, so it goes on serving old code
after a callee or a constant changes elsewhere. This cache names compiled code by the content of
its module and of all our modules that it imports. Equal sources share it wherever they lie.

`adapters/compiling.py` is a link to `replay/compiling.py`, as neither package imports the other.
"""

import gc
import hashlib
import logging
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
import numpy as np
from numba.core import caching, codegen, compiler, serialize, types
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])

_log = logging.getLogger("streamer.compiling")  # the command line shows what "streamer" logs
_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(
    r"^(?:from|import) ((?:adapters|replay|streamer)[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE
)


@overload
def compiled(function: Function, /) -> Function: ...
@overload
def compiled(**options: bool) -> Callable[[Function], Function]: ...
def compiled(function: Any = None, /, **options: bool) -> Any:
    """Compile a function that Python calls, and cache it. `options` are those of `numba.njit`."""
    if function is None:
        return partial(compiled, **options)
    jit: Any = numba.jit  # its stubs lack `no_cfunc_wrapper`
    dispatcher = jit(function, error_model="numpy", no_cfunc_wrapper=True, **options)
    dispatcher._cache = _ContentCache(function)
    dispatcher._compiler.compile = _collections_paused()(dispatcher._compiler.compile)
    return dispatcher


def inlined(function: Function) -> Function:
    """Compile a helper into each of its compiled callers. Called from Python, it runs as Python.

    A helper can neither allocate nor return an array. In return it counts no references to the
    arrays that it is passed, which would double the cost of an event.
    """
    return _register_helper(function, forceinline=True)


def subroutine(function: Function) -> Function:
    """Like `inlined`, for a large helper: its callers share one copy, which compiles sooner."""
    return _register_helper(function, forceinline=False)


def cache_folders() -> list[Path]:
    """Where compiled code is looked for. It is saved in the first of them that can be written."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    environment = [Path(sys.prefix, "var", "cache")] if sys.prefix != sys.base_prefix else []
    return [folder / "lob-streamer" for folder in (*environment, Path(user_cache))]


@contextmanager
def _collections_paused() -> Iterator[None]:
    """The compiler makes millions of objects, and searching them for cycles is a sixth of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _HelperLibrary(codegen.JITCodeLibrary):
    """Code that is only ever linked into a caller, and is optimised there.

    numba would optimise each helper and turn it into machine code, and do so again with every
    level of callers. That is more than half the time of compiling.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _register_helper(function: Function, forceinline: bool) -> Function:
    """Teach numba to type a call of the function, and to link its code into the caller."""

    @cache
    def compile_for(*arguments: Any) -> Any:
        flags: Any = compiler.Flags()
        flags.no_compile = True
        flags.no_cpython_wrapper = True
        flags.no_cfunc_wrapper = True
        flags.forceinline = forceinline
        flags.error_model = "numpy"
        flags.nrt = False
        contexts = (cpu_target.typing_context, cpu_target.target_context)
        generator = cpu_target.target_context.codegen()
        library = _HelperLibrary(generator, function.__qualname__)  # type: ignore[no-untyped-call]
        with ConfigStack().enter(flags):
            return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)

    class Call(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if keywords:
                raise TypeError(f"{function.__name__} takes its arguments by position")
            return compile_for(*map(types.unliteral, arguments)).signature

    templates.infer_global(function, types.Function(Call))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compile_for(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


class _ContentCache(caching.NullCache):
    """Keeps one file for each signature, so that processes can share a folder without locks."""

    def __init__(self, function: Any) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        # Read now, as the files may be replaced before the first call compiles what was imported.
        self._sources = source_digest(Path(function.__code__.co_filename))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        name = self._file_name(sig, target_context.codegen())
        for folder in cache_folders():
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                saved = pickle.loads((folder / name).read_bytes())
                return compiler.CompileResult._rebuild(target_context, *saved)
        _log.info("compiling %s, which later starts will load", self._name)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # the code holds addresses of this process
            return
        name = self._file_name(sig, cres.codegen)
        content = serialize.dumps(cres._reduce())
        for folder in cache_folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                draft = folder / f".{uuid.uuid4().hex}"
                draft.write_bytes(content)
                draft.replace(folder / name)
                return

    def _file_name(self, signature: Any, generator: Any) -> str:
        versions = (sys.version_info, numba.__version__, np.__version__)
        target = (generator.magic_tuple(), os.environ.get("NUMBA_BOUNDSCHECK"))
        key = repr((self._sources, str(signature), versions, target))
        return f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def source_digest(module: Path) -> list[str]:
    """The checksums of a module and of all our modules that it imports, directly or not."""
    modules = [module]
    for path in modules:
        modules += [imported for imported in _read(path)[1] if imported not in modules]
    return [_read(path)[0] for path in modules]


@cache
def _read(module: Path) -> tuple[str, list[Path]]:
    """A module's checksum, and the files of our modules that it imports at its top level."""
    source = module.read_text("utf-8")
    names = []
    for parent, members in _IMPORT.findall(source):
        names += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    paths = [_ROOT.joinpath(*name.split(".")).with_suffix(".py") for name in dict.fromkeys(names)]
    return hashlib.sha256(source.encode()).hexdigest(), [path for path in paths if path.is_file()]
