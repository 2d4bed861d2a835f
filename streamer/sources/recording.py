"""Recorded books and trades as the commands read them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import structlog

from adapters.model import Span
from replay.files.inputs import files_at, listed_paths, read, read_signals
from replay.files.market_check import MarketCheck
from replay.files.merge import RowSource
from replay.files.options import ReadOptions
from replay.files.signal_tables import with_signals
from replay.market.books import NO_TIME, Books, concat
from replay.market.hours import MINUTE_NS, Market, calendars
from replay.market.sequencer import Sampling, Sequenced, Sequencer
from streamer.engine.spans import outside
from streamer.settings.model import DEFAULT_PAUSE_MINUTES, EventSettings
from streamer.settings.reading import ReadingSettings
from streamer.store.journal import store_at, streams_at
from streamer.store.marker import MARKER
from streamer.store.store import digest

log = structlog.get_logger(__name__)
_END_BYTES = 4096


@dataclass(frozen=True)
class Recording:
    """Files or stores, and the rules that make events of their rows. It can be read many times."""

    paths: tuple[Path, ...]
    options: ReadOptions
    pause_ns: int
    sampling: Sampling
    markets: tuple[Market, ...]
    excluded: tuple[Span, ...]
    signals: Path | None = None
    _said: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls, paths: Iterable[Path], settings: ReadingSettings, signals: Path | None = None
    ) -> Self:
        """A store among the paths brings its trading hours and what its operator has excluded."""
        paths = tuple(paths)
        policies = [store.policy() for store in map(store_at, paths) if store]
        events = settings if isinstance(settings, EventSettings) else EventSettings()
        return cls(
            paths,
            ReadOptions(**settings.model_dump(include=set(ReadOptions.model_fields))),
            int((events.pause_minutes or DEFAULT_PAUSE_MINUTES) * MINUTE_NS),
            Sampling.parse(events.sample or "all"),
            (*events.markets, *(market for policy in policies for market in policy.markets)),
            tuple(span for policy in policies for span in policy.excluded),
            signals,
        )

    def fingerprint(self) -> str:
        """A name that changes with the files or the way of reading them, but not if they move."""
        paths = filter(None, [*self.paths, self.signals])
        contents = [content for path in paths for content in _contents(path)]
        options = self.options.model_dump(exclude={"check_market"}, exclude_none=True)
        return digest(repr((contents, sorted(options.items()))))

    def books(
        self,
        first_row: int = 0,
        rows: int | None = None,
        progress: Callable[[int, None], None] | None = None,
    ) -> Iterator[Books]:
        """The books and trades from `first_row` up to `rows`, each with its number as `origin`.

        Reading to the end logs a summary. Rows that cannot be a market raise a DataError.
        """
        check = MarketCheck(listed_paths(self.paths), self.options.check_market)
        end = 0
        batches = read(self.paths, self.options, self._say, self._streams_at)
        if self.signals:
            warn = partial(self._say, level=logging.WARNING)
            pieces = read_signals(self.signals, self.options)
            batches = with_signals(batches, pieces, str(self.signals), warn)
        for books in check.watch(batches):
            start = end
            end += len(books)
            books.origin = np.arange(start, end)
            part = books[max(first_row - start, 0) : None if rows is None else rows - start]
            if len(part):
                yield part
            if progress:
                progress(end, None)
            if rows is not None and end >= rows:
                return
        for line in check.summary():
            self._say(line)

    def first_batch(self) -> Books:
        return next(self.books())

    def usable_events(self, rows: int | None = None) -> Iterator[Books]:
        """The events and trades, with their `seq`, that are in trading hours and not excluded."""
        sequencer = Sequencer(self.pause_ns, self.sampling)
        for books in self.books(rows=rows):
            events = _in_order(sequencer.process(books))
            _, usable = calendars(self.markets, events.symbols, events.symbol_id, events.source_ns)
            usable &= outside(self.excluded, sequencer.slots.number, events.symbol_id, events.ts_ns)
            yield events if usable.all() else events[usable]

    def day_starts(self, most: int) -> tuple[list[int], int]:
        """The first row of each of the first `most` days, and how many rows were read for them."""
        starts: list[int] = []
        latest = NO_TIME
        rows = 0
        for batch in self.usable_events():
            events = batch if batch.trade is None else batch[~batch.is_trade]
            if not len(events):
                continue
            assert events.origin is not None
            day, _ = calendars(self.markets, events.symbols, events.symbol_id, events.source_ns)
            for number in np.unique(day[day > latest]):
                starts.append(int(events.origin[day == number].min()))
            latest = max(latest, int(day.max()))
            rows = max(rows, int(events.origin.max()) + 1)
            if len(starts) >= most:
                break
        return starts[:most], rows

    def _streams_at(self, path: Path) -> list[RowSource] | None:
        """A store within a folder is likely a replay of its files, or the one being written."""
        if path in self.paths or not _is_store(path):
            return streams_at(path)
        self._say(f"passed over {path}: it is a store, which is read only if it is named")
        return []

    def _say(self, note: str, level: int = logging.INFO) -> None:
        if note not in self._said:
            self._said.add(note)
            log.log(level, note)


def _in_order(sequenced: Sequenced) -> Books:
    """The events, with each trade just before the event that it precedes. No signal stays."""
    trades = sequenced.trades
    if trades.signal is not None:
        trades = replace(trades[~trades.is_signal], signal=None)
    if not len(trades):
        return sequenced.events
    rows = concat([trades, sequenced.events])
    assert rows.seq is not None
    return rows[np.lexsort((rows.seq, rows.symbol_id))]


def _is_store(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def _contents(path: Path) -> list[tuple[object, ...]]:
    """What stands for each file at a path: its name, its size and its two ends."""
    if store := store_at(path):
        return [(store.id, store.version(), path.name if path.parent.name == "journal" else "")]
    files = sorted(files_at(path, is_left_out=_is_store))
    return [(file.name, file.stat().st_size, _ends(file)) for file in files if file.is_file()]


def _ends(file: Path) -> bytes:
    with file.open("rb") as opened:
        head = opened.read(_END_BYTES)
        opened.seek(max(file.stat().st_size - _END_BYTES, 0))
        return head + opened.read()
