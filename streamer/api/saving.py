"""The file that `Forecaster.save` writes: MessagePack with named fields, and then a checksum.

It is stored data. A field that a later release adds must have a default, and the symbols' states
are in the form that commits use, so every release can open the files of earlier ones.
"""

import os
import secrets
import zlib
from pathlib import Path

import msgspec

from replay.market.hours import Market
from streamer.errors import StreamerError

FORMAT = 1
_OPENING = b"lob-streamer forecaster\n"
_CHECKSUM_BYTES = 4


class Saved(msgspec.Struct, kw_only=True):
    """All that a Forecaster needs to go on."""

    format: int = FORMAT
    pause_minutes: float
    sample: str
    markets: tuple[Market, ...] = ()
    models: dict[str, bytes]  # by id, each as in a model's own file
    base: str
    adapter: str | None = None  # that serves every symbol without one of its own
    adapters: dict[str, str | None] = {}  # by symbol; None for the base
    states: bytes  # of the symbols that have been served
    learnt: list[bytes] = []  # what a followed store knew of symbols that have yet to be


class _Format(msgspec.Struct):
    format: int


def write(saved: Saved, path: Path) -> None:
    """Write the file whole or not at all, so that a crash leaves the earlier one."""
    content = _OPENING + msgspec.msgpack.encode(saved)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("wb") as file:
            file.write(content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise StreamerError(f"{path} cannot be written: {error.strerror}") from None


def read(path: Path) -> Saved:
    try:
        whole = path.read_bytes()
    except OSError as error:
        raise StreamerError(f"{path} cannot be read: {error.strerror}") from None
    content = whole[:-_CHECKSUM_BYTES]
    if not whole.startswith(_OPENING):
        raise StreamerError(f"{path} is not a file of Forecaster.save")
    if zlib.crc32(content).to_bytes(_CHECKSUM_BYTES) != whole[-_CHECKSUM_BYTES:]:
        raise StreamerError(f"{path} is damaged or cut short: its checksum fails")
    content = content.removeprefix(_OPENING)
    if (found := msgspec.msgpack.decode(content, type=_Format).format) > FORMAT:
        raise StreamerError(f"{path} has format {found}, which needs a newer lob-streamer")
    return msgspec.msgpack.decode(content, type=Saved)
