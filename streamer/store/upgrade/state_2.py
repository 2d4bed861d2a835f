"""The rows that a commit of format 2 could hold back, although its position had passed them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from replay.market.books import Books, concat
from replay.wire.encoder import encode_json
from streamer.store.state import Provenance, Snapshot, StoredRows, Undecoded


class _Update(NamedTuple):
    """A snapshot or an update of a book. A row without levels stood in for it."""

    symbol: str
    message: Provenance  # without a value if it was lost
    key: bytes | None = None


class _Waiting(msgspec.Struct):
    suspect: StoredRows | None = None  # rows that might have been repeats
    moving: StoredRows | None = None  # rows whose symbol had yet to move to the partition
    updates: Sequence[_Update] = ()


def with_waiting_rows(snapshot: Snapshot, content: bytes) -> Snapshot:
    """The snapshot with such rows put before all others that have yet to be served."""
    waiting = msgspec.msgpack.decode(content, type=_Waiting)
    rows = [each.books() for each in (waiting.suspect, waiting.moving) if each]
    if not rows:
        return snapshot
    if waiting.moving and waiting.updates:
        # Updates can be applied only once their book has come, so all of these are read again.
        snapshot = replace(snapshot, undecoded=list(_as_messages(rows.pop(), waiting.updates)))
    return replace(snapshot, deferred=concat([*rows, snapshot.deferred]))


def _as_messages(rows: Books, updates: Sequence[_Update]) -> Iterator[Undecoded]:
    assert rows.origin is not None
    by_offset = {each.message.offset: each for each in updates if each.message.value}
    lost = {each.symbol: each.message.offset for each in updates[::-1] if not each.message.value}
    given = set()
    names = [rows.symbols[number] for number in rows.symbol_id]
    for name, origin, event in zip(names, rows.origin.tolist(), encode_json(rows), strict=True):
        if origin > lost.get(name, origin):
            # An update that is rejected makes its book wait for a snapshot, as the lost one did.
            yield Undecoded(lost.pop(name), name.encode(), b'{"type": "update"}')
        if origin not in by_offset:
            yield Undecoded(origin, None, event)
        elif origin not in given:
            given.add(origin)
            yield Undecoded(origin, by_offset[origin].key, by_offset[origin].message.value)
    for name, offset in lost.items():
        yield Undecoded(offset, name.encode(), b'{"type": "update"}')
