"""JSON Lines: the events that Kafka carries, or else the rows of a table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa

from replay.files.formats.files import File, NotBooks, sequels
from replay.files.formats.reading import Reading
from replay.files.inference.cells import Chunk, flattened
from replay.files.merge import Stream
from replay.market.books import Books
from replay.market.builder import Fit
from replay.wire.decoder import Decoder

START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
_UPDATE = re.compile(rb'"type"\s*:\s*"update"|"delta"\s*:\s*\{')
_WAITS = {fit.value for fit in Fit}


def recognises(file: File, head: bytes) -> bool:
    """Whether the first line is an event."""
    if not START.match(head):
        return False
    try:
        fields = set(
            msgspec.json.decode(
                next(filter(None, file.lines(2**16)))[0][1], type=dict[str, msgspec.Raw]
            )
        )
    except (ValueError, RecursionError):
        return (
            b'"bids"' in head and b'"ts"' in head.partition(b"\n")[0]
        )  # the decoder will say what is wrong with it
    return bool(fields & {"ts", "timestamp"} and fields & {"bids", "asks", "book", "delta"})


def streams(files: Sequence[File], reading: Reading) -> list[Stream]:
    """A file that opens with an update goes on from the one before it."""
    chains: list[list[File]] = []
    for series in sequels(files):
        for file in series:
            if file is series[0] or not _UPDATE.search(file.head(2**16)):
                chains.append([])
            chains[-1].append(file)
    return [Stream(str(chain[0]), partial(_read, chain, reading)) for chain in chains]


def _read(files: Sequence[File], reading: Reading) -> Iterator[Books]:
    decoder = Decoder(zone=ZoneInfo(reading.options.timezone))
    for file in files:
        key = reading.symbol_of(file).encode(errors="replace")
        for lines in file.lines(reading.block_bytes):
            decoded = decoder.decode([line for _, line in lines], [key] * len(lines))
            for index, reason, detail in decoded.rejects:
                if reason not in _WAITS:
                    raise file.error(f"{reason}: {detail}", f"line {lines[index][0]}")
                reading.note(file, f"updates are passed over: {detail}")
            yield replace(decoded.books, origin=None)


@dataclass(frozen=True)
class JsonTable:
    file: File
    reading: Reading

    def sample(self) -> Chunk:
        lines = next(filter(None, self.file.lines(2**18)))
        if not (lines[0][1].lstrip().startswith(b"{") and lines[0][1].rstrip().endswith(b"}")):
            raise NotBooks(f"{self.file}: it is JSON, but not one object to a line")
        return self._chunk(lines, ())

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        return (
            self._chunk(lines, [*other, *numeric])
            for lines in self.file.lines(self.reading.block_bytes)
            if lines
        )

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        return None

    def _chunk(self, lines: list[tuple[int, bytes]], names: Sequence[str]) -> Chunk:
        rows = [self._row(*line) for line in lines]
        try:
            table = flattened(pa.Table.from_struct_array(pa.array(rows)))
        except (pa.ArrowException, OverflowError) as error:
            raise self.file.error(
                f"a field changes its type ({error})", f"from line {lines[0][0]}"
            ) from None
        for name in set(names) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(rows), pa.string()))
        return Chunk(table, lambda row: f"line {lines[row][0]}")

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return msgspec.json.decode(line, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise self.file.error(error, f"line {number}") from None
