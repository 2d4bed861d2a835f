"""Each reader's time against the bare parse of the same bytes, and its memory as a file grows.

python -m benchmarks readers
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from replay.files.inputs import read
from replay.market.book_table import from_arrow, to_arrow
from replay.market.books import COLUMNS, concat
from replay.simulator import simulate
from replay.wire.encoder import encode_json

DATA = Path(os.environ.get("LOB_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
ROWS = 150_000
ROUNDS = 5
_PEAK = """
import pathlib, sys, benchmarks.readers
benchmarks.readers.drain(pathlib.Path(sys.argv[1]))
print(benchmarks.readers.peak_mb())
"""


def drain(path: Path) -> int:
    return sum(map(len, read([path])))


def peak_mb() -> float:
    """On Linux `ru_maxrss` would start from the parent's peak."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Time as a multiple of the bare parse: median (least to most) of {ROUNDS} rounds")
        for label, path, bare in _cases(folder):
            _compare(label, path, bare)
        print(f"\nPeak memory of the process in MB, at {ROWS:,} and {10 * ROWS:,} rows")
        for suffix, writer in ((".csv", pyarrow.csv.CSVWriter), (".parquet", pq.ParquetWriter)):
            for label, symbols in (("in time order", 1), ("sorted by symbol", 4)):
                peaks = [
                    _peak(_repeated(folder / f"long{suffix}", writer, symbols, times))
                    for times in (1, 10)
                ]
                print(f"{suffix[1:] + ', ' + label:<34}{peaks[0]:6.0f} {peaks[1]:6.0f}")


def _cases(folder: Path) -> Iterator[tuple[str, Path, Callable[[], object]]]:
    table = _books(4, ROWS)
    for label, rows in (
        ("CSV, epoch times", table.set_column(1, "ts", table["ts"].cast(pa.int64()))),
        ("CSV, ISO times", table),
        ("CSV, with a venue column", table.append_column("exchange", pa.repeat("x", len(table)))),
        ("CSV, one symbol", _books(1, ROWS)),
    ):
        pyarrow.csv.write_csv(
            rows, path := folder / "books.csv", pyarrow.csv.WriteOptions(quoting_style="none")
        )
        yield label, path, partial(pyarrow.csv.read_csv, path)
    (packed := folder / "books.csv.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    yield "CSV, one symbol, gzip", packed, partial(pyarrow.csv.read_csv, packed)
    for label, rows in (("Parquet", table), ("Parquet, levels in lists", _as_lists(table))):
        pq.write_table(rows, path := folder / "books.parquet")
        yield label, path, partial(pq.read_table, path)
    (path := folder / "books.jsonl").write_bytes(b"\n".join(encode_json(from_arrow(table))))
    yield "JSON Lines, our messages", path, partial(_parse_lines, path)
    pyarrow.csv.write_csv(_changed_levels(), path := folder / "changes.csv")
    yield "Tardis, changed levels", path, partial(pyarrow.csv.read_csv, path)
    if not DATA.exists():
        print("The real files are left out: set LOB_TEST_DATA to their folder")
        return
    yield from _real_cases(folder)


def _real_cases(folder: Path) -> Iterator[tuple[str, Path, Callable[[], object]]]:
    path = DATA / "binance/books/cm_btcusd_perp.csv.gz"
    yield "Binance table, gzip", path, partial(pyarrow.csv.read_csv, path)
    path = DATA / "binance/raw/ethusd_perp_20240808.gz"
    yield "Binance capture, gzip", path, partial(_parse_lines, path)
    path = DATA / "databento/ESH4.20231225.mbo.dbn.zst"
    yield "Databento MBO, against its decoder", path, partial(_decode_dbn, path)
    header, _, rows = next(DATA.glob("tardis/*book_snapshot*")).read_text().partition("\n")
    (path := folder / "tardis.csv").write_text(f"{header}\n" + f"{rows.strip()}\n" * 6000)
    yield "Tardis, 25 levels, repeated", path, partial(pyarrow.csv.read_csv, path)
    pair = [folder / path.name for path in sorted(DATA.glob("lobster/AAPL_*"))]
    for path in pair:
        path.write_text(f"{(DATA / 'lobster' / path.name).read_text().strip()}\n" * 200)
    headless = pyarrow.csv.ReadOptions(autogenerate_column_names=True)
    yield (
        "LOBSTER, repeated",
        pair[0],
        lambda: [pyarrow.csv.read_csv(path, headless) for path in pair],
    )
    path = DATA / "fi2010/books.parquet"
    yield "FI-2010 as Parquet", path, partial(pq.read_table, path)
    with zipfile.ZipFile(DATA / "fi2010/data.zip") as archive:
        path = folder / "Test_Dst_NoAuction_DecPre_CF_9.txt"
        with archive.open(path.name) as member, path.open("wb") as file:
            shutil.copyfileobj(member, file)
    yield "FI-2010, against numpy.loadtxt", path, partial(np.loadtxt, path)


def _parse_lines(path: Path) -> None:
    for line in pa.input_stream(str(path)).read().splitlines():
        msgspec.json.decode(line[line.find(b"{") :])


def _decode_dbn(path: Path) -> object:
    import databento_dbn

    decoder = databento_dbn.DBNDecoder()
    decoder.write(pa.input_stream(str(path)).read())
    return decoder.decode()


def _changed_levels() -> pa.Table:
    """A snapshot of 99 levels, and then updates of three levels each."""
    random = np.random.default_rng(0)
    rows = np.arange(3 * ROWS)
    is_bid = random.random(len(rows)) < 0.5
    us = 1_710_000_000_000_000 + 1000 * np.maximum(rows // 3, 32)
    columns = {
        "exchange": pa.repeat("venue", len(rows)),
        "symbol": pa.repeat("S0", len(rows)),
        "timestamp": us,
        "local_timestamp": us + 5,
        "is_snapshot": rows < 99,
        "side": np.where(is_bid, "bid", "ask"),
        "price": 100 + np.where(is_bid, -0.25, 0.25) * random.integers(1, 50, len(rows)),
        "amount": random.integers(3, size=len(rows)),
    }
    return pa.table(columns)


def _books(symbols: int, rows: int) -> pa.Table:
    return to_arrow(
        concat(list(simulate([f"S{number}" for number in range(symbols)], rows // symbols)))
    )


def _as_lists(table: pa.Table) -> pa.Table:
    levels = np.stack([table[name].to_numpy() for name in COLUMNS], axis=1).reshape(-1, 10, 2, 2)
    lists = table.select(["symbol", "ts"])
    for side, name in enumerate(("asks", "bids")):
        pairs = pa.ListArray.from_arrays(
            np.arange(0, levels.size // 2 + 1, 2), levels[:, :, side].ravel()
        )
        lists = lists.append_column(
            name, pa.ListArray.from_arrays(np.arange(0, len(pairs) + 1, 10), pairs)
        )
    return lists


def _compare(label: str, path: Path, bare: Callable[[], object]) -> None:
    rows = drain(path)
    ours, theirs = np.transpose(
        [(_seconds(partial(drain, path)), _seconds(bare)) for _ in range(ROUNDS)], (1, 2, 0)
    )
    ratios = np.sort(ours[0] / theirs[0])
    wall_us, cpu_us = np.median(ours, axis=1) / rows * 1e6
    spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(
        f"{label:<35}{np.median(ratios):5.2f} {spread} {wall_us:6.2f} µs a row, {cpu_us:6.2f} of CPU"
    )


def _seconds(work: Callable[[], object]) -> tuple[float, float]:
    """The time on the clock, and that of all threads on the CPU."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - cpu_start


def _repeated(
    path: Path, open_writer: Callable[..., pq.ParquetWriter], symbols: int, times: int
) -> Path:
    table = _books(1, ROWS // 4)
    with open_writer(path, table.schema) as writer:
        for part in range(4 * times):
            symbol, hour = divmod(part, 4 * times // symbols)
            later = pc.add(table["ts"], pa.scalar(hour * 3600, pa.duration("s")))
            writer.write_table(
                table.set_column(0, "symbol", pa.repeat(f"S{symbol}", len(table))).set_column(
                    1, "ts", later
                )
            )
    return path


def _peak(path: Path) -> float:
    return float(
        subprocess.check_output(
            [sys.executable, "-c", _PEAK, str(path)], cwd=Path(__file__).parents[1]
        )
    )


if __name__ == "__main__":
    main()
