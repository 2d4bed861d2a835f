"""What makes a book or a trade sound, and the reasons for which a row is not served."""

import numpy as np
from numpy.typing import NDArray

from replay.compiling import inlined
from replay.market.books import (
    ASK_PX,
    BID_PX,
    COLUMNS,
    DEPTH,
    NO_TIME,
    PLAIN_SIGNAL,
    REFERENCE_PRICE,
    TRADE_PRICE,
    TRADE_SIDE,
    TRADE_SIZE,
)

# What becomes of a row. From REJECTED on, the reason is a fault of the feed.
EXPLANATIONS = {
    "served": "it is an event, a trade or a signal",
    "held": "its time does not follow the book before, so it waits for the next to confirm it",
    "repeat": "it is the book before again, with the same time",
    "already_stored": "its time has been served before",
    "sampled_out": "the sampling leaves it out",
    "not_finite": "a price, a size or a signal is NaN or infinite",
    "bad_price": "a price is zero or negative",
    "negative_size": "a size is negative",
    "empty_side": "a side has no level",
    "unordered": "the levels are out of order",
    "crossed": "the best bid is above the best ask",
    "time_backwards": "its time is over a second behind, and the next book did not follow it",
    "time_jump": "its time is far from that of the books around it",
    "too_many_signals": "the symbol has eight signals of other names",
}
REASONS = tuple(EXPLANATIONS)
SERVED, HELD, REPEAT, ALREADY_STORED, SAMPLED_OUT = range(5)
NOT_FINITE, BAD_PRICE, NEGATIVE_SIZE, EMPTY_SIDE, UNORDERED, CROSSED = range(5, 11)
TIME_BACKWARDS, TIME_JUMP, TOO_MANY_SIGNALS = range(11, 14)
REJECTED = NOT_FINITE

JITTER_NS = 10**9  # a book that is at most so far behind the newest goes on with its run
LARGEST = 1e30  # of a price or size, so that sums and products cannot overflow
SMALLEST_PRICE = 1e-30
_COLUMNS = len(COLUMNS)

Book = NDArray[np.float64]  # (40,) in the order of COLUMNS


@inlined
def book_fault(book: Book, priced: bool) -> int:
    """The first fault of a book, or SERVED. A normalised book need only be finite."""
    if not priced:
        for column in range(_COLUMNS):
            if not abs(book[column]) <= LARGEST:
                return NOT_FINITE
        return SERVED
    for side in range(ASK_PX, BID_PX + 1, BID_PX - ASK_PX):
        fault = _side_fault(book, side)
        if fault:
            return fault
    return CROSSED if book[BID_PX] > book[ASK_PX] else SERVED


@inlined
def trade_fault(trade: NDArray[np.float64], ts_ns: int) -> int:
    """The first fault of a trade or a signal, or SERVED. It may be late: neither is reordered."""
    if ts_ns == NO_TIME:
        return TIME_JUMP
    if trade[TRADE_SIDE] < PLAIN_SIGNAL:
        return _level_fault(trade[TRADE_PRICE], trade[TRADE_SIZE])
    value, number, kind = trade[0], trade[1], trade[2]
    return signal_fault(value, kind) or (TOO_MANY_SIGNALS if number < 0 else SERVED)


@inlined
def signal_fault(value: float, kind: float) -> int:
    if not abs(value) <= LARGEST:
        return NOT_FINITE
    return BAD_PRICE if kind == REFERENCE_PRICE and value < SMALLEST_PRICE else SERVED


@inlined
def same_book(one: Book, other: Book) -> bool:
    for column in range(_COLUMNS):
        both_absent = np.isnan(one[column]) and np.isnan(other[column])
        if one[column] != other[column] and not both_absent:
            return False
    return True


@inlined
def copy_book(target: Book, source: Book) -> None:
    for column in range(_COLUMNS):
        target[column] = source[column]


@inlined
def follows(earlier_ns: int, later_ns: int, most_ns: int) -> bool:
    """True if the second time is neither before the first nor more than `most_ns` after it."""
    # The first test is needed because the difference of two wild times may overflow.
    return later_ns >= earlier_ns and 0 <= later_ns - earlier_ns <= most_ns


@inlined
def _side_fault(book: Book, side: int) -> int:
    """Prices lead away from the mid, and no level follows an absent one."""
    sign = 1.0 if side == ASK_PX else -1.0
    before = -np.inf
    has_ended = False
    for level in range(DEPTH):
        price = book[4 * level + side]
        size = book[4 * level + side + 1]
        fault = _level_fault(price, size)
        if not fault:
            if has_ended or sign * price < before:
                return UNORDERED
            before = sign * price
        elif np.isnan(price) and np.isnan(size):
            has_ended = True
        else:
            return fault
    return EMPTY_SIDE if before == -np.inf else SERVED


@inlined
def _level_fault(price: float, size: float) -> int:
    if SMALLEST_PRICE <= price <= LARGEST and 0 <= size <= LARGEST:
        return SERVED
    if not (abs(price) <= LARGEST and abs(size) <= LARGEST):
        return NOT_FINITE
    return NEGATIVE_SIZE if size < 0 else BAD_PRICE
