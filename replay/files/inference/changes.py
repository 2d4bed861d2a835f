"""Tables with one row for each message: a snapshot, the levels that changed, or a trade."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell
from replay.files.file import File
from replay.files.inference.lists import Lists, Side
from replay.files.inference.message_kinds import DELETE, DIFFERENCES, Flags
from replay.files.inference.trades import TradeRows, trade_columns
from replay.files.inference.wide import Wide
from replay.market.books import Books
from replay.market.levels import ASK, BID
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, WHOLE, Messages

_LARGEST_PRICE = 1e9  # feeds fill an absent level with a greater one
DIFF_SHARE = 0.05  # of rows with a size of 0 where whole books have none
_HOLES = "a size of 0 at the best level or between filled ones"
_LEAST_UPDATES = 10  # so many updates that all look like whole books are no chance


@dataclass(frozen=True)
class Changes:
    """A Shape whose rows are Messages. Rows that are all whole books stay Books."""

    levels: Wide | Lists
    flags: Flags
    trades: TradeRows | None = None
    # With no update to follow it, a snapshot is a whole book, whose bad values are only counted.
    has_updates: bool = True

    @property
    def numeric(self) -> Sequence[str]:
        return self.levels.numeric

    @property
    def other(self) -> list[str]:
        trade = [*self.trades.numeric, *self.trades.other] if self.trades else []
        return [*self.levels.other, *self.flags.names, *trade]

    def __str__(self) -> str:
        return str(self.levels)

    def read(self, table: pa.Table, rows: Books) -> Books:
        kinds = self.flags.kinds(table)
        if (kinds == WHOLE).all():
            return self.levels.read(table, rows)
        asks, bids = self.levels.sides(table)
        changes = np.empty((len(asks.prices) + len(bids.prices), 3))
        for side, listed, others_before in (
            (ASK, asks, bids.ends - bids.lengths),
            (BID, bids, asks.ends),
        ):
            places = np.arange(len(listed.prices)) + np.repeat(others_before, listed.lengths)
            changes[places, 0] = side
            changes[places, 1] = listed.prices
            changes[places, 2] = listed.sizes
        ends = asks.ends + bids.ends
        if not self.has_updates:
            bad = np.flatnonzero(~np.isfinite(changes[:, 1] + changes[:, 2]))
            spoilt = np.searchsorted(ends, bad, "right")
            kinds[spoilt[kinds[spoilt] == SNAPSHOT]] = WHOLE
        messages = as_messages(rows, kinds, ends, changes)
        sum_orders(messages)
        self.flags.number(messages, table)
        if (kinds == TRADE).any():
            if self.trades is None:
                raise BadCell(int(np.argmax(kinds == TRADE)), "the trade has no price or size")
            messages.trade = self.trades.values_at(table, kinds == TRADE)
        return messages


def with_changes(
    levels: Wide | Lists, flags: Flags, sample: pa.Table, file: File, layout: str | None
) -> Wide | Lists | Changes:
    """The shape of a table with these levels. Changed levels are never taken for whole books."""
    if layout == "snapshots" or not sample.num_rows:
        return levels
    sides = levels.sides(sample)
    has_holes = _holes(sides[ASK], ASK) | _holes(sides[BID], BID)
    depths = np.stack([_depths(side) for side in sides])
    depths = depths[:, depths.any(axis=0) | has_holes]
    are_fragments = _are_fragments(depths)
    if isinstance(levels, Wide) and not (has_holes.any() or are_fragments or layout):
        return levels  # a flag here only says which message changed the recorder's own book
    is_update = np.isin(flags.kinds(sample), (UPDATE, DELETE))
    look_whole = not has_holes.any() and depths.all() and (depths == depths[:, :1]).all()
    rest = [name for name in sample.column_names if name not in {*levels.numeric, *levels.other}]
    changes = Changes(levels, flags, trade_columns(rest) if flags.columns else None)
    if is_update.sum() >= _LEAST_UPDATES and look_whole and (depths > 1).all() and not layout:
        raise file.error(
            f"`{flags.names[0]}` says that its lists hold changed levels, yet they all look like "
            "whole books; set --layout to snapshots or updates"
        )
    if is_update.any():
        return changes
    if layout == "updates" and not look_whole:
        return replace(changes, flags=replace(flags, default=UPDATE))
    if has_holes.mean() > DIFF_SHARE:
        raise diffs_error(file)
    if are_fragments:
        raise diffs_error(file, "the few levels that most rows have")
    if flags.columns and isinstance(levels, Lists):
        return replace(changes, has_updates=False)
    return levels


def diffs_error(file: File, sign: str = _HOLES) -> Exception:
    return file.error(
        f"its rows are diffs (changed levels) and not whole books, judged by {sign}, and no column "
        "marks a snapshot. Only if it opens with a whole book, or that is in another file, set "
        "--layout updates; if the rows are whole books after all, set --layout snapshots"
    )


def as_messages(
    rows: Books, kinds: NDArray[np.int64], ends: NDArray[np.int64], changes: NDArray[np.float64]
) -> Messages:
    """Rows of a table as messages. A bad change is an error, as it would spoil all later books."""
    lengths = np.diff(ends, prepend=0)
    if (kinds == DELETE).any():
        changes[np.repeat(kinds == DELETE, lengths), 2] = 0
    bad = np.flatnonzero(~np.isfinite(changes[:, 1] + changes[:, 2]))
    owners = np.searchsorted(ends, bad, "right")
    is_absent = ~(changes[bad, 1] > 0) & ~(changes[bad, 2] > 0)
    if (spoils := ~is_absent & ~np.isin(kinds[owners], (WHOLE, TRADE))).any():
        raise BadCell(int(owners[spoils][0]), "a price or size is missing or not finite")
    changes[bad[is_absent], 1:] = 0
    owners = np.searchsorted(ends, np.flatnonzero(changes[:, 2] < 0), "right")
    if len(owners := owners[kinds[owners] == UPDATE]):
        raise BadCell(int(owners[0]), f"a size is negative, so {DIFFERENCES}")
    return Messages.of(rows, np.where(kinds == DELETE, UPDATE, kinds), ends, changes)


def sum_orders(messages: Messages) -> None:
    """Where a snapshot lists several orders at one price, give the last their total size."""
    changes = messages.changes
    snapshots = messages.header[messages.kind == SNAPSHOT]
    if not len(snapshots):
        return
    rows = 1 + np.flatnonzero((np.diff(changes[:, 1]) == 0) & (np.diff(changes[:, 0]) == 0))
    owners = snapshots[np.searchsorted(snapshots["end"], rows, "right").clip(0, len(snapshots) - 1)]
    for row in rows[(owners["start"] < rows) & (rows < owners["end"])].tolist():
        changes[row, 2] += changes[row - 1, 2]


def _are_fragments(depths: NDArray[np.int64]) -> bool:
    """Whether (2, rows) depths are those of changes: now one side, now the other, or tiny."""
    if depths.shape[1] < 3:
        return False
    lacking = (depths == 0).mean(axis=1)
    total = depths.sum(axis=0)
    return bool(
        lacking.min() >= 0.2 or (total[0] >= 16 and np.mean(4 * total[1:] <= total[0]) > 0.9)
    )


def _holes(listed: Side, side: int) -> NDArray[np.bool_]:
    """(rows,) whether a price has size 0, and is not just beyond the side's filled levels."""
    empty = (listed.sizes == 0) & (listed.prices > 0) & (listed.prices < _LARGEST_PRICE)
    if not empty.any():
        return np.zeros(len(listed.ends), np.bool_)
    owners = np.repeat(np.arange(len(listed.ends)), listed.lengths)
    distance = listed.prices if side == ASK else -listed.prices
    filled = listed.sizes > 0
    furthest = np.full(len(listed.ends), -np.inf)
    np.fmax.at(furthest, owners[filled], distance[filled])
    is_hole = empty & ((distance < furthest[owners]) | np.isinf(furthest[owners]))
    return np.bincount(owners[is_hole], minlength=len(listed.ends)) > 0


def _depths(listed: Side) -> NDArray[np.int64]:
    filled = np.append(0, np.cumsum(listed.sizes > 0))
    return np.diff(filled[listed.ends], prepend=0)
