"""Books from the snapshots and updates in one file, or in several that continue each other."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replay.errors import DataError
from replay.files.merge import RowSource, merge
from replay.files.overlap import overlap_screen, row_checksums
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.files.turning import marked
from replay.market.books import Books
from replay.market.builder import MAX_SYMBOLS, Builder
from replay.market.following import GAP, NO_SNAPSHOT
from replay.market.messages import UPDATE, Messages

_OPENING_MESSAGES = 256
_PASSED_OVER = "passed over {} updates that had no snapshot to follow"
_SECOND_CHANNEL = "passed over {} messages of a second channel"
_UNCROSSED = "dropped {} old levels that an update crossed, as their deletes were missing"
_LACKS_UPDATES = "{} lacks updates, and is passed over until its next snapshot"


def build(
    batches: Iterable[Books],
    name: str,
    reading: Reading,
    uncross: bool = False,
    first_is_snapshot: bool = False,
) -> Iterator[Books]:
    """The book after each message, and the trades. A batch that is books already passes through."""
    builder = Builder(uncross=uncross, opens=first_is_snapshot)
    unused: Counter[str] = Counter()
    updates = rows = 0
    has_deletes = False  # which no whole book has
    for batch in filter(len, _with_short_opening(batches)):
        if isinstance(batch, Messages):
            updates += int((batch.kind == UPDATE).sum())
            has_deletes = has_deletes or not batch.changes[:, 2].all()
            books, reasons = builder.make(batch)
            unused.update(reasons.values())
            for row in (row for row, reason in reasons.items() if reason == GAP):
                reading.note(name, _LACKS_UPDATES.format(batch.symbols[batch.symbol_id[row]]))
            batch = books
        if builder.book_count >= MAX_SYMBOLS:
            raise DataError(f"{name}: it has updates of {MAX_SYMBOLS:,} symbols or more")
        rows += len(batch)
        yield batch
    passed_over = unused[NO_SNAPSHOT] + unused[GAP] - builder.recovered
    reading.count(_PASSED_OVER, passed_over)
    reading.count(_SECOND_CHANNEL, unused["second_channel"])
    reading.count(_UNCROSSED, builder.uncrossed)
    if updates and passed_over == updates:
        cause = "its updates have no snapshot to follow; give the file that has the snapshot too"
        advice = ", or set --layout snapshots if each of them is really a whole book"
        raise DataError(f"{name}: {cause}{'' if has_deletes else advice}")
    if builder.book_count and not rows:
        raise DataError(f"{name}: its snapshots have no time; record the time with each")


def _with_short_opening(batches: Iterable[Books]) -> Iterator[Books]:
    """Split off the first messages: a batch of known books takes the builder's quick way."""
    for number, batch in enumerate(batches):
        if not number and isinstance(batch, Messages):
            yield batch[:_OPENING_MESSAGES]
            batch = batch[_OPENING_MESSAGES:]
        yield batch


def streams_of(readers: Sequence[FileReader], reading: Reading) -> list[RowSource]:
    """A stream for each file, or for each group of files that must pass through one builder."""
    streams = []
    for group in _groups(readers):
        if len(group) == 1 or all(reader.may_open_with_book for reader in group):
            streams += [marked(reader.stream(), [reader], reading) for reader in group]
        else:
            group.sort(key=lambda reader: reader.role is Role.UPDATES)  # snapshots win ties
            start = min(reader.start_ns() for reader in group)
            opened = partial(_read_together, group, reading)
            joined = RowSource(str(group[-1].file), opened, partial(int, start))
            streams.append(marked(joined, group, reading))
    return streams


def _groups(readers: Sequence[FileReader]) -> list[list[FileReader]]:
    """Group the files that need one builder: they share a symbol that opens with an update."""
    if not any(reader.role is Role.UPDATES for reader in readers):
        return [[reader] for reader in readers]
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
    streams = [RowSource("", partial(_comparable, each), each.start_ns) for each in group]
    messages = merge(streams, overlap_screen(reading))
    first_is_snapshot = all(reader.first_is_snapshot for reader in group)
    return build(messages, str(group[-1].file), reading, first_is_snapshot=first_is_snapshot)


def _comparable(reader: FileReader) -> Iterator[Books]:
    """The file's messages, each with a fingerprint as its `levels`, by which overlaps show."""
    for messages in reader.messages():
        assert isinstance(messages, Messages)
        changes, ends = messages.packed()
        # A plain sum would stay the same if two prices swapped their sizes.
        totals = np.append(np.uint64(0), np.square(row_checksums(changes)).cumsum())[ends]
        sums = np.diff(totals, prepend=np.uint64(0)) >> np.uint64(11)
        summary = [sums, messages.kind, messages.header["sequence"]]
        yield replace(messages, levels=np.stack(summary, axis=1, dtype=np.float64))
