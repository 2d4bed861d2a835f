"""Why a symbol has a flag, with the figure that decided it."""

from replay.market.checks import EXPLANATIONS
from streamer.daemon.views import PartitionView
from streamer.web.sentences import duration
from streamer.web.status import Flag, SymbolStatus


def ground(flag: Flag, status: SymbolStatus, view: PartitionView) -> str:
    """Give the sentence for one of the symbol's flags. Its status must be filled in already."""
    match flag:
        case "all_dropped":
            last = EXPLANATIONS[status.drop_reason or ""]
            return f"Every book has been dropped for a minute or more. Of the last, {last}."
        case "blocked":
            awaited = view.header.blocked.symbol if view.header.blocked else status.symbol
            return f"Its partition waits until other partitions have been read for {awaited}."
        case "late":
            delay = duration(status.delay_seconds or 0.0)
            return f"Its books arrive {delay} after their stamps, so its forecasts are that old."
        case "worse_than_base":
            return (
                f"On live outcomes {view.readings.why_worse(view.slot_of[status.symbol])}. "
                "One such loss is enough, even where R² or F1 is better."
            )
        case "adaptation_failed":
            return status.verdict.reason if status.verdict else ""
        case "clock_off":
            offset_ms = status.clock_offset_ms or 0.0
            side = "after" if offset_ms > 0 else "before"
            return f"Its books are stamped {abs(offset_ms):,.0f} ms {side} the trades behind them."
        case "trades_stopped":
            return f"It has had {status.trades:,} trades, but now only books come."
        case "signal_stopped":
            stopped = [name for name, state in status.signals.items() if state == "stopped"]
            return f"No more values come for {', '.join(stopped)}."
        case "pinned":
            return f"It keeps {status.model or 'its model'} until it is unpinned."
