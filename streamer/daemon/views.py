"""A partition as the status, the triggers of adaptation and other partitions see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model
from streamer.daemon import activity
from streamer.engine import Readings
from streamer.engine.states import empty_tables
from streamer.store.snapshots import StoredPartition
from streamer.store.state import ACTIVITY, PartitionHeader, SymbolRecord
from streamer.store.tables import Placements


@dataclass(frozen=True)
class PartitionView:
    """A copy of what a partition knows of the symbols that live on it, safe in any thread."""

    header: PartitionHeader
    is_own: bool  # this process serves it, so the view is current
    records: Mapping[str, SymbolRecord]
    readings: Readings
    activity: NDArray[np.void]  # (slots,) ACTIVITY

    @cached_property
    def slot_of(self) -> dict[str, int]:
        return {symbol: slot for slot, symbol in enumerate(self.readings.symbols)}

    @cached_property
    def quiet_seconds(self) -> NDArray[np.float64]:
        """(slots,) the seconds of trading hours since each symbol's last book."""
        return activity.quiet_seconds(self.activity, self.readings, self.header.listened_seconds)

    @cached_property
    def drop_reasons(self) -> NDArray[np.int64]:
        """(slots,) why all of a symbol's books have been dropped for a minute, or else 0."""
        return activity.drop_reasons(self.activity, self.header.listened_seconds)


def stored_view(
    partition: str, stored: StoredPartition, placements: Placements, base: Model
) -> PartitionView:
    """The view of a partition that this process does not serve, as of its last commit."""
    if stored.symbols is None:
        no_symbols = Readings.of((), base.spec, empty_tables(0, base.spec))
        return PartitionView(stored.header, False, {}, no_symbols, np.zeros(0, ACTIVITY))
    records = {
        record.name: record
        for record in stored.symbols.records
        if not record.forgotten and placements.get(record.name, ("",))[-1] == partition
    }
    readings = stored.symbols.states.readings()
    return PartitionView(stored.header, False, records, readings, stored.symbols.activity())
