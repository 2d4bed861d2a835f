"""A store given as input."""

from pathlib import Path

from replay.files import journal
from replay.files.merge import Stream
from streamer.store.store import Store


def store_at(path: Path) -> Store | None:
    """The store that the path names: itself, its journal or one partition of that."""
    for folder in (path, *list(path.resolve().parents)[:2]):
        if (folder / "store.json").is_file() and journal.partitions(path) is not None:
            return Store.existing(folder)
    return None


def streams_at(path: Path) -> list[Stream] | None:
    """A stream for each partition of the journal at the path, or None if it holds no journal."""
    partitions = journal.partitions(path) if path.is_dir() else None
    return None if partitions is None else [journal.stream(each) for each in partitions]
