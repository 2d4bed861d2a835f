"""Reads the state in a commit of any format as today's."""

from collections.abc import Callable

from adapters.model import Model
from streamer.store.manifest import Commit
from streamer.store.state import Snapshot, SymbolRecord, stored_records
from streamer.store.upgrade import state_1, state_2


def read_snapshot(commit: Commit, load: Callable[[str], Model]) -> Snapshot | None:
    """The commit's snapshot, or None if it has none yet. `load` gives a stored model by its id."""
    if not commit.state:
        return None
    if state_1.is_format_1(commit.state):
        return state_1.convert(commit.state, commit.manifest.partition, load)
    snapshot = Snapshot.from_bytes(commit.state, commit.attachments)
    return state_2.with_waiting_rows(snapshot, commit.state)


def read_records(commit: Commit) -> dict[str, SymbolRecord]:
    """The newest record of each symbol in the commit, without the cost of their engine states."""
    if not commit.state:
        return {}
    if state_1.is_format_1(commit.state):
        return state_1.stored_records(commit.state)
    return stored_records(commit.state, commit.attachments)
