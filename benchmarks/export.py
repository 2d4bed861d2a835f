"""The exported library: a tick against ONNX Runtime's bare call from C, and its tail in reloads.

It needs ONNX Runtime's C library, such as conda-forge's `onnxruntime-cpp`, under LOB_ONNXRUNTIME.
`python -m benchmarks.export markets` instead compares it with a Forecaster on every whole market.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.forecasts.markets import files_of
from benchmarks.workload import compare, events, whole
from replay.files.inputs import read
from replay.market.books import concat
from streamer.api.saving import Contents
from streamer.engine import Prepared
from streamer.export import exporting, library
from streamer.export.image import image
from streamer.export.library import Target
from tests.export.binding import Handle, built
from tests.export.test_export import BASE, REAL_MARKETS, assert_same_with_swaps, troubled
from tests.markets import made_up_adapter

BOOKS = 20_000


def written(folder, name, **contents):
    (folder / name).write_bytes(
        image(Contents(BASE, 30.0, "all", **contents), Target.of(None).build)
    )
    return folder / name


def speed(folder):
    from benchmarks.peers import onnx_network

    if "LOB_ONNXRUNTIME" not in os.environ:
        print("left out: set LOB_ONNXRUNTIME to the folder that has ONNX Runtime's include and lib")
        return
    peer = Path(os.environ["LOB_ONNXRUNTIME"])
    headers = next(peer.glob("include/**/onnxruntime_c_api.h")).parent
    linking = ("-isystem", headers, "-L", peer / "lib", "-lonnxruntime", f"-Wl,-rpath,{peer}/lib")
    program = built(Path(__file__).parent / "c" / "ticks.c", folder, folder / "ticks", *linking)
    adapters = [Prepared.of(BASE, made_up_adapter(BASE, "A", seed)) for seed in range(2)]
    files = [written(folder, each.id, adapters={"A": each}) for each in adapters]
    levels = whole(events(BOOKS, 1)).levels.reshape(-1, 10, 2, 2)
    levels.transpose(0, 2, 1, 3)[:, ::-1].tofile(folder / "books")
    graphs = [folder / f"{layout}.onnx" for layout in onnx_network.LAYOUTS]
    for path in graphs:
        path.write_bytes(onnx_network.graph(BASE, path.stem, 1, whole=True).SerializeToString())

    taken = defaultdict(list)
    printed = subprocess.check_output([program, *files, folder / "books", *graphs], text=True)
    for name, micros in map(str.split, printed.splitlines()):
        taken[name].append(float(micros))
    theirs = min((times for name, times in taken.items() if name.startswith("peer")), key=median)
    compare(
        "a whole tick with an adapter, against the bare call", taken["ours"], theirs, "µs", "3x"
    )
    for name in ("quiet", "reloading"):
        times = (taken[f"{name}_median"], taken[f"{name}_p99"])
        compare(f"the median against the p99, {name}", *times, "µs", "1.5x at most")


def markets(folder):
    for name in sys.argv[2:] or REAL_MARKETS:
        rows = troubled(concat(list(read(files_of(name)))), len(name))
        assert_same_with_swaps(
            rows,
            lambda path: Handle(folder / library.NAME, path),
            lambda *given, **contents: written(folder, *given, **contents),
        )
        print(f"{name}: the same on {len(rows):,} books, trades and signals", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        exporting.export(None, Path(scratch), None, None, follow=False)
        (markets if sys.argv[1:2] == ["markets"] else speed)(Path(scratch))
