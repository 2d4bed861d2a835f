"""The reasons for which a message is rejected, and the limits that it must keep to."""

from typing import NamedTuple

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_DEPTH = 50_000  # levels a side in one message
MAX_SYMBOL_LENGTH = 128
MAX_ARROW_ROWS = 2**17
MAX_ARROW_SYMBOLS = 10_000
MAX_ARROW_PARTS = 64  # record batches and dictionaries in one stream
MAX_ARROW_BYTES = 64 * 2**20  # after decompression

REASONS = (
    "tombstone",
    "too_large",
    "bad_json",
    "bad_field",
    "not_finite",
    "bad_time",
    "bad_symbol",
    "too_deep",
    "bad_arrow",
    "too_many_symbols",
    "no_snapshot",
    "sequence_gap",
    "stale_update",
    "second_channel",
)


class BadMessage(NamedTuple):
    """A message that gave neither a book nor a trade."""

    index: int  # type: ignore[assignment]  # of the message in its call; hides the tuple's method
    reason: str  # one of REASONS
    detail: str


class Refused(Exception):
    """Ends the decoding of one message, and becomes its BadMessage."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.detail = detail


def checked_symbol(symbol: str) -> str:
    if not (symbol.strip() and len(symbol) <= MAX_SYMBOL_LENGTH and symbol.isprintable()):
        raise Refused(
            "bad_symbol", f"{symbol[:40]!r} is not 1 to {MAX_SYMBOL_LENGTH} printable characters"
        )
    return symbol
