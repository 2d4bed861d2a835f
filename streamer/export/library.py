"""Builds the shared library: the compiled calls, linked with the C shell around them."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numba
import structlog

from adapters.compiling import cache_folder, source_digest
from adapters.serving.memory import RULES, SERVING, Memory
from replay.market import signals
from replay.market.books import PLAIN_SIGNAL, REFERENCE_PRICE
from replay.market.checks import EXPLANATIONS
from replay.market.epochs import EARLIEST_NS, LATEST_NS
from streamer.engine.ticks import BUNDLE_ROWS
from streamer.errors import StreamerError
from streamer.export import calls, image
from streamer.store.guarding import write_whole

log = structlog.get_logger(__name__)
NAME = "liblob.dylib" if sys.platform == "darwin" else "liblob.so"
_HERE = Path(__file__).parent
HEADER = _HERE / "lob.h"
_SHELL = _HERE / "lob.c"
# The extensions of x86-64 that the code may use, and that `lob_open` then asks the processor for.
_EXTENSIONS = (
    *("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "bmi", "bmi2"),
    *("avx512f", "avx512vl", "avx512bw", "avx512dq"),
)
_REASONS = EXPLANATIONS | {
    "ok": "it was taken",
    "warming_up": "a prediction needs ten events of one run",
    "bad_time": "the time is not in nanoseconds between 1973 and 2262",
    "bad_symbol": "lob_symbol has not given this number",
    "bad_argument": "a pointer is null, or a count, a side or a name is out of range",
    "failed": "see lob_error",
}


@dataclass(frozen=True)
class Target:
    """The compiler, and the extensions of the processor that a library is built for."""

    compiler: tuple[str, ...]
    extensions: tuple[str, ...]

    @classmethod
    def of(cls, cpu: str | None) -> Self:
        """`cpu` is a name that the C compiler knows, or None for this processor."""
        compiler = tuple(shlex.split(os.environ.get("CC") or "cc"))
        if not shutil.which(compiler[0]):
            raise StreamerError(
                f"export needs a C compiler, and there is no {compiler[0]}; "
                "install gcc or clang, or name one in the variable CC"
            )
        if platform.machine() != "x86_64":
            if cpu:
                raise StreamerError(
                    "--cpu is for x86-64; this library runs on any processor like ours"
                )
            return cls(compiler, ())
        asked = [*compiler, f"-march={cpu or 'native'}", "-dM", "-E", "-x", "c", os.devnull]
        macros = _run(asked, f"the C compiler does not know the processor {cpu!r}")
        defined = set(re.findall(r"#define __(\w+)__ 1", macros))
        used = (name for name in _EXTENSIONS if name.upper().replace(".", "_") in defined)
        return cls(compiler, tuple(used))

    @property
    def build(self) -> str:
        """Names the library. Only files that bear this name fit its code."""
        sources = [source_digest(path) for path in sorted(_HERE.glob("*.py"))]
        shell = [path.read_bytes() for path in (HEADER, _SHELL)]
        made_of = (sources, shell, numba.__version__, platform.machine(), self.extensions)
        return hashlib.sha256(repr(made_of).encode()).hexdigest()[:16]

    def library(self, flags: tuple[str, ...] = ()) -> bytes:
        """The shared library. `flags` go to the C compiler, for a sanitiser, say."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "lob_build.h").write_text(self._definitions())
            linking = [f"-Wl,-soname,{NAME}", "-Wl,-z,now"]
            if sys.platform == "darwin":
                linking = [f"-Wl,-install_name,@rpath/{NAME}"]
            command = [*self.compiler, "-O2", "-shared", "-fPIC", "-pthread", *flags, *linking]
            files = [_SHELL, self._object_file(folder), "-I", folder, "-lm", "-o", folder / NAME]
            _run([*command, *map(str, files)], "the C compiler failed")
            return (folder / NAME).read_bytes()

    def _object_file(self, scratch: Path) -> Path:
        """Compiling takes a minute, so the result is kept with our other compiled code."""
        kept = cache_folder(f"{calls.__name__}-{self.build}") / "calls.o"
        if not kept.exists():
            log.info("compiling the library, which takes about a minute the first time")
            processor = {
                "NUMBA_CPU_NAME": "x86-64" if platform.machine() == "x86_64" else "generic",
                "NUMBA_CPU_FEATURES": ",".join(f"+{each}" for each in self.extensions),
                "NUMBA_BOUNDSCHECK": "0",
                "NUMBA_DISABLE_JIT": "0",
            }
            command = [sys.executable, "-P", "-m", calls.__name__, str(scratch / kept.name)]
            _run(command, "the library could not be compiled", processor)
            write_whole(kept, (scratch / kept.name).read_bytes())
        return kept

    def _definitions(self) -> str:
        """All that the shell must know of the Python source, as C macros."""
        assert SERVING.fields and RULES.fields
        reasons = ", ".join(f'"{code}: {_REASONS[code]}"' for code in calls.CODES)
        checks = "".join(f'!__builtin_cpu_supports("{x}") ? "{x}" : ' for x in self.extensions)
        macros = {
            "BUILD": f'"{self.build}"',
            "MAGIC": f'"{image.MAGIC.decode()}"',
            "MISSING_EXTENSION": f"({checks}NULL)",
            "REASONS": reasons,
            "ARRAYS": BUNDLE_ROWS,
            "SERVING_ARRAY": Memory._fields.index("serving"),
            "RULES_ARRAY": Memory._fields.index("rules"),
            "SERVING_BYTES": SERVING.itemsize,
            "WEIGHTS_AT": SERVING.fields["weights"][1],
            "EDGES_AT": SERVING.fields["edges"][1],
            "EDGE_COUNT_AT": SERVING.fields["edge_count"][1],
            "BASE_WEIGHTS_AT": RULES.fields["base_weights"][1],
            "PREDICTION_BYTES": calls.PREDICTION.itemsize,
            "TEXT_BYTES": image.TEXT_BYTES,
            "SIGNAL_NAME_BYTES": signals.NAME_BYTES,
            "REFERENCE_ENDING": f'"{signals.REFERENCE_ENDING}"',
            "PLAIN_SIGNAL": PLAIN_SIGNAL,
            "REFERENCE_PRICE": REFERENCE_PRICE,
            "EARLIEST_NS": EARLIEST_NS,
            "LATEST_NS": LATEST_NS,
        }
        return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _run(command: list[str], failure: str, variables: dict[str, str] | None = None) -> str:
    environment = os.environ | (variables or {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if "error:" in line), lines[-1])
        raise StreamerError(f"{failure}: {cause}")
    return done.stdout
