"""Writes a simulated store of this format: `python -m tests.stores.make`. Run it once a format.

Beside the store, the zip has the books that follow and what this release predicts of them.
"""

import json
import shutil
import socket
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from msgspec.structs import replace

from adapters.model import Span
from replay.wire.decoder import Decoder
from streamer import logs
from streamer.daemon.source import Checkpoint, Rejected, SourceBatch
from streamer.store.marker import FORMAT
from streamer.store.partitions import kafka_partition
from streamer.store.state import Position, Provenance
from tests.local import ask, live, local, swapping
from tests.markets import market, saved, stored

PARTITION = kafka_partition("books", 0)


def incremental(decoder, number, kind, bids):
    """Decode one message of the symbol C, and return its book."""
    event = {"symbol": "C", "ts": 1_704_186_000 + number, "type": kind, "sequence": number}
    return decoder.decode([json.dumps(event | {"bids": bids, "asks": [[200, 1]]}).encode()]).books


def write(folder):
    books = market(("A",), 3_300)
    with local(folder / "store", swapping(scale=0.01), adapt=False) as replay:
        replay.serve(books[:3_000])
        assert ask(replay, "adapt").outcome == "swapped"
        replay.serve(books[3_000:3_200])
        excluded = (Span("A", int(books.ts_ns[100]), int(books.ts_ns[199])),)
        replay.daemon.store.amend(lambda policy: replace(policy, pinned=("A",), excluded=excluded))
    with live(folder / "store", adapt=False) as source:
        decoder = Decoder()
        source.checkpoint = lambda partition: Checkpoint(decoder.dump())
        source.serve(incremental(decoder, 0, "snapshot", [[100 - each, 1] for each in range(30)]))
        source.serve(incremental(decoder, 1, "update", [[100, 0]]))
        reject = Rejected("bad_json", "JSON is malformed", Provenance("books", 0, 2, b"{"))
        source.partition().serve(SourceBatch(books[:0], [reject]), Position(2))
        source.release()
    saved(books[3_200:], folder / "next.parquet")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder / "store", Path(scratch, "store"))
        with local(copy, name="next", adapt=False) as replay:
            replay.serve(books[3_200:])
        pq.write_table(stored(copy, "predictions")[-101:], folder / "predicted.parquet")


if __name__ == "__main__":
    logs.configure(quiet=True)
    socket.gethostname = lambda: "localhost"
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        shutil.make_archive(Path(__file__).with_name(f"format-{FORMAT}"), "zip", folder)
