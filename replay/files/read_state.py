"""What the files of one call to `read` have in common."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

from replay.files.file import File
from replay.files.options import ReadOptions

Item = TypeVar("Item")


@dataclass
class Reading:
    """The options, the notes, and what must be decided alike for all files."""

    options: ReadOptions
    say: Callable[[str], None]
    block_bytes: int = 2**22  # read at a time from each file
    few_files: bool = False
    venues: dict[str, str] = field(default_factory=dict)  # each symbol's first venue
    venue_spellings: dict[str, str] = field(default_factory=dict)
    has_several_venues: bool = False  # in all files together
    names_venues: bool = False  # whether symbols are written VENUE:SYMBOL, as some trade on two
    separators: set[str] = field(default_factory=set)  # columns found to tell books apart
    trade_tables: dict[int, str] = field(default_factory=dict)  # whose sides may be turned
    counts: Counter[str] = field(default_factory=Counter)  # by a sentence with {} for the count
    _has_said_lateness: bool = False
    _said: set[str] = field(default_factory=set)

    def note(self, file: File | str, text: str) -> None:
        """Say this of the first file for which it holds."""
        if text not in self._said:
            self._said.add(text)
            self.say(f"{file}: {text}")

    def note_lateness(self, file: File, lags_ns: Sequence[int]) -> None:
        """Say how long after their own times a file's first rows were received, for one file only.

        A store keeps no time of receipt, so the user has to carry this into the report's delay.
        """
        if self._has_said_lateness or not lags_ns:
            return
        self._has_said_lateness = True
        late_ms = median(lags_ns) / 1e6
        ending = "after their time; add that to the --delay-ms of a report"
        if late_ms < 0:
            ending = "before their time, so the two clocks disagree"
        self.say(
            f"{file}: its first rows were received a median of {abs(late_ms):,.1f} ms {ending}"
        )

    def count(self, sentence: str, number: int) -> None:
        """Add to a total that is said when reading ends."""
        self.counts[sentence] += number

    def ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        """The same items. Where memory allows, a thread makes the next while one is in use."""
        if not self.few_files:
            yield from items
            return
        with ThreadPoolExecutor(1, "read-ahead") as thread:
            coming = thread.submit(next, items, None)
            while (item := coming.result()) is not None:
                coming = thread.submit(next, items, None)
                yield item
