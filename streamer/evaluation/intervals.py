"""Figures with 95% intervals, from sums over blocks of time.

Neighbouring outcomes overlap, so events are no independent samples, but long blocks nearly are.
A figure is computed again with each block left out (the jackknife), and the scatter of the results
gives its error. Blocks of all symbols lie on one grid, because symbols that move together err
together. Only the sums are kept, so memory does not grow with the number of events.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.market.hours import DAY_NS

Integers = NDArray[np.int64]
Sums = NDArray[np.float64]  # (..., columns); column 0 counts the events
Named = dict[str, NDArray[np.float64]]  # figures by name, each with the leading axes of its sums
Statistic = Callable[[Sums], Named]

FEWEST_EVENTS = 100  # for a figure that is shown without an interval
OVERLAPS = 10  # a block is at least this many times as long as an outcome
_GRID_NS = DAY_NS >> 16  # 1.3 s; doubling it reaches a day exactly
_MOST_BLOCKS = 40
_FEWEST_BLOCKS = 4
# Student's t at 97.5%, by degrees of freedom.
_STUDENT = {3: 3.182, 4: 2.776, 5: 2.571, 7: 2.365, 10: 2.228, 15: 2.131, 25: 2.060, 40: 2.021}


class Estimate(msgspec.Struct, frozen=True):
    """A figure and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if the interval lies above zero, -1 if below, and 0 if it holds zero."""
        return (self.low > 0) - (self.high < 0)


class KeyedSums:
    """Columns of sums, with a row for each whole number that occurred, such as a trading day."""

    def __init__(self, keys: Integers, amounts: Sums) -> None:
        """Add up the rows of `amounts` that have the same key."""
        self.keys, row = np.unique(keys, return_inverse=True)
        self.sums: Sums = np.zeros((len(self.keys), amounts.shape[1]))
        np.add.at(self.sums, row, amounts)

    @staticmethod
    def added(parts: Sequence["KeyedSums"]) -> "KeyedSums":
        """The sums of several parts together, such as symbols, where their keys mean the same."""
        keys = np.concatenate([part.keys for part in parts])
        return KeyedSums(keys, np.concatenate([part.sums for part in parts]))

    def at(self, key: int) -> Sums:
        """The key's row, which is zero if the key never occurred."""
        return np.asarray(self.sums[self.keys == key].sum(axis=0))


class BlockSums:
    """Sums by blocks of time, which double in length so that they stay few, and by trading day.

    `outcome_ns` is how far an outcome reaches in time. `block_events` is the fewest events that
    the mean block must hold, for outcomes that reach over a number of events.
    """

    def __init__(self, columns: int, outcome_ns: int = 0, block_events: int = 50) -> None:
        self.blocks = self.days = KeyedSums(np.empty(0, np.int64), np.empty((0, columns)))
        self.block_events = block_events
        self.length_ns = _GRID_NS
        while self.length_ns < OVERLAPS * outcome_ns:
            self.length_ns *= 2

    @property
    def total(self) -> Sums:
        return np.asarray(self.blocks.sums.sum(axis=0))

    def add(self, ts_ns: Integers, day: Integers, columns: Sequence[NDArray[Any]]) -> None:
        """Count events in column 0, and add their amounts to the others. All are (events,)."""
        if len(ts_ns):
            block = self._blocks_of(ts_ns)
            starts = _starts(block, day)
            amounts = [np.add.reduceat(column, starts, dtype=np.float64) for column in columns]
            sums = np.stack([np.diff(starts, append=len(ts_ns)), *amounts], axis=1)
            self.blocks = KeyedSums.added([self.blocks, KeyedSums(block[starts], sums)])
            self.days = KeyedSums.added([self.days, KeyedSums(day[starts], sums)])

    def lengthened(self, length_ns: int) -> KeyedSums:
        """The sums in blocks of this length, which is the present one times a power of two."""
        return KeyedSums(self.blocks.keys * self.length_ns // length_ns, self.blocks.sums)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """The sums of several symbols together, as if they were one. It has no days."""
        pool = cls(len(parts[0].total), block_events=parts[0].block_events)
        pool.length_ns = max(part.length_ns for part in parts)
        joined = KeyedSums.added([part.lengthened(pool.length_ns) for part in parts])
        if len(joined.keys):
            pool.blocks = KeyedSums(pool._blocks_of(joined.keys * pool.length_ns), joined.sums)
        return pool

    def _blocks_of(self, ts_ns: Integers) -> Integers:
        """(events,) the block of each time, after making the blocks long enough for these too."""
        block = ts_ns // self.length_ns
        occupied = np.sort(np.concatenate([self.blocks.keys, block[_starts(block)]]), kind="stable")
        doublings = 0
        while np.count_nonzero(np.diff(occupied >> doublings)) >= _MOST_BLOCKS:
            doublings += 1
        if doublings:
            self.blocks = self.lengthened(self.length_ns << doublings)
            self.length_ns <<= doublings
        return block >> doublings


class _Jackknife(NamedTuple):
    """One symbol's figures, and each block's share in their error."""

    names: list[str]
    values: NDArray[np.float64]  # (figures,)
    residuals: NDArray[np.float64]  # (blocks, figures); their squares add up to the variance
    starts_ns: Integers  # (blocks,)
    length_ns: int
    events: NDArray[np.float64]  # (blocks,)


class Estimates(msgspec.Struct, frozen=True):
    """The figures of a statistic, each a mean over the symbols that have enough data."""

    estimates: dict[str, Estimate]
    symbols: int
    events: int

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]


def mean_over_symbols(symbols: Iterable[BlockSums], statistic: Statistic) -> Estimates | None:
    """Each figure's mean over the symbols, or None if no symbol has enough data.

    A symbol also drops out where a figure is undefined, as R² is for a mid that never moved.
    """
    kept = [found for each in symbols if (found := _jackknife(each, statistic))]
    if not kept:
        return None
    variance = sum((each.residuals**2).sum(axis=0) for each in kept) + _covariance(kept)
    freedom = np.mean([_effective_blocks(each.events) for each in kept]) - 1
    student = np.interp(freedom, list(_STUDENT), list(_STUDENT.values()))
    margins = student * np.sqrt(variance) / len(kept)
    means = np.mean([each.values for each in kept], axis=0)
    estimates = {
        name: Estimate(mean, mean - margin, mean + margin)
        for name, mean, margin in zip(kept[0].names, means.tolist(), margins.tolist(), strict=True)
    }
    return Estimates(estimates, len(kept), int(sum(each.events.sum() for each in kept)))


def means_by_key(symbols: Sequence[KeyedSums], statistic: Statistic) -> dict[int, dict[str, float]]:
    """Each key's figures, as means over the symbols that have FEWEST_EVENTS under it."""
    keys = np.concatenate([each.keys for each in symbols])
    sums = np.concatenate([each.sums for each in symbols])
    names, figures = _figures(statistic, sums)
    usable = (sums[:, 0] >= FEWEST_EVENTS) & np.isfinite(figures).all(axis=1)
    totals = KeyedSums(keys[usable], np.insert(figures[usable], 0, 1, axis=1))
    means = (totals.sums[:, 1:] / totals.sums[:, :1]).tolist()
    rows = (dict(zip(names, row, strict=True)) for row in means)
    return dict(zip(totals.keys.tolist(), rows, strict=True))


def with_leads(names: Sequence[str], scores: NDArray[np.float64]) -> Named:
    """Forecasters' (..., names) scores by name, and the first one's lead as `over_NAME`."""
    named = {name: scores[..., place] for place, name in enumerate(names)}
    return named | {f"over_{name}": scores[..., 0] - named[name] for name in names[1:]}


def _jackknife(symbol: BlockSums, statistic: Statistic) -> _Jackknife | None:
    """None unless there are enough blocks that each hold enough events."""
    blocks = symbol.blocks
    length_ns = symbol.length_ns
    total = symbol.total
    while total[0] < symbol.block_events * len(blocks.keys) and len(blocks.keys) >= _FEWEST_BLOCKS:
        length_ns *= 2
        blocks = symbol.lengthened(length_ns)
    events = blocks.sums[:, 0]
    if _effective_blocks(events) < _FEWEST_BLOCKS:
        return None
    names, figures = _figures(statistic, np.vstack([total, total - blocks.sums]))
    if not np.isfinite(figures).all():
        return None
    left_out = figures[1:]
    residuals = (left_out - left_out.mean(axis=0)) * np.sqrt(1 - 1 / len(left_out))
    return _Jackknife(names, figures[0], residuals, blocks.keys * length_ns, length_ns, events)


def _figures(statistic: Statistic, sums: Sums) -> tuple[list[str], NDArray[np.float64]]:
    """The figures' names, and their (rows, figures) values, which are not finite if undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        named = statistic(sums)
    return list(named), np.stack(list(named.values()), axis=1)


def _covariance(symbols: list[_Jackknife]) -> NDArray[np.float64]:
    """(figures,) the sum of the covariances between different symbols' errors, if it is positive.

    They are measured on the median symbol's blocks. A negative sum is most likely noise.
    """
    length_ns = sorted(each.length_ns for each in symbols)[len(symbols) // 2]
    apart = [KeyedSums(each.starts_ns // length_ns, each.residuals) for each in symbols]
    squares_together = (KeyedSums.added(apart).sums ** 2).sum(axis=0)
    squares_apart = sum((each.sums**2).sum(axis=0) for each in apart)
    return np.asarray(np.maximum(squares_together - squares_apart, 0))


def _effective_blocks(events: NDArray[np.float64]) -> float:
    """The number of equal blocks that would tell as much as blocks with these counts."""
    return float(events.sum() ** 2 / max((events**2).sum(), 1))


def _starts(*keys: Integers) -> NDArray[np.intp]:
    """The first row of each stretch in which none of the keys changes."""
    changes = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return np.concatenate([[0], np.flatnonzero(changes) + 1])
