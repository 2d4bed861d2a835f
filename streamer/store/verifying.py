"""Proving that a store is whole, and repairing one that is not by accepting its losses."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from adapters.errors import ModelError
from adapters.spec import WINDOW
from streamer.errors import Damaged
from streamer.logs import Bar
from streamer.store.blobs import at_once, in_turns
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
_NO_ROW = (-1, -1)  # the `seq` and the time before a symbol's first row
_MODELS = pa.schema({"model": SYMBOLS})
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
    def damage_of(file: DataFile) -> str | None:
        try:
            with suppress(Replaced):
                store.content(file)
        except Damaged as error:
            return str(error)
        return None

    files = [file for manifest in store.manifests() for file in manifest.files.values()]
    findings.files = len(files)
    for file, damage in zip(files, in_turns(damage_of, files, progress), strict=True):
        if damage:
            findings.add(damage)
            findings.lost.append(file)


def _check_listing(store: Store, findings: Findings) -> None:
    """Note the files that disagree with the commits.

    An owner writes its files before it commits them, so in a served partition those are no fault.
    """
    served = {each.partition for each in store.manifests() if not each.header.final}
    for mismatch in find_mismatches(store):
        is_under_way = commit_span(mismatch.name) and mismatch.name.split("/")[1] in served
        if mismatch.kind == "missing" or (mismatch.kind == "stray" and is_under_way):
            continue  # reading the files has named the missing ones
        findings.add(mismatch.describe(store))
        if mismatch.kind != "outdated":
            findings.useless.append(mismatch.name)


def _check_requests(store: Store, findings: Findings) -> None:
    def check_closed(name: str) -> None:
        with findings.collecting(), suppress(FileNotFoundError):
            read_json(store.blobs, name, Request)

    with findings.collecting():
        store.requests.open()
    closed = store.blobs.list(CLOSED)
    at_once(check_closed, [name for name in closed if not name.startswith(f"{CLOSED}.")])


def _check_models(store: Store, symbols: Mapping[str, SymbolNeeds], findings: Findings) -> None:
    """Load every stored model, and every one that the policy, a state or a prediction names."""

    def check(model: str) -> None:
        try:
            store.load(model)
        except ModelError as error:
            findings.add(error)
            findings.useless.append(model_name(model))

    needed = {*store.policy().bases, *(model for each in symbols.values() for model in each.models)}
    for partition in store.partitions():
        with findings.collecting():
            for file, rows in store.scan_partition("predictions", partition, Selection(), _MODELS):
                if not file.is_format_1:  # which deleted adapters that its predictions name
                    needed.update(rows["model"].unique().to_pylist())
    at_once(check, sorted(needed | set(store.model_ids())))


def _check_rows(
    store: Store, table: str, symbols: Mapping[str, SymbolNeeds], findings: Findings
) -> None:
    """No table has an event twice, and the journal has every event that has not expired."""
    horizons = [each.header.expired_ns for each in store.manifests()]
    expired_ns = max((ns for ns in horizons if ns is not None), default=-math.inf)
    newest: dict[str, tuple[int, int]] = {}  # each symbol's last `seq` and time so far
    doubled: dict[str, int] = {}  # each symbol's first `seq` that comes again
    gaps = []
    for piece in store.scan(table, columns=_KEYS):
        names = piece["symbol"].combine_chunks()
        seq = piece["seq"].to_numpy()
        rows = np.column_stack([seq, piece["ts"].cast(pa.int64())])
        # Give each row the one before it. Before a symbol's first, that is from an earlier piece.
        starts = np.flatnonzero(np.diff(names.indices.to_numpy(), prepend=-1))
        starting = names.take(starts).cast(pa.string()).to_pylist()
        before = np.roll(rows, 1, axis=0)
        before[starts] = [newest.get(name, _NO_ROW) for name in starting]
        newest.update(zip(starting, rows[np.roll(starts, -1) - 1].tolist(), strict=True))
        last_seq, last_ns = before.T
        # A symbol that never filled a window may have been forgotten, and begun again.
        for row in np.flatnonzero((seq <= last_seq) & ~((seq == 0) & (last_seq < WINDOW))):
            doubled.setdefault(names[row].as_py(), seq[row])
        if table == "journal":
            for row in np.flatnonzero((seq > last_seq + 1) & (last_ns > expired_ns)):
                gaps.append((names[row].as_py(), last_seq[row] + 1, seq[row] - 1))
    for symbol, needs in symbols.items() if table == "journal" else ():
        next_seq = newest.get(symbol, _NO_ROW)[0] + 1
        if next_seq < needs.next_seq and needs.last_ns > expired_ns:
            gaps.append((symbol, next_seq, needs.next_seq - 1))
    for symbol, first in doubled.items():
        findings.add(f"{table}: {symbol!r} has events twice, from seq {first:,} on")
    for symbol, first, last in gaps:
        findings.add(f"journal: {symbol!r} is missing seq {first:,} to {last:,}")
