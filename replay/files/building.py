"""From a file's snapshots and updates to its books, with a word on what could not be used."""

from collections import Counter
from collections.abc import Iterable, Iterator

from replay.errors import DataError
from replay.files.read_state import Reading
from replay.market.books import Books
from replay.market.builder import MAX_SYMBOLS, Builder
from replay.market.following import GAP, NO_SNAPSHOT
from replay.market.messages import UPDATE, Messages

_PASSED_OVER = "passed over {} updates that had no snapshot to follow"
_SECOND_CHANNEL = "passed over {} messages of a second channel"
_UNCROSSED = "dropped {} old levels that an update crossed, as their deletes were missing"
_LACKS_UPDATES = "{} lacks updates, and is passed over until its next snapshot"


def build(
    batches: Iterable[Books],
    name: str,
    reading: Reading,
    *,
    uncross: bool = False,
    first_is_snapshot: bool = False,
) -> Iterator[Books]:
    """The book after each message, and the trades. A batch that is books already passes through."""
    builder = Builder(uncross=uncross, opens=first_is_snapshot)
    unused: Counter[str] = Counter()
    updates = rows = 0
    has_deletes = False  # which no whole book has
    for batch in filter(len, batches):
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
