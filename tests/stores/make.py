"""Writes the store of the present format, from simulated books: `python -m tests.stores.make`. Run it once a format.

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
from streamer import logs
from streamer.store.store import FORMAT, kafka_partition
from tests.local import ask, local
from tests.markets import market, saved, stored

PARTITION = kafka_partition("books", 0)


def incremental(replay, number, kind, bids):
    """Serve one message of the symbol C on a Kafka partition, and return its book."""
    daemon = replay.daemon
    partition = daemon.partitions.get(PARTITION) or daemon.claim(PARTITION)
    event = {
        "symbol": "C",
        "ts": 1_704_186_000 + number,
        "type": kind,
        "sequence": number,
        "bids": bids,
    }
    books = partition.decoder.decode([json.dumps(event | {"asks": [[200, 1]]}).encode()]).books
    daemon.process(partition, books, lambda offset: None)
    partition.state.next_offset = number + 1
    return books


def write(folder):
    books = market(("A",), 3_300)
    with local(folder / "store", adapt=False) as replay:
        replay.serve(books[:3_000])
        assert ask(replay, "adapt").outcome == "swapped"
        replay.serve(books[3_000:3_200])
        excluded = (Span("A", int(books.ts_ns[100]), int(books.ts_ns[199])),)
        replay.daemon.store.amend(lambda policy: replace(policy, pinned=("A",), excluded=excluded))
        incremental(replay, 0, "snapshot", [[100 - level, 1] for level in range(30)])
        incremental(replay, 1, "update", [[100, 0]])
        replay.daemon.partitions[PARTITION].reject("bad_json", "JSON is malformed", 2, b"{")
        replay.daemon.release(PARTITION)
    saved(books[3_200:], folder / "next.parquet")
    with tempfile.TemporaryDirectory() as scratch:
        with local(
            copy := shutil.copytree(folder / "store", Path(scratch, "store")), adapt=False
        ) as replay:
            replay.serve(books[3_200:])
        pq.write_table(stored(copy, "predictions")[-101:], folder / "predicted.parquet")


if __name__ == "__main__":
    logs.configure(quiet=True)
    socket.gethostname = lambda: "localhost"
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        shutil.make_archive(Path(__file__).with_name(f"format-{FORMAT}"), "zip", folder)
