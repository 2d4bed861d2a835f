"""Blobs: the four operations that a store is built on, and their form for a local folder."""

import errno
import os
import secrets
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

DRAFT_SUFFIX = ".draft"
_MOST_AT_ONCE = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


class Unavailable(OSError):
    """The object store did not answer, or refused. The same call may work later."""


class Blobs(Hashable, Protocol):
    """Named bytes that never change once written. A name is a path with slashes."""

    def put(self, name: str, content: bytes) -> bool:
        """Create the blob, whole and durably. Return False, changing nothing, if it exists."""

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range of bytes, or fewer if the blob ends first. Raise FileNotFoundError."""

    def list(self, prefix: str) -> set[str]:
        """Name the blobs below a prefix, which is empty or ends in a slash."""

    def delete(self, name: str) -> None:
        """Remove the blob if it exists."""

    def where(self, name: str) -> str:
        """Give the blob's full path or address, for messages."""


@dataclass(frozen=True)
class Folder:
    """Blobs as files. The file system must have hard links."""

    path: Path

    def put(self, name: str, content: bytes) -> bool:
        """Write a hidden draft and link it into place: unlike a rename, a link never replaces."""
        path = self.path / name
        draft = path.with_name(f".{secrets.token_hex(8)}{DRAFT_SUFFIX}")
        make_folder(path.parent)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
        except FileExistsError:
            # NFS repeats a link whose answer was lost, and then reports the link that it made.
            with suppress(FileNotFoundError):
                return draft.samefile(path)
            return False
        except FileNotFoundError:
            if draft.exists() or not path.parent.is_dir():
                raise
            return self.put(name, content)  # a new owner swept the draft away
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)
        return True

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with _stale_as_missing(), (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(None if stop is None else stop - start)

    def list(self, prefix: str) -> set[str]:
        names: set[str] = set()
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            _stale_as_missing(),
            os.scandir(self.path / prefix) as entries,
        ):
            for entry in entries:
                name = prefix + entry.name
                names |= self.list(f"{name}/") if entry.is_dir() else {name}
        return names

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), _stale_as_missing():
            (self.path / name).unlink()

    def where(self, name: str) -> str:
        return str(self.path / name)


def get_if_any(blobs: Blobs, name: str) -> bytes | None:
    """Read a whole blob, or give None if there is none of this name."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return blobs.get(name)
    return None


def at_once(request: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
    """Make a request for each item. A remote store answers each slowly, but many at once."""
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(_MOST_AT_ONCE, "request") as threads:
        return list(threads.map(request, items))


def in_turns(
    request: Callable[[Item], Result], items: Sequence[Item], progress: Callable[[int, int], None]
) -> list[Result]:
    """Like `at_once`, for long work: before each few items, `progress` hears how many are done."""
    results: list[Result] = []
    for done in range(0, len(items), _MOST_AT_ONCE):
        progress(done, len(items))
        results += at_once(request, items[done : done + _MOST_AT_ONCE])
    return results


def make_folder(folder: Path) -> None:
    """Create the folder and its parents so that they outlast a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's entries durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _stale_as_missing() -> Iterator[None]:
    """NFS reports a file that another client has deleted as ESTALE."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
