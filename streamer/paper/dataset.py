"""FI-2010 as the experiments cut it: by stock and by day."""

import hashlib
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from adapters.history import History
from adapters.spec import LabelRule
from replay.files.formats.fi2010 import SYMBOLS
from streamer.adapt.reservoir import Reservoir
from streamer.errors import StreamerError
from streamer.sources.recording import Recording

# FI-2010's days, counted from 1. No day of the input is left out between the first and the last.
Days = tuple[int, ...]
ALL_DAYS = tuple(range(1, 11))
_FIRST_DATE = np.datetime64("2010-06-01")
_LAST_TRAINING_DAY = 7


@dataclass(frozen=True)
class Dataset:
    """The five stocks' events, split into training days and test days as in the paper."""

    histories: dict[str, History]
    days: Days
    priced: bool

    @classmethod
    def read(cls, recording: Recording, rule: LabelRule) -> Self:
        sample = Reservoir(sys.maxsize)
        priced = True
        for events in filter(len, recording.usable_events()):
            if events.published is None:
                raise StreamerError(
                    "these books are not FI-2010, which the paper's experiments need: no labels"
                )
            priced = events.priced
            sample.add(events)
        if not rule.given and not priced:
            raise StreamerError(
                "normalised books hold no prices to make forward labels of; give the DecPre files"
            )
        histories = {history.symbol: history for history in sample.histories(rule)}
        return cls(histories, _common_days(histories), priced)

    @property
    def training_days(self) -> Days:
        """Days 1-7, or all but the last where no day follows them."""
        return tuple(day for day in self.days[:-1] if day <= _LAST_TRAINING_DAY)

    @property
    def test_days(self) -> Days:
        return self.days[len(self.training_days) :]

    def of(self, stock: str, days: Days) -> History:
        history = self.histories[stock]
        start, end = np.searchsorted(self._day_numbers[stock], [days[0], days[-1] + 1])
        return history[start:end]

    def test(self, stock: str) -> History:
        return self.of(stock, self.test_days)

    @cached_property
    def digest(self) -> str:
        """A checksum of the events, which is the same whatever files they came in."""
        digest = hashlib.sha256()
        for history in self.histories.values():
            for column in (history.ts_ns, history.fresh, history.levels, history.published):
                digest.update(b"" if column is None else column.tobytes())
        return digest.hexdigest()

    @cached_property
    def _day_numbers(self) -> dict[str, NDArray[np.int64]]:
        return {stock: _day_numbers(history) for stock, history in self.histories.items()}


def written(days: Days) -> str:
    """The days in words, such as "days 1-7", "days 1, 2, 5" or "day 10"."""
    if len(days) == 1:
        return f"day {days[0]}"
    unbroken = days[-1] - days[0] == len(days) - 1
    return f"days {days[0]}-{days[-1]}" if unbroken else f"days {', '.join(map(str, days))}"


def _day_numbers(history: History) -> NDArray[np.int64]:
    """(events,) the day of each event, from 1. FI-2010's days are consecutive weekdays."""
    dates = history.ts_ns.astype("datetime64[ns]").astype("datetime64[D]")
    return np.asarray(np.busday_count(_FIRST_DATE, dates) + 1)


def _common_days(histories: dict[str, History]) -> Days:
    """The days of the input, once it is clear that the experiments can run on them."""
    if tuple(histories) != SYMBOLS:
        found = ", ".join(list(histories)[:10]) or "no valid books"
        raise StreamerError(
            f"the experiments need FI-2010's stock1 to stock5, and the input has {found}"
        )
    days, *others = {tuple(np.unique(_day_numbers(each)).tolist()) for each in histories.values()}
    if others:
        raise StreamerError(
            "the experiments need all five stocks on each day, and a day of the input lacks some"
        )
    if not set(days) <= set(ALL_DAYS):
        raise StreamerError("these books are not FI-2010: they have times outside 1-14 June 2010")
    if len(days) < 3 or days[1] > _LAST_TRAINING_DAY:
        raise StreamerError(
            "the experiments need two of FI-2010's days 1-7 and a later one, "
            f"and the input has {written(days)}"
        )
    return days
