"""Numbered blobs, which turn "put if absent" into compare-and-swap."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from streamer.errors import Damaged
from streamer.store.blobs import Blobs

Value = TypeVar("Value")
_KEPT_ENTRIES = 8


class NumberedLog:
    """Blobs that are numbered from 1, of which only the highest counts.

    A blob can be created only once. So of all who have read entry n, one at most appends n + 1.
    """

    def __init__(self, blobs: Blobs, folder: str) -> None:
        self._blobs = blobs
        self._prefix = f"{folder}/"

    def name(self, number: int) -> str:
        """Give the name of an entry's blob."""
        return f"{self._prefix}{number:012}"

    def latest_number(self) -> int:
        """Give the number of the latest entry, or 0 if there is none."""
        return max(self._numbers(), default=0)

    def append(self, number: int, content: bytes) -> bool:
        """Write an entry, and tell whether it is now the latest.

        The write alone does not tell: a process that slept while the log moved on finds its number
        pruned, and therefore free.
        """
        if not self._blobs.put(self.name(number), content):
            return False
        numbers = self._numbers()
        for old in numbers[:-_KEPT_ENTRIES]:
            self._blobs.delete(self.name(old))
        return numbers[-1:] == [number]

    def _numbers(self) -> list[int]:
        names = (name.removeprefix(self._prefix) for name in self._blobs.list(self._prefix))
        return sorted(int(name) for name in names if name.isdecimal())


class Document(Generic[Value]):
    """A JSON value that any process may change, kept as a numbered log of its versions."""

    def __init__(self, blobs: Blobs, folder: str, kind: type[Value], initial: Value) -> None:
        self.folder = folder
        self._blobs = blobs
        self._log = NumberedLog(blobs, folder)
        self._kind = kind
        self._last = (0, initial)

    @property
    def cached(self) -> Value:
        """The value as this process last read or wrote it."""
        return self._last[1]

    @property
    def cached_number(self) -> int:
        """The version of that value, from 1."""
        return self._last[0]

    def read(self) -> Value:
        """Give the present value. It stays the same object for as long as it is unchanged."""
        return self._latest()[1]

    def amend(self, change: Callable[[Value], Value]) -> Value:
        """Apply a change. It must be idempotent, since it is applied again after a conflict."""
        while True:
            number, old = self._latest()
            new = change(old)
            if new == old:
                return old
            if self._log.append(number + 1, msgspec.json.encode(new)):
                return self._remember(number + 1, new)

    def _latest(self) -> tuple[int, Value]:
        while (number := self._log.latest_number()) > self._last[0]:
            try:
                value = read_json(self._blobs, self._log.name(number), self._kind)
            except FileNotFoundError:
                continue  # pruned since the listing
            self._remember(number, value)
            break
        return self._last

    def _remember(self, number: int, value: Value) -> Value:
        if number > self._last[0]:  # another thread may have seen a later version meanwhile
            self._last = (number, value)
        return value


def read_json(blobs: Blobs, name: str, kind: type[Value]) -> Value:
    """Read a JSON blob, and name it if it is damaged."""
    try:
        return msgspec.json.decode(blobs.get(name), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(blobs.where(name), error) from None
