import shutil

import pytest
from msgspec.structs import replace

from replay.market.book_table import write_parquet
from streamer.store.store import Store
from tests.daemons import streamer
from tests.evaluation.stores import SYMBOLS, market


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Two symbols over six days, with a pause on the third. Each has been given an adapter."""
    folder = tmp_path_factory.mktemp("replayed")
    books = market(SYMBOLS, 5_500, rate=0.0125)
    books.ts_ns[4_000:] += 3_600 * 10**9
    write_parquet([books], folder / "books.parquet")
    streamer(
        "replay", folder / "books.parquet", "--store", folder / "store", "--schedule", "0 0 4 1 *"
    )
    return folder / "store"


@pytest.fixture(scope="session")
def copied(store):
    """Copies the store to a path, and pauses the copy, so that only the test changes its models."""

    def copy(path, **policy):
        opened = Store.existing(shutil.copytree(store, path))
        opened.amend(lambda old: replace(old, paused=True, **policy))
        return opened

    return copy
