"""The paper's long-only rule (section 4.5): buy on "up", and sell on the next "down"."""

import numpy as np
from numpy.typing import NDArray

from adapters.spec import DOWN, UP

Prices = NDArray[np.float64]
# (trades,) the event of each exit, and the trade's return
Returns = tuple[NDArray[np.intp], NDArray[np.float64]]


class Trader:
    """One symbol's trades, at the ask and the bid. They do not depend on how its events are cut.

    A call is acted on `delay` events later, at that event's quote, and is lost if the event has no
    positive quote. The fee is paid on both the entry and the exit.
    """

    def __init__(self, delay: int = 0, fee_bps: float = 0.0) -> None:
        self._fee = fee_bps / 1e4
        self._under_way = np.full(delay, -1, np.int8)
        self._entry = np.empty(0)  # the price of the share that is held, if one is

    def trade(self, call: NDArray[np.int8], bid: Prices, ask: Prices) -> Returns:
        """The trades that end among these events. `call` is a class, or -1 for none.

        A share that is still held at their end makes no trade until a later call sells it.
        """
        calls = np.concatenate([self._under_way, call])
        arrived = calls[: len(call)]
        self._under_way = calls[len(call) :].copy()  # a view would keep the whole chunk alive
        orders = np.flatnonzero(((arrived == UP) | (arrived == DOWN)) & (bid > 0) & (ask > 0))
        change = np.diff((arrived[orders] == UP).astype(np.int8), prepend=len(self._entry))
        exits = orders[change < 0]
        entries = np.concatenate([self._entry, ask[orders[change > 0]]])
        self._entry = entries[len(exits) :].copy()
        paid = entries[: len(exits)] * (1 + self._fee)
        return exits, bid[exits] * (1 - self._fee) / paid - 1  # Eq. 26
