"""When each symbol was last heard, and where its days end in the journal."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from replay.market.hours import Market, calendars, market_of
from streamer.engine import Engine
from streamer.settings.daemon import MAX_DAYS

TABLE = "activity"
_ROW = np.dtype(
    [
        ("heard_seq", np.int64),  # its next `seq` when it was last heard
        ("heard_ns", np.int64),  # the time of its last book then
        ("market", np.int64),  # its place in the policy's markets, from 1; 0 if it has none
        ("listened_seconds", np.float64),  # what its market's counter showed then
        ("day", np.int64),
        ("day_ends", np.int64, MAX_DAYS + 2),  # the `seq` that each day reached, newest last
    ]
)


class Activity:
    """Measures how long each symbol has been quiet, without touching the quiet ones.

    Each market has a counter of the seconds for which it was open while the partition was up to
    date. A symbol notes its market's counter whenever it is heard, and has been quiet for the
    difference.
    """

    def __init__(self, engine: Engine, listened_seconds: Mapping[int, float]) -> None:
        self.listened_seconds = dict(listened_seconds)
        self._engine = engine
        self._table = engine.declare(TABLE, _ROW)
        self._markets: Sequence[Market] = ()

    def follow(self, markets: Sequence[Market]) -> None:
        if markets != self._markets:
            self._markets = markets
            self.assign_markets([symbol for symbol in self._engine.symbols if symbol])

    def assign_markets(self, symbols: Sequence[str], restart: bool = False) -> None:
        """Look up the symbols' markets. One whose market has changed counts as just heard."""
        rows = self._table.rows
        for symbol in symbols:
            market = market_of(symbol, self._markets)
            number = self._markets.index(market) + 1 if market in self._markets else 0
            row = rows[self._engine.slot_of[symbol]]
            if restart or row["market"] != number:
                row["market"] = number
                row["listened_seconds"] = self.listened_seconds.get(number, 0.0)

    def listen(self, now_ns: int, seconds: float) -> None:
        """Count the last `seconds`, in which the partition was up to date."""
        for number, market in enumerate((Market(), *self._markets)):
            _, is_open = market.calendar(np.array([now_ns]))
            before = self.listened_seconds.get(number, 0.0)
            self.listened_seconds[number] = before + seconds * bool(is_open[0])
        self.note_heard()

    def note_heard(self) -> None:
        """End the quiet of every symbol that has had a book since the last call."""
        readings = self._engine.readings()
        rows = self._table.rows[: len(readings.symbols)]
        heard = _is_heard(rows, readings.next_seq, readings.last_ns)
        rows["heard_seq"] = readings.next_seq
        rows["heard_ns"] = readings.last_ns
        rows["listened_seconds"][heard] = _counters(rows["market"][heard], self.listened_seconds)

    def quiet_seconds(self) -> NDArray[np.float64]:
        """(slots,) the seconds of trading hours for which each symbol has not been heard."""
        readings = self._engine.readings()
        rows = self._table.rows[: len(readings.symbols)]
        return quiet_seconds(rows, readings.next_seq, readings.last_ns, self.listened_seconds)

    def note_days(self, slots: NDArray[np.intp]) -> None:
        """Note how far these symbols' days have come.

        A day that passes unseen between two calls only makes `needed_from` reach further back.
        """
        readings = self._engine.readings()
        rows = self._table.rows
        day, is_open = calendars(self._markets, readings.symbols, slots, readings.last_ns[slots])
        begun = slots[is_open & (day != rows["day"][slots])]
        trading = slots[is_open]
        rows["day_ends"][begun] = np.roll(rows["day_ends"][begun], -1, axis=1)
        rows["day_ends"][trading, -1] = readings.next_seq[trading]
        rows["day"][trading] = day[is_open]

    def resume(
        self, quiet: NDArray[np.float64], day: NDArray[np.int64], day_ends: NDArray[np.int64]
    ) -> None:
        """Set what was counted for each slot by other means."""
        self.note_heard()
        rows = self._table.rows[: len(quiet)]
        rows["listened_seconds"] = -quiet
        rows["day"] = day
        rows["day_ends"] = day_ends


def quiet_seconds(
    rows: NDArray[np.void],
    next_seq: NDArray[np.int64],
    last_ns: NDArray[np.int64],
    listened_seconds: Mapping[int, float],
) -> NDArray[np.float64]:
    """(symbols,) how long each has been quiet, from its row of the table, live or stored."""
    since = _counters(rows["market"], listened_seconds) - rows["listened_seconds"]
    return np.where(_is_heard(rows, next_seq, last_ns), 0.0, since)


def lookback_of(adapt_days: int | None) -> tuple[int, int]:
    """The whole days that an adaptation reads, and the events for which it reads further days."""
    return (adapt_days, MIN_EVENTS) if adapt_days else (1, MAX_EVENTS)


def needed_from(day_ends: NDArray[np.int64], days: int, events: int) -> int:
    """A `seq` before which an adaptation with this lookback reads nothing that it needs."""
    latest_start = day_ends[-1] - events
    reached = day_ends[-1 - np.arange(days + 1, len(day_ends))]
    return int(next((seq for seq in reached if seq <= latest_start), max(latest_start, 0)))


def _is_heard(
    rows: NDArray[np.void], next_seq: NDArray[np.int64], last_ns: NDArray[np.int64]
) -> NDArray[np.bool_]:
    return np.asarray((rows["heard_seq"] != next_seq) | (rows["heard_ns"] != last_ns))


def _counters(
    markets: NDArray[np.int64], listened_seconds: Mapping[int, float]
) -> NDArray[np.float64]:
    numbers = range(int(markets.max(initial=0)) + 1)
    return np.array([listened_seconds.get(number, 0.0) for number in numbers])[markets]
