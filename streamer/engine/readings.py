"""What can be read off the symbols' state, for status, metrics and the triggers of adaptation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from adapters import context, scores, signals, width
from adapters.conditions import QUALITIES
from adapters.numerics import Floats
from adapters.serving import clock_offset, windows
from adapters.serving.scoreboard import BASE, SERVED
from adapters.serving.watch import RECENT_BLOCKS
from adapters.spec import CLASSES, Spec
from streamer.engine.records import move_fields, prediction_type

Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]

# The fields that readings need, by table. The bulk of the state is not among them.
_NEEDED = {
    "admission": ("last_ns",),
    "numbering": ("next_seq",),
    "signal_names": ("names",),
    "models": ("serving", "earlier"),
    "window": ("moments",),
    "scoreboard": ("scored", "recent_labels", "delay_ns", "confusion", "loss"),
    "move_scores": ("recent", "block", "width_recent", "width_block", "matured"),
    "watch": ("shortfall", "fall", "block_events"),
    "context": ("trade_flow",),
    "clock_offset": ("trades", "pairs", "lags_ms"),
    "latest": (
        *("ts_ns", "seq", "bid", "ask", "forecasts", "sigmas", "call", "quality"),
        *("is_set", "is_current", "was_ever_set", "signal_states"),
    ),
}


@dataclass(frozen=True, eq=False)
class Readings:
    """Figures by slot, each worked out when it is first read.

    Recent scores cover about the last 20 blocks of labels or 50 of moves, and only what the model
    that serves now has forecast. A last axis of two is for the served model and for the base.

    Scores of moves are unknown until their first block has ended. Within one horizon, even a
    thousand events share nearly the same outcome, so a count of events would not do.
    """

    symbols: Sequence[str]  # "" for a free slot
    spec: Spec
    _fields: Mapping[str, Mapping[str, NDArray[Any]]]

    @classmethod
    def of(cls, symbols: Sequence[str], spec: Spec, tables: Mapping[str, NDArray[Any]]) -> Self:
        """A view of the tables, which changes as they do."""
        fields = {
            table: {name: tables[table][name] for name in names} for table, names in _NEEDED.items()
        }
        return cls(symbols, spec, fields)

    def copy(self, slots: Sequence[int] | None = None) -> Self:
        """Readings that stay as they are while the engine goes on: of all slots, or of these."""
        rows = np.arange(len(self.symbols)) if slots is None else np.array(slots, np.intp)
        fields = {
            table: {name: field[rows] for name, field in fields.items()}
            for table, fields in self._fields.items()
        }
        symbols = self.symbols if slots is None else [self.symbols[slot] for slot in slots]
        return replace(self, symbols=tuple(symbols), _fields=fields)

    @property
    def next_seq(self) -> Counts:
        return self._fields["numbering"]["next_seq"]

    @property
    def last_ns(self) -> Counts:
        """When the last accepted book took place."""
        return self._fields["admission"]["last_ns"]

    @property
    def predicted_ns(self) -> Counts:
        """The `ts` of the latest prediction. Unlike `last_ns`, it is the new stamp if restamped."""
        return self._fields["latest"]["ts_ns"]

    @property
    def is_predicting(self) -> Flags:
        """True if the last event had a full window."""
        return self._fields["latest"]["is_set"]

    @property
    def has_filled(self) -> Flags:
        """True if the symbol has ever had a full window."""
        return self._fields["latest"]["was_ever_set"]

    @cached_property
    def input_drift(self) -> NDArray[np.float32]:
        return windows.input_drift(self._fields["window"]["moments"])

    @property
    def scored(self) -> Counts:
        """The labels that have been scored, ever."""
        return self._fields["scoreboard"]["scored"]

    @property
    def recent_labels(self) -> Counts:
        """The labels that have been scored since the recent scores began."""
        return self._fields["scoreboard"]["recent_labels"]

    @property
    def label_delay_ns(self) -> Floats:
        """The running mean time from a prediction to its label."""
        return self._fields["scoreboard"]["delay_ns"]

    @property
    def confusion(self) -> Floats:
        """(slots, forecaster, label, call) recent counts, faded."""
        return self._fields["scoreboard"]["confusion"]

    @cached_property
    def log_loss(self) -> Floats:
        """(slots, 2) the recent mean; NaN without labels."""
        labels = self.confusion[:, SERVED].sum(axis=(1, 2))
        weight = np.where(labels > 0, labels, np.nan)
        return np.asarray(self._fields["scoreboard"]["loss"] / weight[:, None])

    @property
    def horizons(self) -> list[str]:
        return [horizon.name for horizon in self.spec.horizons]

    @property
    def r2(self) -> Floats:
        """(slots, horizons, 2) against a forecast of no move, as a share; NaN while unknown."""
        return self._move_scores[0, ...]

    @property
    def correlation(self) -> Floats:
        return self._move_scores[1, ...]

    @property
    def slope(self) -> Floats:
        """(slots, horizons, 2) of outcomes on forecasts. It is 1 where they are honest in size."""
        return self._move_scores[2, ...]

    @property
    def error_sigmas(self) -> Floats:
        """(slots, horizons) the root mean square of error / sigma. It is 1 for honest widths."""
        return self._width_scores[0, ...]

    @property
    def width_gain(self) -> Floats:
        """(slots, horizons) the nats by which the widths foresee moves better than a constant."""
        return self._width_scores[1, ...]

    @property
    def trades(self) -> Counts:
        """The trades that have been taken, ever."""
        return self._fields["clock_offset"]["trades"]

    @cached_property
    def signal_stopped(self) -> Flags:
        return np.asarray((self._fields["latest"]["signal_states"] == signals.STOPPED).any(axis=1))

    def signal_states(self, slot: int) -> dict[str, str]:
        """The state of each of a symbol's signals, by its name."""
        names = self._fields["signal_names"]["names"][slot].tolist()
        states = self._fields["latest"]["signal_states"][slot].tolist()
        pairs = zip(names, states, strict=True)
        return {name.decode(): signals.STATES[state] for name, state in pairs if name}

    @cached_property
    def trades_stopped(self) -> Flags:
        return np.asarray(self._fields["context"]["trade_flow"] == context.STOPPED)

    @cached_property
    def clock_offset_ms(self) -> Floats:
        """By how much books are stamped later than the trades that cause them; NaN if unknown."""
        offset = self._fields["clock_offset"]
        return clock_offset.offsets_ms(offset["pairs"], offset["lags_ms"])

    @cached_property
    def clock_is_off(self) -> Flags:
        return np.abs(self.clock_offset_ms) > 0

    @cached_property
    def worse_than_base(self) -> Floats:
        """How far the served model clearly trails the base on its worst target, or else 0."""
        return np.asarray(self._fields["watch"]["shortfall"].max(axis=1))

    def why_worse(self, slot: int) -> str:
        """What a `worse_than_base` above 0 means, as a clause about the adapter."""
        shortfall = self._fields["watch"]["shortfall"][slot]
        if shortfall[0]:
            return f"the adapter's log-loss was {shortfall[0]:.4f} above the base's"
        horizon = self.horizons[shortfall[1:].argmax()]
        share = f"{shortfall.max():.1%} of their variance"
        return f"the adapter's squared error on moves over {horizon} was {share} above the base's"

    @cached_property
    def fall_in_skill(self) -> Floats:
        """How far the newest blocks clearly trail those before on any target, or else 0."""
        return np.asarray(self._fields["watch"]["fall"].max(axis=1))

    @cached_property
    def fall_events(self) -> Counts:
        """How many events those newest blocks hold; 0 where there is no fall."""
        watch = self._fields["watch"]
        events = RECENT_BLOCKS * watch["block_events"].round()
        shortest = events.min(axis=1, where=watch["fall"] > 0, initial=np.inf)
        return np.where(self.fall_in_skill > 0, shortest, 0).astype(np.int64)

    def latest(self, slots: Iterable[int]) -> list[Any]:
        """The prediction for each symbol's last event, as a `prediction_type`, or None."""
        rows = np.fromiter(slots, np.intp)
        latest = {name: field[rows] for name, field in self._fields["latest"].items()}
        models = self._fields["models"]
        model = np.where(latest["is_current"], models["serving"][rows], models["earlier"][rows])
        expected = latest["forecasts"][:, len(CLASSES) : self.spec.outputs]
        sigmas = latest["sigmas"][:, : len(self.spec.horizons)]
        moves = np.hstack([expected, np.where(sigmas > 0, sigmas, np.nan)])
        if not self.spec.horizons:
            moves = np.full((len(rows), len(move_fields(self.spec))), np.nan)
        columns = [
            np.array([self.symbols[slot] for slot in rows.tolist()], object),
            *(latest[name] for name in ("ts_ns", "seq", "bid", "ask")),
            *latest["forecasts"][:, : len(CLASSES)].T,
            np.take(CLASSES, latest["call"]),
            model.astype(str),
            *np.where(np.isnan(moves), None, moves.astype(object)).T,  # type: ignore[call-overload]
            np.take(QUALITIES, latest["quality"]),
        ]
        predictions = map(prediction_type(self.spec), *(column.tolist() for column in columns))
        pairs = zip(predictions, latest["is_set"].tolist(), strict=True)
        return [prediction if is_set else None for prediction, is_set in pairs]

    @cached_property
    def _move_scores(self) -> Floats:
        moves = self._fields["move_scores"]
        sums = moves["recent"] + moves["block"]
        # Where the base serves, nothing runs beside it.
        is_base = np.char.startswith(self._fields["models"]["serving"], b"base")
        sums[is_base, :, BASE] = sums[is_base, :, SERVED]
        figures = np.array(scores.move_scores(sums))
        figures[:, moves["matured"] == 0] = np.nan
        return figures

    @cached_property
    def _width_scores(self) -> Floats:
        moves = self._fields["move_scores"]
        sums = moves["width_recent"] + moves["width_block"]
        figures = np.array(scores.width_scores(sums))
        figures[:, moves["width_recent"][..., width.EVENTS] == 0] = np.nan
        return figures
