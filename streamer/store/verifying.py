"""Proving that a store is whole, and repairing one that is not by accepting its losses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from adapters.errors import ModelError
from adapters.spec import WINDOW
from streamer.errors import Damaged
from streamer.logs import Bar
from streamer.store.commits import CommitLog
from streamer.store.consistency import find_mismatches
from streamer.store.expiry import Needs, SymbolNeeds
from streamer.store.manifest import DataFile, commit_span
from streamer.store.numbered import read_json
from streamer.store.parquet import Selection
from streamer.store.requests import CLOSED, Request
from streamer.store.store import Store, model_name
from streamer.store.tables import SYMBOLS, Replaced

_SET_ASIDE = "lost+found/"
_KEYS = pa.schema({"symbol": SYMBOLS, "seq": pa.int64(), "ts": pa.timestamp("ns", "UTC")})


@dataclass
class Findings:
    """What is wrong with a store, and what a repair would do about it."""

    problems: list[str] = field(default_factory=list)
    files: int = 0  # how many were read
    lost: list[DataFile] = field(default_factory=list)  # live, but missing or damaged
    useless: list[str] = field(default_factory=list)  # stray files and damaged models

    def add(self, problem: object) -> None:
        if str(problem) not in self.problems:
            self.problems.append(str(problem))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note damage and go on, so that one run names all of it."""
        try:
            yield
        except (Damaged, ModelError) as error:
            self.add(error)


def verify(store: Store, needs: Needs, progress: Bar = lambda done, total: None) -> Findings:
    """Read all of a store, which may be in use, and say what is missing, doubled or damaged."""
    findings = Findings()
    for partition in store.partitions():
        with findings.collecting():
            store.latest(partition)
    for read in (store.placements.read, store.policy):
        with findings.collecting():
            read()
    if findings.problems:
        return findings  # without these, nothing says what else there should be
    _check_files(store, findings, progress)
    _check_listing(store, findings)
    _check_requests(store, findings)
    symbols = needs()
    _check_models(store, symbols, findings)
    for table in ("journal", "predictions", "outcomes"):
        if not any(file.table == table for file in findings.lost):
            with findings.collecting():
                _check_rows(store, table, symbols, findings)
    return findings


def repair(store: Store, findings: Findings) -> None:
    """Commit that what is lost is gone. What is of no use is moved to `lost+found/`."""
    for name in [*findings.useless, *(file.name for file in findings.lost)]:
        with suppress(FileNotFoundError):
            store.blobs.put(_SET_ASIDE + name, store.blobs.get(name))
            store.blobs.delete(name)
    for partition in store.partitions():
        lost = [file for file in findings.lost if file.partition == partition]
        CommitLog(store, partition, store.latest(partition)).replace_files(lost)


def _check_files(store: Store, findings: Findings, progress: Bar) -> None:
    files = [file for manifest in store.manifests() for file in manifest.files.values()]
    for done, file in enumerate(files):
        progress(done, len(files))
        try:
            store.content(file)
        except Replaced:
            continue
        except Damaged as error:
            findings.add(error)
            findings.lost.append(file)
        findings.files += 1


def _check_listing(store: Store, findings: Findings) -> None:
    """An owner writes files before it commits them, so those may be under way in a live store."""
    served = {each.partition for each in store.manifests() if not each.header.final}
    for mismatch in find_mismatches(store):
        is_under_way = commit_span(mismatch.name) and mismatch.name.split("/")[1] in served
        if mismatch.kind == "missing" or (mismatch.kind == "stray" and is_under_way):
            continue  # reading the files has named the missing ones
        findings.add(mismatch.describe(store))
        if mismatch.kind != "outdated":
            findings.useless.append(mismatch.name)


def _check_requests(store: Store, findings: Findings) -> None:
    with findings.collecting():
        store.requests.open()
    for name in store.blobs.list(CLOSED):
        with findings.collecting(), suppress(FileNotFoundError):
            if not name.startswith(f"{CLOSED}."):
                read_json(store.blobs, name, Request)


def _check_models(store: Store, symbols: Mapping[str, SymbolNeeds], findings: Findings) -> None:
    needed = {*store.policy().bases, *(model for each in symbols.values() for model in each.models)}
    for partition in store.partitions():
        with findings.collecting():
            for file, rows in store.scan_partition(
                "predictions", partition, Selection(), ["model"]
            ):
                if not file.is_format_1:  # which deleted adapters that its predictions name
                    needed.update(rows["model"].unique().to_pylist())
    for model in sorted(needed | set(store.model_ids())):
        try:
            store.load(model)
        except ModelError as error:
            findings.add(error)
            findings.useless.append(model_name(model))


def _check_rows(
    store: Store, table: str, symbols: Mapping[str, SymbolNeeds], findings: Findings
) -> None:
    """No table has an event twice, and the journal has every event that has not expired."""
    newest: dict[str, tuple[int, int]] = {}  # each symbol's last `seq` and time so far
    gaps: list[tuple[str, int, int, int | None]] = []  # symbol, first, last, the time before it
    for symbol, seq, ts_ns in _by_symbol(store, table):
        last_seq, last_ns = newest.get(symbol, (-1, None))
        before = np.append(last_seq, seq[:-1])
        # A symbol that never filled a window may have been forgotten, and begun again.
        doubled = (seq <= before) & ~((seq == 0) & (before < WINDOW))
        if doubled.any():
            findings.add(f"{table}: {symbol!r} has events twice, from seq {seq[doubled][0]:,} on")
        for row in np.flatnonzero(seq > before + 1) if table == "journal" else ():
            gaps.append((symbol, before[row] + 1, seq[row] - 1, ts_ns[row - 1] if row else last_ns))
        newest[symbol] = (seq[-1], ts_ns[-1])
    if table != "journal":
        return
    for symbol, needs in symbols.items():
        last_seq, _ = newest.get(symbol, (-1, None))
        if last_seq + 1 < needs.next_seq:
            gaps.append((symbol, last_seq + 1, needs.next_seq - 1, needs.last_ns))
    horizons = [each.header.expired_ns for each in store.manifests()]
    expired_ns = max((ns for ns in horizons if ns is not None), default=None)
    for symbol, first, last, time_ns in gaps:
        if expired_ns is None or (time_ns is not None and time_ns > expired_ns):
            findings.add(f"journal: {symbol!r} is missing seq {first:,} to {last:,}")


def _by_symbol(store: Store, table: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield stretches of one symbol's `seq` and times."""
    for piece in store.scan(table, columns=_KEYS):
        symbols = piece["symbol"].combine_chunks()
        seq = piece["seq"].to_numpy()
        ts_ns = piece["ts"].cast(pa.int64()).to_numpy()
        starts = np.flatnonzero(np.diff(symbols.indices.to_numpy(), prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(seq)], strict=True):
            yield symbols[start].as_py(), seq[start:stop], ts_ns[start:stop]
