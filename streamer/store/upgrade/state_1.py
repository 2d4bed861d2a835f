"""Reads the state that a partition of store format 1 committed."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np
import safetensors.numpy

from adapters.model import Model, Span
from streamer.store.partitions import topic_of
from streamer.store.requests import Verdict
from streamer.store.state import (
    ACTIVITY,
    Attempts,
    PartitionHeader,
    Position,
    Provenance,
    ServedModel,
    Snapshot,
    SymbolRecord,
    Symbols,
)
from streamer.store.upgrade.engine_1 import from_format_1

_OPENING = b"\x93"  # MessagePack's mark of three items; later versions are maps


class _Symbol(Attempts, frozen=True, kw_only=True):
    name: str
    homes: list[tuple[str, int]]  # each partition that it has lived on, with its first `seq` there
    models: tuple[ServedModel, ...]
    predicted_by: str = ""
    excluded: tuple[Span, ...] = ()
    verdict: Verdict | None = None


class _State(msgspec.Struct):
    base: str
    fired_ns: int | None = None
    next_offset: int = -1
    symbols: list[_Symbol] = []
    counts: dict[str, int] = {}
    held_messages: dict[int, bytes] = {}
    builder: bytes = b""
    waiting: list[str] = []
    input: str = ""
    record_ms: int = 0
    record_offset: int | None = None
    clock_ns: int = 0
    written_ns: int = 0


def is_format_1(content: bytes) -> bool:
    return content.startswith(_OPENING)


def convert(content: bytes, partition: str, load: Callable[[str], Model]) -> Snapshot:
    """The snapshot that stands for a format 1 state. `load` gives a stored model by its id."""
    state, _, tensors = msgspec.msgpack.decode(content, type=tuple[_State, bool, bytes])
    topic, number = topic_of(partition) or (None, None)
    header = PartitionHeader(
        state.base,
        Position(state.next_offset, state.record_offset, state.record_ms, input=state.input),
        clock_ns=state.clock_ns,
        fired_ns=state.fired_ns,
        counts=state.counts,
        waiting=state.waiting,
        written_ns=state.written_ns,
    )
    messages = {
        offset: Provenance(topic, number, offset, value)
        for offset, value in state.held_messages.items()
    }
    symbols = _symbols(state, tensors, load(state.base)) if state.symbols else None
    return Snapshot(header, symbols, source_state=state.builder, messages=messages)


def stored_records(content: bytes) -> dict[str, SymbolRecord]:
    state, *_ = msgspec.msgpack.decode(content, type=tuple[_State, bool, bytes])
    return {symbol.name: _record(symbol) for symbol in state.symbols}


def _symbols(state: _State, tensors: bytes, base: Model) -> Symbols:
    arrays = safetensors.numpy.load(tensors)
    records = [_record(symbol) for symbol in state.symbols]
    names = [record.name for record in records]
    predicted_by = [
        symbol.predicted_by if symbol.models[-1].since_seq >= seq else ""
        for symbol, seq in zip(state.symbols, arrays["clock"][:, 0], strict=True)
    ]
    models = [record.model for record in records]
    states = from_format_1(names, arrays, base, models, predicted_by)
    activity = np.zeros(len(names), ACTIVITY)
    activity["heard_seq"] = states["numbering"]["next_seq"]
    activity["heard_ns"] = states["admission"]["last_ns"]
    activity["listened_seconds"] = -arrays["quiet_seconds"]
    activity["day"] = arrays["day"]
    activity["day_ends"] = arrays["day_ends"]
    return Symbols(records, replace(states, tables={**states.tables, "activity": activity}))


def _record(symbol: _Symbol) -> SymbolRecord:
    attempts = Attempts(*(getattr(symbol, name) for name in Attempts.__struct_fields__))
    adapters = [served for served in symbol.models if served.model.startswith("adapter")]
    return SymbolRecord(
        symbol.name,
        symbol.models,
        attempts,
        moves=len(symbol.homes) - 1,
        arrived_seq=symbol.homes[-1][1],
        first_adapter=next(iter(adapters), None),
        excluded=symbol.excluded,
        verdict=symbol.verdict,
    )
