"""Keeps a process within `max_symbols`, without letting junk lock real symbols out."""

from collections.abc import Collection, Sequence

from streamer.daemon.symbol_table import SymbolTable
from streamer.settings.daemon import DaemonSettings

_FLOOD = 20  # with more symbols than this that never filled a window, they give way at once
_REMEMBERED = 100_000  # evicted names


class Capacity:
    """Makes room for new symbols by evicting those that have never filled a window.

    A name that comes back after its eviction is probably real. It then stays until it falls silent,
    or else a feed with more symbols than fit would never fill any window. Dormant symbols keep
    their state but take no room.
    """

    def __init__(self, settings: DaemonSettings) -> None:
        self._settings = settings
        self._evicted: dict[str, None] = {}  # oldest first

    def make_room(
        self,
        symbol_tables: Sequence[SymbolTable],
        wanted: int,
        spared: Collection[str],
        now_ns: int,
    ) -> int:
        """Evict as many symbols as it takes, but none of `spared`. Return how many new ones fit."""
        most = self._settings.max_symbols
        if sum(len(table.served) for table in symbol_tables) + wanted <= most:
            return wanted
        dormant_seconds = 3600 * self._settings.dormant_hours
        room = most - sum(table.count_awake(dormant_seconds) for table in symbol_tables)
        unfilled = sorted(
            (arrived_ns, name, number)
            for number, table in enumerate(symbol_tables)
            for name, arrived_ns in table.unfilled().items()
        )
        silent_ns = now_ns - self._settings.silent_seconds * 1e9
        is_flood = len(unfilled) > _FLOOD
        victims = [
            (name, number)
            for arrived_ns, name, number in unfilled
            if name not in spared
            and (arrived_ns <= silent_ns or (is_flood and name not in self._evicted))
        ][: max(wanted - room, 0)]
        for number, table in enumerate(symbol_tables):
            table.evict([name for name, owner in victims if owner == number], now_ns)
        self._evicted.update((name, None) for name, _ in victims)
        if len(self._evicted) > 2 * _REMEMBERED:
            self._evicted = dict.fromkeys(list(self._evicted)[-_REMEMBERED:])
        return max(min(wanted, room + len(victims)), 0)
