"""Files of updates, read together with the files whose books they change."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replay.files.building import build
from replay.files.merge import RowSource, merge
from replay.files.overlap import overlap_screen, row_checksums
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.market.books import Books
from replay.market.messages import Messages, concat_messages


def streams_of(readers: Sequence[FileReader], reading: Reading) -> list[RowSource]:
    """A stream for each file, or for each group of files that must pass through one builder."""
    if not any(reader.role is Role.UPDATES for reader in readers):
        return [reader.stream() for reader in readers]
    streams = []
    for group in _groups(readers):
        if len(group) == 1 or all(reader.may_open_with_book for reader in group):
            streams += [reader.stream() for reader in group]
        else:
            group.sort(key=lambda reader: reader.role is Role.UPDATES)  # snapshots win ties
            start = min(reader.start_ns() for reader in group)
            opened = partial(_read_together, group, reading)
            streams.append(RowSource(str(group[-1].file), opened, partial(int, start)))
    return streams


def _groups(readers: Sequence[FileReader]) -> list[list[FileReader]]:
    """Files belong together if they share a symbol that one of them opens with an update of."""
    symbols = {reader: set(map(reader.name, reader.labels)) for reader in readers}
    updated = set().union(*(symbols[each] for each in readers if each.role is Role.UPDATES))
    groups: list[tuple[set[str], list[FileReader]]] = []
    for reader in readers:
        shared = symbols[reader] & updated if reader.can_join else set()
        members = [reader]
        for group in [group for group in groups if group[0] & shared] if shared else ():
            groups.remove(group)
            shared |= group[0]
            members = group[1] + members
        groups.append((shared, members))
    return [members for _, members in groups]


def _read_together(group: Sequence[FileReader], reading: Reading) -> Iterator[Books]:
    streams = [
        RowSource(str(reader.file), partial(_comparable, reader), reader.start_ns)
        for reader in group
    ]
    messages = merge(streams, overlap_screen(reading), concat_messages)
    first_is_snapshot = all(reader.first_is_snapshot for reader in group)
    return build(messages, streams[-1].name, reading, first_is_snapshot=first_is_snapshot)


def _comparable(reader: FileReader) -> Iterator[Books]:
    """The file's messages, with `levels` that are equal where they are, to show any overlap."""
    for messages in reader.messages():
        assert isinstance(messages, Messages)
        changes, ends = messages.packed()
        totals = np.append(np.uint64(0), row_checksums(changes).cumsum())[ends]
        sums = np.diff(totals, prepend=np.uint64(0)) >> np.uint64(11)
        summary = [sums, messages.kind, messages.header["sequence"]]
        yield replace(messages, levels=np.stack(summary, axis=1, dtype=np.float64))
