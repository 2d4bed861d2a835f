"""JSON Lines of the events that Kafka carries."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from zoneinfo import ZoneInfo

from replay.books import Books
from replay.builder import Fit
from replay.formats.files import File, sequels
from replay.formats.reading import Reading
from replay.merge import Stream
from replay.wire import Decoder

_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{[^\n]*"(bids|asks|book|delta)"\s*:')
_UPDATE = re.compile(rb'"type"\s*:\s*"update"|"delta"\s*:\s*\{')
_WAITS = {fit.value for fit in Fit}


def recognises(file: File, head: bytes) -> bool:
    return _START.match(head) is not None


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
