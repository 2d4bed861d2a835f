"""What the background thread decides about a symbol. `Daemon.decide` has it carried out."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamer.engine import Prepared
from streamer.store.requests import Request, Verdict
from streamer.store.state import Attempts


@dataclass(frozen=True)
class Answer:
    """The verdict on one symbol, and what follows from it."""

    verdict: Verdict
    model: str | None = None  # the id of the model that is to serve, if that changes
    adapter: Prepared | None = None  # its weights, unless it is the base
    attempts: Attempts | None = None
    also: Sequence[Request] = ()  # other requests that asked the same


@dataclass(frozen=True)
class Refusal:
    """The symbol stays where it is, so some of its rows are rejected. Any others wait anew."""

    symbol: str
    lives_on: str
    before_ns: int  # rows that took place before this time are rejected,
    until_ms: int = -1  # and those that Kafka received until this one
    is_lease: bool = False  # `until_ms` lies ahead, because such rows keep coming
    made_ms: int = 0
    rows_before: int = 0  # how many had been rejected by then
