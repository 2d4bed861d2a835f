"""Durable write-once files, and the numbered logs made of them."""

import os
import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

from streamer.errors import Damaged

_KEPT = 8  # entries of a log
Kind = TypeVar("Kind")


def write_once(path: Path, content: bytes) -> bool:
    """Create the file whole and durably. False if it exists: unlike a rename, a link never replaces."""
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    make_folder(path.parent)
    try:
        draft.write_bytes(content)
        sync(draft)
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)
    return True


def decoded(path: Path, content: bytes, kind: type[Kind]) -> Kind:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(path, error) from None


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def names(folder: Path, hidden: bool = False) -> list[str]:
    """What a folder holds, in order: either its visible files or its dot-files."""
    try:
        return sorted(name for name in os.listdir(folder) if name.startswith(".") == hidden)  # noqa: PTH208
    except FileNotFoundError:
        return []


class Log:
    """Numbered entries, of which the highest counts. Of all who read entry n, one at most appends n + 1."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def number(self) -> int:
        """That of the latest entry, or 0."""
        return max(self._numbers(), default=0)

    def latest(self) -> tuple[int, bytes | None]:
        while number := self.number():
            try:
                return number, self.path(number).read_bytes()
            except FileNotFoundError:
                continue  # pruned since the listing
        return 0, None

    def append(self, number: int, content: bytes) -> bool:
        """Whether this is now the latest entry.

        The link alone does not tell: a process that slept while the log moved on finds its number pruned, and free.
        """
        if not write_once(self.path(number), content):
            return False
        numbers = self._numbers()
        for old in numbers[:-_KEPT]:
            self.path(old).unlink(missing_ok=True)
        return numbers[-1] == number

    def path(self, number: int) -> Path:
        return self.folder / f"{number:012}"

    def _numbers(self) -> list[int]:
        return [int(name) for name in names(self.folder) if name.isdecimal()]
