"""Recorded books as the commands read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

import numpy as np
import structlog

from adapters.model import Span
from replay.files.inputs import ReadOptions, read
from replay.market.books import Books
from replay.market.hours import MINUTE_NS, Market, calendars
from replay.market.sequencer import Sampling, Sequencer
from replay.market.slots import Slots
from streamer.engine.engine import outside
from streamer.settings import Settings
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.store.store import Store, file_name

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Recording:
    paths: tuple[Path, ...]
    options: ReadOptions
    pause_ns: int
    sampling: Sampling
    markets: tuple[Market, ...]
    excluded: tuple[Span, ...]
    _said: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, paths: Iterable[Path], settings: Settings) -> Self:
        """A store among the paths brings its trading hours and what its operator has excluded."""
        paths = tuple(paths)
        folders = [folder for path in paths for folder in (path, path.parent) if path.is_dir()]
        policies = [
            Store.existing(folder).policy()
            for folder in folders
            if (folder / "store.json").exists()
        ]
        return cls(
            paths,
            ReadOptions(
                **{option.name: getattr(settings, option.name) for option in fields(ReadOptions)}
            ),
            int((settings.pause_minutes or DEFAULT_PAUSE_MINUTES) * MINUTE_NS),
            Sampling.parse(settings.sample or "all"),
            (*settings.markets, *(market for policy in policies for market in policy.markets)),
            tuple(span for policy in policies for span in policy.excluded),
        )

    def fingerprint(self) -> str:
        """Changes when the files or the way of reading them do, but not when they are moved."""
        files = [
            file
            for path in self.paths
            for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        ]
        found = [(file.name, file.stat().st_size, _ends(file)) for file in files if file.is_file()]
        return file_name(
            repr(
                (
                    found,
                    sorted((name, value) for name, value in vars(self.options).items() if value),
                )
            )
        )

    def books(
        self,
        first_row: int = 0,
        rows: int | None = None,
        progress: Callable[[int, None], None] | None = None,
    ) -> Iterator[Books]:
        """The rows from `first_row` up to `rows`, each with its number as `origin`."""
        start = 0
        for books in read(self.paths, self.options, self._say):
            books.origin, start = np.arange(start, start + len(books)), start + len(books)
            part = books[
                max(first_row - start + len(books), 0) : None
                if rows is None
                else rows - start + len(books)
            ]
            if len(part):
                yield part
            if progress:
                progress(start, None)
            if rows is not None and start >= rows:
                return

    def first_batch(self) -> Books:
        return next(self.books())

    def usable_events(self, rows: int | None = None) -> Iterator[Books]:
        """The events in trading hours that are not excluded."""
        sequencer = Sequencer(Slots(), self.pause_ns, self.sampling)
        for books in self.books(rows=rows):
            events = sequencer.process(books).events
            _, usable = calendars(self.markets, events.symbols, events.symbol_id, events.source_ns)
            usable &= outside(self.excluded, sequencer.slots.number, events.symbol_id, events.ts_ns)
            yield events if usable.all() else events[usable]

    def day_starts(self, most: int) -> tuple[list[int], int]:
        """The first row of each of the first `most` days, and how many rows were read to find them."""
        starts: list[int] = []
        latest, rows = np.iinfo(np.int64).min, 0
        for events in filter(len, self.usable_events()):
            assert events.origin is not None
            day, _ = calendars(self.markets, events.symbols, events.symbol_id, events.source_ns)
            for number in np.unique(day[day > latest]):
                starts.append(int(events.origin[day == number].min()))
            latest, rows = max(latest, int(day.max())), max(rows, int(events.origin.max()) + 1)
            if len(starts) >= most:
                break
        return starts[:most], rows

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.info(note)


def _ends(file: Path) -> bytes:
    with file.open("rb") as opened:
        head = opened.read(4096)
        opened.seek(max(file.stat().st_size - 4096, 0))
        return head + opened.read()
