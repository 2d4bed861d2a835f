"""Everything that changes a partition, apart from serving a batch. See `Partition.apply`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from adapters.model import Model
from replay.market.books import Books
from streamer.daemon.state import Attempts, Symbols
from streamer.engine import Prepared
from streamer.store.policy import Policy
from streamer.store.requests import Request, Verdict


@dataclass(frozen=True)
class Answer:
    """The verdict on one symbol, and what follows from it."""

    verdict: Verdict
    model: str | None = None  # the id of the model that is to serve, if that changes
    adapter: Prepared | None = None  # its weights, unless it is the base
    attempts: Attempts | None = None
    also: Sequence[Request] = ()  # other requests that asked the same


@dataclass(frozen=True)
class Answers:
    """Verdicts, to be committed together. With none, the partition just commits what it has."""

    answers: Sequence[Answer] = ()


@dataclass(frozen=True)
class NewBase:
    """Every symbol starts afresh on this base."""

    base: Model


@dataclass(frozen=True)
class Departure:
    """These symbols have moved to another partition."""

    symbols: Sequence[str]


@dataclass(frozen=True)
class Arrival:
    """Symbols whose rows have been waiting now live here."""

    names: Sequence[str]
    symbols: Symbols | None  # what they bring; a new symbol brings nothing
    adapters: Mapping[str, Prepared]  # by model id
    came_from: str | None
    source_state: bytes = b""  # of that partition, with the books that updates apply to
    undecided: Books = field(default_factory=Books.empty)  # its rows that may be repeats


@dataclass(frozen=True)
class Refusal:
    """The symbol stays where it is, so some of its waiting rows are rejected.

    The others may belong to a later move, and wait anew.
    """

    symbol: str
    lives_on: str
    first_rows: int  # so many are rejected,
    before_ns: int  # and all before this time


@dataclass(frozen=True)
class ScheduleServed:
    """Every firing up to this time has been turned into a request."""

    until_ns: int


@dataclass(frozen=True)
class Review:
    """Time has passed, and the operator's policy may have changed."""

    policy: Policy
    seconds: float


@dataclass(frozen=True)
class Lag:
    """How many messages the source has yet to read, if it knows."""

    messages: int | None


# These count only once they are committed, so a commit follows each at once.
Committed = Answers | NewBase | Departure
Decision = Committed | Arrival | Refusal | ScheduleServed | Review | Lag
