"""Stored predictions joined with their outcomes: the label by `seq`, and moves in clock time.

A prediction holds its own quotes, so its move at a horizon is an as-of join with the later
predictions of its run. Every score of a store is built on this one join.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adapters.conditions import ODD_BOOK, QUALITIES
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES, DEFAULT_HORIZONS, NO_LABEL, Horizon
from adapters.targets import moves_bps
from replay.market.book_table import TIME, matrix, symbol_ids
from replay.market.books import COLUMNS, NO_TIME
from replay.market.hours import DAY_NS, MINUTE_NS, market_of
from streamer.engine.records import OUTCOMES, prediction_schema
from streamer.engine.spans import AFTER_ALL_NS, outside
from streamer.errors import StreamerError
from streamer.evaluation.rows import TEXT, RowStream, SymbolRows, for_each_symbol, source_times
from streamer.store.store import Store

_LABELS = ("label", "move_bps", "base", "naive")  # the columns that an outcome adds


@dataclass(frozen=True)
class Events:
    """Consecutive predictions of one symbol. The first axis of each array is the events."""

    seq: NDArray[np.int64]
    ts_ns: NDArray[np.int64]
    source_ns: NDArray[np.int64]  # when the event took place, which restamping does not change
    # A clock that never falls, and jumps further than any outcome reaches at each `fresh` event.
    elapsed_ns: NDArray[np.int64]
    # True after a pause or a close, at both ends of an exclusion, and at and after an odd book.
    fresh: NDArray[np.bool_]
    day: NDArray[np.int64]  # the trading day on which it took place, counted from 1970
    bid: NDArray[np.float64]
    ask: NDArray[np.float64]
    levels: NDArray[np.float64]  # (events, 40) if asked for; NaN if it has expired or is odd
    model: NDArray[np.object_]  # the id of the model that served
    probabilities: NDArray[np.float32]  # (events, 3), but of no columns in a brief join
    calls: NDArray[np.int8]  # (events, forecasters); the last two are -1 until the label arrives
    label: NDArray[np.int8]  # -1 until it arrives
    label_bps: NDArray[np.float32]  # the move that gave the label
    expected_bps: NDArray[np.float32]  # (events, horizons); NaN where the model gave none
    sigma_bps: NDArray[np.float32]  # likewise, but of no columns in a brief join
    moved_bps: NDArray[np.floating]  # (events, horizons); NaN if excluded or the run ends too soon
    excluded: NDArray[np.bool_]
    quality: NDArray[np.int8]  # its place in QUALITIES; -1 in rows from before it was stored
    scored: NDArray[np.bool_]  # labelled, not excluded, and new to the model
    # The last book of its timestamp. Nobody can act on the others, and their next change is known.
    final: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.seq)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    @cached_property
    def mid(self) -> NDArray[np.float64]:
        return (self.bid + self.ask) / 2

    @cached_property
    def spread_bps(self) -> NDArray[np.float64]:
        return 1e4 * (self.ask - self.bid) / self.mid

    @property
    def is_odd(self) -> NDArray[np.bool_]:
        """(events,) those whose quotes are absurdly far apart, so that the mid is no price."""
        return np.asarray(self.quality == ODD_BOOK)

    def matured(self, horizon: int) -> NDArray[np.bool_]:
        """(events,) those on which a forecast for the horizon at this place is scored."""
        return np.asarray(self.scored & self.final & np.isfinite(self.moved_bps[:, horizon]))


@dataclass(frozen=True)
class EventChunk:
    """Events whose outcomes are settled, amid the earlier and later ones within reach of them."""

    context: Events
    own: slice  # the rows of `context` that this chunk stands for
    rows: pa.Table  # those rows as they are stored

    @cached_property
    def events(self) -> Events:
        return self.context[self.own]


class Join:
    """Reads a store's predictions with their outcomes, as its policy stood at the start.

    `horizons` are the base's unless given. `delay_ns` widens each chunk's context beyond the
    longest horizon. `with_peers` adds what the desks' signals need, where the books hold prices:
    each event's whole book, and the default horizons if the base has none. A `brief` join is for
    R² and macro-F1 alone, and does not read the probabilities or the widths.
    """

    def __init__(
        self,
        store: Store,
        horizons: Sequence[Horizon] | None = None,
        delay_ns: int = 0,
        with_peers: bool = False,
        brief: bool = False,
    ) -> None:
        self.store = store
        self.policy = store.policy()
        self.base = store.load(self.policy.bases[-1])
        self.spec = self.base.spec
        self.horizons = self.spec.horizons if horizons is None else tuple(horizons)
        self._levels: Sequence[str] = ()
        if with_peers and self.spec.priced:
            self.horizons = self.horizons or DEFAULT_HORIZONS
            self._levels = COLUMNS
        self.reach_ns = max((horizon.ns for horizon in self.horizons), default=0) + delay_ns
        self._journal = pa.schema(
            {"seq": pa.int64(), "recorded_ts": TIME} | dict.fromkeys(self._levels, pa.float64())
        )
        moves = [horizon.field for horizon in self.horizons]
        self._sigmas = [] if brief else [horizon.sigma_field for horizon in self.horizons]
        self._probabilities = [] if brief else [f"p_{name}" for name in CLASSES]
        floats = dict.fromkeys([*moves, *self._sigmas, *self._probabilities], pa.float32())
        stored = prediction_schema(self.spec)
        names = ("seq", "ts", "bid", "ask", "direction", "model", "quality")
        self._predictions = pa.schema(_coded(stored, names) | floats)
        self._outcomes = pa.schema(_coded(OUTCOMES, ("seq", *_LABELS, "scored")))

    def chunks(self, rows: SymbolRows) -> Iterator[EventChunk]:
        """Each of the symbol's predictions once, in the order of `seq`."""
        held: pa.Table = None  # rows that later ones need as context, then the unsettled ones
        done = 0  # the number of the former
        elapsed_ns = 0  # at the first of them
        learnt_ns = NO_TIME  # the latest labelled event before them
        carried = 0  # the rows that were held after the last join
        for piece, following in pairwise(chain(self._joined(rows), [None])):
            is_last = following is None
            held = piece if held is None else pa.concat_tables([held, piece])
            if len(held) < 2 * carried and not is_last:
                continue  # or a long horizon would have the same rows joined over and over
            context = self._events(held, rows.symbol, elapsed_ns, learnt_ns)
            clock = context.elapsed_ns
            settled = len(held) if is_last else int(clock.searchsorted(clock[-1] - self.reach_ns))
            if settled > done:
                yield EventChunk(context, slice(done, settled), held[done:settled])
                kept = max(int(clock.searchsorted(clock[settled - 1] - self.reach_ns)) - 1, 0)
                held = held[kept:]
                done = settled - kept
                elapsed_ns = int(clock[kept])
                learnt_ns = int(_learnt_ns(context.source_ns, context.label, learnt_ns)[kept])
            carried = len(held)

    def events(self, rows: SymbolRows) -> Iterator[Events]:
        """The same without the chunks' context."""
        return (chunk.events for chunk in self.chunks(rows))

    def _joined(self, rows: SymbolRows) -> Iterator[pa.Table]:
        """Predictions with the columns of their outcomes and books, which are null if missing."""
        others = {"outcomes": self._outcomes}
        if self.horizons:
            others["journal"] = self._journal
        streams = [
            RowStream(rows.pieces(self.store, table, schema), schema, "seq")
            for table, schema in others.items()
        ]
        for piece in rows.pieces(self.store, "predictions", self._predictions):
            columns = dict(zip(piece.column_names, piece.columns, strict=True))
            for stream in streams:
                found = stream.at(piece["seq"].to_numpy())
                columns = dict(zip(found.column_names, found.columns, strict=True)) | columns
            yield pa.table(columns)

    def _events(self, rows: pa.Table, symbol: str, first_elapsed_ns: int, learnt_ns: int) -> Events:
        seq = rows["seq"].to_numpy()
        ts_ns = rows["ts"].cast(pa.int64()).to_numpy()
        source_ns = source_times(rows)
        bid = rows["bid"].to_numpy()
        ask = rows["ask"].to_numpy()
        market = market_of(symbol, self.policy.markets)
        excluded = ~outside(self.policy.excluded, {symbol: 0}, np.zeros(len(seq), np.int8), ts_ns)
        quality = _places(rows["quality"], QUALITIES)
        is_odd = quality == ODD_BOOK
        levels = matrix(rows.select(self._levels)) if self._levels else np.empty((len(seq), 0))
        levels[is_odd] = np.nan

        # The first events of a run have no full window, so a gap in `seq` marks each new run.
        fresh = np.ones(len(seq), np.bool_)
        steps_ns = np.diff(source_ns)
        fresh[1:] = (np.diff(seq) != 1) | (steps_ns < 0) | (excluded[1:] != excluded[:-1])
        fresh[1:] |= is_odd[1:] | is_odd[:-1]
        if self.policy.markets:
            fresh[1:] |= source_ns[1:] > market.closes(source_ns[:-1])
        steps_ns[fresh[1:]] = self.reach_ns + 1

        horizons_ns = np.array([horizon.ns for horizon in self.horizons], np.int64)
        moved_bps = moves_bps(np.array(source_ns), fresh, (bid + ask) / 2, horizons_ns)
        moved_bps[excluded] = np.nan
        label = _places(rows["label"])
        models, model_id = symbol_ids(rows["model"])
        is_behind = source_ns < _learnt_ns(source_ns, label, learnt_ns)
        return Events(
            seq=seq,
            ts_ns=ts_ns,
            source_ns=source_ns,
            elapsed_ns=np.append(first_elapsed_ns, steps_ns).cumsum(),
            fresh=fresh,
            day=market.calendar(source_ns)[0] if self.policy.markets else source_ns // DAY_NS,
            bid=bid,
            ask=ask,
            levels=levels,
            model=np.array(models, object)[model_id],
            probabilities=_floats(rows, self._probabilities),
            calls=np.stack([_places(rows[name]) for name in ("direction", *FORECASTERS[1:])]).T,
            label=label,
            label_bps=rows["move_bps"].to_numpy(),
            expected_bps=_floats(rows, [horizon.field for horizon in self.horizons]),
            sigma_bps=_floats(rows, self._sigmas),
            moved_bps=moved_bps,
            excluded=excluded,
            quality=quality,
            scored=pc.fill_null(rows["scored"], False).to_numpy() & ~excluded & ~is_behind,
            final=np.append(steps_ns > 0, True),
        )


def joined_outcomes(
    store: Store, symbol: str | None = None, start_ns: int | None = None, end_ns: int | None = None
) -> pa.Table:
    """The predictions from `start_ns` until before `end_ns`, by symbol and `seq`, with outcomes.

    That adds `label`, `move_bps`, `base`, `naive` and `scored`, and for each field
    `expected_bps_H` the realised `move_bps_H`. That is null unless the event is scored.
    """
    join = Join(store)
    stored = prediction_schema(join.spec)
    moves = {
        name: name.replace("expected", "move") for name in stored.names if "expected_bps" in name
    }
    schema = pa.schema(
        [
            *stored,
            *map(OUTCOMES.field, (*_LABELS, "scored")),
            *((name, pa.float32()) for name in moves.values()),
        ]
    )
    # An outcome needs the first event after its horizon, which comes within one pause.
    beyond_ns = join.reach_ns + int(join.policy.pause_minutes * MINUTE_NS) + 1
    until_ns = None if end_ns is None else min(end_ns + beyond_ns, AFTER_ALL_NS)

    def read(rows: SymbolRows) -> list[pa.Table]:
        return [as_table(chunk, rows.symbol) for chunk in join.chunks(rows)]

    def as_table(chunk: EventChunk, name: str) -> pa.Table:
        events = chunk.events
        columns: dict[str, Any] = dict.fromkeys(schema.names, pa.nulls(len(events)))
        columns |= zip(chunk.rows.column_names, chunk.rows.columns, strict=True)
        columns |= {"symbol": pa.repeat(name, len(events)), "scored": events.scored}
        for horizon, moved in zip(join.horizons, events.moved_bps.T, strict=True):
            columns[moves[horizon.field]] = pa.array(moved, mask=~events.scored | np.isnan(moved))
        table = pa.table(columns).select(schema.names).cast(schema)
        return table if end_ns is None else table.filter(events.ts_ns < end_ns)

    symbols = prediction_counts(store) if symbol is None else {symbol: 0}
    tables = for_each_symbol(symbols, read, start_ns=start_ns, end_ns=until_ns)
    return pa.concat_tables([schema.empty_table(), *chain.from_iterable(tables)])


def prediction_counts(store: Store, symbol: str | None = None) -> dict[str, int]:
    """The number of stored predictions of each symbol that has any, or only of the one given."""
    if symbol is None:
        return store.count_rows("predictions")
    count = sum(map(len, store.scan("predictions", symbol=symbol, columns=["seq"])))
    return {symbol: count} if count else {}


def no_predictions(store: Store, symbol: str) -> StreamerError:
    """The error for a symbol that the user named, and that the store knows nothing of."""
    return StreamerError(
        f"the store {store.location} has no predictions of a symbol called {symbol!r}"
    )


def _learnt_ns(
    source_ns: NDArray[np.int64], label: NDArray[np.int8], earlier_ns: int
) -> NDArray[np.int64]:
    """(events,) the latest time from which the symbol had learnt when each was served.

    An event behind that time, as in a backfill, was forecast with knowledge of its future.
    """
    labelled_ns = np.where(label == NO_LABEL, NO_TIME, source_ns)
    return np.maximum(np.maximum.accumulate(labelled_ns), earlier_ns)


def _coded(schema: pa.Schema, names: Sequence[str]) -> dict[str, pa.DataType]:
    """The types of these columns, with dictionaries in place of strings."""
    types = {name: schema.field(name).type for name in names}
    return {name: TEXT if kind == pa.string() else kind for name, kind in types.items()}


def _places(column: pa.ChunkedArray, names: Sequence[str] = CLASSES) -> NDArray[np.int8]:
    """(rows,) the place of each value among the names, or NO_LABEL for null."""
    coded = column.combine_chunks()
    places = pc.index_in(coded.dictionary, pa.array(names)).take(coded.indices)
    return np.asarray(places.fill_null(NO_LABEL).to_numpy(), np.int8)


def _floats(rows: pa.Table, names: Sequence[str]) -> NDArray[np.float32]:
    """(rows, names), with NaN for null, laid out column after column."""
    columns = np.array([rows[name].to_numpy() for name in names], np.float32)
    return columns.reshape(len(names), len(rows)).T
