"""What the files of one call to `read` have in common."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import unquote

from replay.files.formats.files import File
from replay.files.inference.cells import Chunk
from replay.files.options import ReadOptions

_NUMBERED = re.compile(r"(19|20)\d\d-?\d\d-?\d\d[\dT_-]*|\d\d?|(part|data|chunk)[_-]\d.*|\w+=.*")
_PARTITION = re.compile(r"(symbol|sym|ticker|instrument|pair)=(.+)", re.I)


@dataclass
class Reading:
    options: ReadOptions
    say: Callable[[str], None]
    block_bytes: int = 2**22  # read at a time from each file
    few_files: bool = False
    venues: dict[str, set[str]] = field(
        default_factory=dict
    )  # the exchanges on which each symbol has been seen
    name_venues: bool = False  # whether symbols are written EXCHANGE:SYMBOL, as some trade on two
    _said: set[str] = field(default_factory=set)

    def note(self, file: File, text: str) -> None:
        """Say this of the first file for which it holds."""
        if text not in self._said:
            self._said.add(text)
            self.say(f"{file}: {text}")

    def ahead(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """The same chunks. Where memory allows, a thread parses the next while this one is in use."""
        if not self.few_files:
            yield from chunks
            return
        with ThreadPoolExecutor(1, "read-ahead") as thread:
            coming = thread.submit(next, chunks, None)
            while (chunk := coming.result()) is not None:
                coming = thread.submit(next, chunks, None)
                yield chunk

    def symbol_of(self, file: File) -> str:
        """For a file that names none. A file that is called only by a date or a number is named by its folder."""
        folders = file.location.parent.parts if file.members else file.path.absolute().parent.parts
        if self.options.symbol:
            return self.options.symbol
        if partition := next(filter(None, map(_PARTITION.fullmatch, reversed(folders))), None):
            return unquote(partition[2])
        if not _NUMBERED.fullmatch(file.stem):
            return file.stem
        return next(
            (name for name in reversed(folders) if not _NUMBERED.fullmatch(name)), file.stem
        )
