"""Whether a table's rows are whole books or changed levels, which must never be confused."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from replay.files.containers.table import TableFile
from replay.files.inference.long import Long, OneLevel
from replay.files.inference.message_kinds import DELETE, RowFlags
from replay.files.inference.shape import Shape
from replay.files.inference.wide import Wide
from replay.files.series import previous_rows
from replay.market.books import Books
from replay.market.messages import UPDATE, WHOLE, Messages

_LARGEST_PRICE = 1e9  # feeds fill an absent level with a greater one
_HOLE_SHARE = 0.05  # of rows with a size of 0 where whole books have none
_LEAST_UPDATES = 10  # so many updates that all look like whole books are no chance


def settled_flags(shape: Shape, rows: Books, table: TableFile, layout: str | None) -> RowFlags:
    """The flags by which to read a table, given its sample's symbols and times as `rows`.

    `shape` has the flags that the headings and words suggest. The levels must agree with them.
    """
    assert shape.levels
    flags = shape.flags
    kinds = flags.kinds(table.sample)
    updates = int(np.isin(kinds, (UPDATE, DELETE)).sum())
    messages = shape.as_whole_books(table.sample, rows)
    depths, has_holes = _depths_and_holes(messages)
    sign = _sign_of_diffs(depths, has_holes, messages.symbol_id)
    depths = depths[depths.any(axis=1) | has_holes]
    look_whole = bool(not has_holes.any() and depths.all() and (depths == depths[:1]).all())
    deletes = bool(has_holes.any() or DELETE in kinds)
    as_whole = RowFlags()
    if is_one_level := isinstance(shape.levels, OneLevel):
        as_whole = replace(flags, columns=(), default=WHOLE)
        # Here an absent level needs no row, so any size of 0 deletes one.
        deletes |= not messages.changes[messages.changes[:, 1] > 0, 2].all()
        is_numbered = isinstance(shape, Long) and shape.level
        is_doubtful = bool(is_numbered and updates and len(kinds) > 100)
        if (kinds != WHOLE).any() and (deletes or shape.is_tardis):
            return flags
        if "snap" in table.file.stem.lower() and not deletes and (kinds == WHOLE).all():
            return as_whole
    else:
        is_doubtful = look_whole and updates >= _LEAST_UPDATES and bool((depths > 1).all())
    if layout == "snapshots":
        return as_whole
    if isinstance(shape.levels, Wide) and not (sign or deletes or layout):
        return as_whole  # a flag here only says which message changed the recorder's own book
    if is_doubtful and not (deletes or layout):
        raise table.file.error(
            f"`{flags.names[0]}` says that its rows hold changed levels, yet they look like whole "
            "books, and none deletes a level; set --layout to snapshots or updates"
        )
    if updates or (is_one_level and (kinds != WHOLE).any()):
        return flags
    if layout == "updates" and (is_one_level or not look_whole):
        return replace(flags, default=UPDATE)
    if sign:
        raise table.file.error(
            f"its rows are diffs (changed levels) and not whole books, judged by {sign}, and no "
            "column marks a snapshot. Only if it opens with a whole book, or that is in another "
            "file, set --layout updates; if the rows are whole books after all, set --layout "
            "snapshots"
        )
    return replace(flags, only_snapshots=True) if flags.columns else as_whole


def _sign_of_diffs(
    depths: NDArray[np.int64], has_holes: NDArray[np.bool_], symbol_id: NDArray[np.int32]
) -> str | None:
    """What shows the rows to be changed levels, in the words of an error, if anything does."""
    if has_holes.mean() > _HOLE_SHARE:
        return "a size of 0 at the best level or between filled ones"
    filled = depths.any(axis=1)
    depths = depths[filled]
    before = previous_rows(symbol_id[filled])
    if len(depths) < 3 or (before < 0).all():
        return None
    # A thin market may lack a side for long. In diffs, each side comes and goes from row to row.
    comes_or_goes = ((depths == 0) != (depths[before] == 0))[before >= 0]
    if comes_or_goes.mean(axis=0).min() >= 0.2 and np.mean(depths == 0) >= 0.2:
        return "sides that come and go from row to row"
    total = depths.sum(axis=1)
    is_tiny = total[0] >= 16 and np.mean(4 * total[before >= 0] <= total[0]) > 0.9
    return "the few levels that most rows have" if is_tiny else None


def _depths_and_holes(messages: Messages) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """(rows, 2) the count of filled levels on each side, and (rows,) whether a row has a hole.

    A hole is a size of 0 at the best level or between filled ones. Whole books have none, whereas
    an update deletes a level in that way.
    """
    changes, ends = messages.packed()
    sides, prices, sizes = changes.T
    rows = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    owners = 2 * rows + sides.astype(np.intp)
    filled = sizes > 0
    distance = prices * (1 - 2 * sides)
    furthest = np.full(2 * len(ends), -np.inf)
    np.fmax.at(furthest, owners[filled], distance[filled])
    is_empty = (sizes == 0) & (prices > 0) & (prices < _LARGEST_PRICE)
    is_hole = is_empty & ((distance < furthest[owners]) | np.isinf(furthest[owners]))
    depths = np.bincount(owners[filled], minlength=2 * len(ends)).reshape(-1, 2)
    return depths, np.bincount(rows[is_hole], minlength=len(ends)) > 0
