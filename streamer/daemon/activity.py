"""When each symbol was last heard, whether its books are late or dropped, and where days end."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from replay.market.hours import Market, calendars, market_of
from streamer.engine import Engine, Readings
from streamer.store.state import ACTIVITY

_ALL_DROPPED_SECONDS = 60  # a symbol is flagged once all its books have been dropped for so long
_DROPS_ENDED_SECONDS = 300  # and is merely silent once none has come for so long
_LATE_SECONDS = 5.0  # a book that arrives so long after its stamp is late
_LATE_READINGS = 10  # a symbol is flagged once so many in a row were late, at most one a second


class Activity:
    """Measures how long each symbol has been quiet, without touching the quiet ones.

    Each market has a counter of the seconds for which it was open while the partition was up to
    date. A symbol notes its market's counter whenever it is heard, and has been quiet for the
    difference.
    """

    def __init__(self, engine: Engine, listened_seconds: Mapping[int, float]) -> None:
        self.listened_seconds = dict(listened_seconds)
        self.table = engine.declare("activity", ACTIVITY)
        self._engine = engine
        self._markets: Sequence[Market] = ()

    def follow(self, markets: Sequence[Market]) -> None:
        if markets != self._markets:
            self._markets = markets
            self.assign_markets([symbol for symbol in self._engine.symbols if symbol])

    def assign_markets(self, symbols: Sequence[str], restart: bool = False) -> None:
        """Look up the symbols' markets. One whose market has changed counts as just heard."""
        for symbol in symbols:
            market = market_of(symbol, self._markets)
            number = self._markets.index(market) + 1 if market in self._markets else 0
            row = self.table.rows[self._engine.slot_of[symbol]]
            if restart or row["market"] != number:
                row["market"] = number
                row["listened_seconds"] = self.listened_seconds.get(number, 0.0)
                row["drop_reason"] = 0

    def note_arrivals(self, slots: NDArray[np.int32], now_ns: int) -> None:
        """These symbols have had a row, whatever becomes of it."""
        rows = self.table.allocated
        rows["arrived_ns"][slots] = now_ns
        rows["has_arrived"][slots] = True

    def take_arrivals(self) -> list[int]:
        """The slots that have had a row since the last call, which a commit must write."""
        slots = np.flatnonzero(self.table.rows["has_arrived"])
        self.table.rows["has_arrived"] = False
        self._note_heard()
        self._note_days(slots)
        return list(slots.tolist())

    def listen(self, now_ns: int, seconds: float) -> None:
        """Count the last `seconds`, in which the partition was up to date."""
        for number, market in enumerate((Market(), *self._markets)):
            _, is_open = market.calendar(np.array([now_ns]))
            before = self.listened_seconds.get(number, 0.0)
            self.listened_seconds[number] = before + seconds * bool(is_open[0])
        self._note_heard()

    def measure_delays(self) -> None:
        """Note how long after its stamp each symbol's newest event arrived, if it has a new one."""
        readings = self._engine.readings()
        rows = self.table.rows
        is_new = readings.is_predicting & (rows["timed_seq"] != readings.next_seq)
        delays = (rows["arrived_ns"][is_new] - readings.predicted_ns[is_new]) / 1e9
        # Under a sampling clock, an event is up to a period older than the book that brought it.
        is_late = delays > _LATE_SECONDS + self._engine.sequencer.sampling.clock_ns / 1e9
        rows["late_readings"][is_new] = np.where(is_late, rows["late_readings"][is_new] + 1, 0)
        rows["delay_seconds"][is_new] = delays
        rows["timed_seq"][is_new] = readings.next_seq[is_new]

    def quiet_seconds(self) -> NDArray[np.float64]:
        """(slots,) the seconds of trading hours for which each symbol has not been heard."""
        return quiet_seconds(self.table.rows, self._engine.readings(), self.listened_seconds)

    def _note_heard(self) -> None:
        """Note which symbols have had a book since the last call, and which only dropped ones."""
        readings = self._engine.readings()
        admission = self._engine.sequencer.admission.rows
        rows = self.table.rows
        now = _counters(rows["market"], self.listened_seconds)

        has_dropped = rows["dropped"] != admission["dropped"]
        np.copyto(rows["first_drop_seconds"], now, where=rows["drop_reason"] == 0)
        np.copyto(rows["last_drop_seconds"], now, where=has_dropped)
        np.copyto(rows["drop_reason"], admission["drop_reason"], where=has_dropped)
        rows["dropped"] = admission["dropped"]

        is_heard = _is_heard(rows, readings)
        np.copyto(rows["listened_seconds"], now, where=is_heard)
        rows["drop_reason"][is_heard] = 0
        rows["heard_seq"] = readings.next_seq
        rows["heard_ns"] = readings.last_ns

    def _note_days(self, slots: NDArray[np.intp]) -> None:
        """Note how far these symbols' days have come.

        A day that passes unseen between two calls only makes expiry keep more of the journal.
        """
        readings = self._engine.readings()
        rows = self.table.rows
        day, is_open = calendars(self._markets, readings.symbols, slots, readings.last_ns[slots])
        begun = slots[is_open & (day != rows["day"][slots])]
        trading = slots[is_open]
        rows["day_ends"][begun] = np.roll(rows["day_ends"][begun], -1, axis=1)
        rows["day_ends"][trading, -1] = readings.next_seq[trading]
        rows["day"][trading] = day[is_open]


def quiet_seconds(
    rows: NDArray[np.void], readings: Readings, listened_seconds: Mapping[int, float]
) -> NDArray[np.float64]:
    """(symbols,) how long each has been quiet, from its ACTIVITY, live or stored."""
    since = _counters(rows["market"], listened_seconds) - rows["listened_seconds"]
    return np.where(_is_heard(rows, readings), 0.0, since)


def drop_reasons(
    rows: NDArray[np.void], listened_seconds: Mapping[int, float]
) -> NDArray[np.int64]:
    """(symbols,) the reason for which all its books are being dropped, or else 0."""
    has_lasted = rows["last_drop_seconds"] - rows["first_drop_seconds"] >= _ALL_DROPPED_SECONDS
    ended_seconds = _counters(rows["market"], listened_seconds) - rows["last_drop_seconds"]
    return np.where(has_lasted & (ended_seconds < _DROPS_ENDED_SECONDS), rows["drop_reason"], 0)


def is_steadily_late(rows: NDArray[np.void]) -> NDArray[np.bool_]:
    """(symbols,) whether its books keep arriving long after their stamps, without a backlog."""
    return np.asarray(rows["late_readings"] >= _LATE_READINGS)


def _is_heard(rows: NDArray[np.void], readings: Readings) -> NDArray[np.bool_]:
    has_event = rows["heard_seq"] != readings.next_seq
    return np.asarray(has_event | (rows["heard_ns"] != readings.last_ns))


def _counters(
    markets: NDArray[np.int64], listened_seconds: Mapping[int, float]
) -> NDArray[np.float64]:
    numbers = range(int(markets.max(initial=0)) + 1)
    return np.array([listened_seconds.get(number, 0.0) for number in numbers])[markets]
