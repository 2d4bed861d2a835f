"""The file that `Forecaster.save` writes: MessagePack with named fields, and then a checksum.

It is stored data. A field that a later release adds must have a default, and the symbols' states
are in the form that commits use, so every release can open the files of earlier ones.
"""

import zlib
from pathlib import Path

import msgspec

from adapters.model import Model
from replay.market.hours import Market
from streamer.engine import Prepared
from streamer.errors import StreamerError
from streamer.store.guarding import write_whole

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

    def prepared(self) -> tuple[Model, Prepared | None, dict[str, Prepared | None]]:
        """The base, and `adapter` and `adapters` ready to serve."""
        models = {name: Model.from_bytes(content) for name, content in self.models.items()}
        base = models.pop(self.base)
        ready = {name: Prepared.of(base, model) for name, model in models.items()}
        by_symbol = {symbol: ready.get(name or "") for symbol, name in self.adapters.items()}
        return base, ready.get(self.adapter or ""), by_symbol


class _Format(msgspec.Struct):
    format: int


def write(saved: Saved, path: Path) -> None:
    content = _OPENING + msgspec.msgpack.encode(saved)
    write_whole(path, content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES))


def is_saved(path: Path) -> bool:
    """True if the file opens as those of `write` do."""
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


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
