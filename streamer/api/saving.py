"""The file that `Forecaster.save` writes: MessagePack with named fields, and then a checksum.

It is stored data. A field that a later release adds must have a default, and the symbols' states
are in the form that commits use, so every release can open the files of earlier ones.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from adapters.model import Model
from replay.market.hours import Market
from streamer.engine import Prepared, States
from streamer.errors import StreamerError
from streamer.store.guarding import write_whole

FORMAT = 1
_OPENING = b"lob-streamer forecaster\n"
_CHECKSUM_BYTES = 4


@dataclass
class Contents:
    """All that a Forecaster, or the C library, needs to go on."""

    base: Model
    pause_minutes: float
    sample: str
    markets: Sequence[Market] = ()
    adapter: Prepared | None = None  # that serves every symbol without one of its own
    adapters: dict[str, Prepared | None] = field(default_factory=dict)  # None for the base
    learnt: Sequence[States] = ()  # what a followed store knew, with one symbol in each
    states: States | None = None  # of the symbols that have been served


class _Saved(msgspec.Struct, kw_only=True):
    """The stored form of Contents, with ids in the place of models."""

    format: int = FORMAT
    pause_minutes: float
    sample: str
    markets: tuple[Market, ...] = ()
    models: dict[str, bytes]  # by id, each as in a model's own file
    base: str
    adapter: str | None = None
    adapters: dict[str, str | None] = {}
    states: bytes
    learnt: list[bytes] = []


class _Format(msgspec.Struct):
    format: int


def write(contents: Contents, path: Path) -> None:
    assert contents.states is not None
    adapters = filter(None, (contents.adapter, *contents.adapters.values()))
    models = [contents.base, *(adapter.model for adapter in adapters)]
    saved = _Saved(
        pause_minutes=contents.pause_minutes,
        sample=contents.sample,
        markets=tuple(contents.markets),
        models={model.id: model.to_bytes() for model in models},
        base=contents.base.id,
        adapter=contents.adapter.id if contents.adapter else None,
        adapters={symbol: each.id if each else None for symbol, each in contents.adapters.items()},
        states=contents.states.to_bytes(),
        learnt=[each.to_bytes() for each in contents.learnt],
    )
    content = _OPENING + msgspec.msgpack.encode(saved)
    write_whole(path, content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES))


def is_saved(path: Path) -> bool:
    """True if the file opens as those of `write` do."""
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def read(path: Path) -> Contents:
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
    saved = msgspec.msgpack.decode(content, type=_Saved)
    models = {name: Model.from_bytes(stored) for name, stored in saved.models.items()}
    base = models.pop(saved.base)
    ready = {name: Prepared.of(base, model) for name, model in models.items()}
    return Contents(
        base,
        saved.pause_minutes,
        saved.sample,
        saved.markets,
        ready.get(saved.adapter or ""),
        {symbol: ready.get(name or "") for symbol, name in saved.adapters.items()},
        list(map(States.from_bytes, saved.learnt)),
        States.from_bytes(saved.states),
    )
