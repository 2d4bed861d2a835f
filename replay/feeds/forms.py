"""How one kind of an exchange's message is described, and how a description is applied."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Annotated, Any, NamedTuple

import msgspec

from replay.market.books import NO_TIME, UNKNOWN_SIDE
from replay.market.messages import TRADE, WHOLE

# The fields of an object under one of these keys count as the message's own.
_ENVELOPES = ("message", "msg", "raw", "arg", "data")

Fields = dict[str, Any]
# Where a value lies: a key, a path such as "book.bid", alternatives such as "E|T", or a function.
Place = str | Callable[[Fields], Any]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Level(msgspec.Struct, array_like=True, gc=False):
    """A level as JSON writes it. Further items, such as a count of orders, are skipped."""

    price: float
    size: float


class Message(msgspec.Struct, gc=False):
    """A whole book, a snapshot, an update or a trade, in our own terms."""

    symbol: str | None = None
    ts: int | float | str | None = None  # as the exchange wrote it
    type: int = WHOLE  # one of the kinds in `replay.market.messages`
    bids: list[Level] = []
    asks: list[Level] = []
    sequence: Int64 | None = None
    previous: Int64 | None = None  # the `sequence` that an update follows
    recorded_ns: int = NO_TIME
    after_loss: bool = False
    price: float = 0
    size: float = 0
    side: float = UNKNOWN_SIDE
    signal: bytes = b""  # the name of one, which rides as a trade
    venue: str = ""
    channel: str | None = None  # tells apart two streams of one symbol, such as two depths


class Choice(NamedTuple):
    """A value that depends on a field. None among the meanings stands for a missing field."""

    key: str
    meanings: Mapping[Any, Any]

    def __call__(self, fields: Fields) -> Any:
        try:
            return self.meanings[fields.get(self.key)]
        except (KeyError, TypeError):
            raise ValueError(f"`{self.key}` is {str(fields.get(self.key))[:40]!r}") from None


@dataclass(frozen=True)
class Form:
    """One kind of message. It has `bids` and `asks`, or a trade's `side`."""

    venue: str
    mark: bytes  # text that every such message holds, so that others need no parsing
    when: Mapping[str, str]  # the pattern that each of these fields fits; a missing one is ""
    symbol: Place
    ts: Place
    type: int | Choice = WHOLE
    each: Sequence[str] = ()  # lists, one within another, whose every item is a message
    bids: Place = "bids"
    asks: Place = "asks"
    level: tuple[str, str] | None = None  # the keys of price and size, if levels are objects
    sequence: Place | None = None
    previous: Place | None = None
    price: Place = "price"
    size: Place = "size"
    side: Choice | None = None  # of the aggressor
    channel: Place | None = None

    def messages(self, fields: Fields) -> list[Message]:
        """The messages in these fields, or none if they have another form. ValueError if broken."""
        if not self.each:
            message = self._message(fields)
            return [] if message is None else [message]
        items = [fields]
        for key in self.each:
            items = [inner for item in items for inner in _items(item, key)]
        return list(filter(None, map(self._message, items)))

    @cached_property
    def _getters(self) -> list[tuple[str, Callable[[Fields], Any]]]:
        """Each of Message's fields that such a message gives, with the function that finds it."""
        names = ["symbol", "ts", "type", "sequence", "previous", "channel"]
        names += ["price", "size", "side"] if self.side else ["bids", "asks"]
        places = ((name, getattr(self, name)) for name in names)
        return [(name, _getter(at)) for name, at in places if callable(at) or type(at) is str]

    @cached_property
    def _patterns(self) -> list[tuple[str, Callable[[str], object]]]:
        return [(key, re.compile(pattern).fullmatch) for key, pattern in self.when.items()]

    def _message(self, fields: Fields) -> Message | None:
        for key, fullmatch in self._patterns:
            if not fullmatch(str(fields.get(key, ""))):
                return None
        values: Fields = {"venue": self.venue, "type": TRADE if self.side else self.type}
        try:
            for name, getter in self._getters:
                values[name] = getter(fields)
            if self.side:
                if values["price"] is None or values["size"] is None:
                    raise ValueError(f"the trade has no `{self.price}` or no `{self.size}`")
            elif values["bids"] is None and values["asks"] is None:
                return None
            else:
                values["bids"] = self._pairs(values["bids"])
                values["asks"] = self._pairs(values["asks"])
        except (LookupError, TypeError, AttributeError) as error:
            which = f"`{error.args[0]}`" if isinstance(error, KeyError) else "a field"
            raise ValueError(f"{which} is missing, unknown or of the wrong type") from None
        return msgspec.convert(values, Message, strict=False)

    def _pairs(self, levels: Any) -> Any:
        if isinstance(levels, dict):
            return list(levels.items())
        if self.level and levels:
            price, size = self.level
            return [(level[price], level[size]) for level in levels]
        return levels or ()


def parse(forms: Iterable[Form], value: bytes) -> list[Message]:
    """The messages in one JSON text, by the first form that fits. Raises ValueError if broken."""
    fields = None
    for form in forms:
        if value.find(form.mark) >= 0:  # quicker than `in`, which first tries the mark as a number
            fields = _unwrapped(value) if fields is None else fields
            if messages := form.messages(fields):
                return messages
    return []


def _unwrapped(value: bytes) -> Fields:
    try:
        fields = msgspec.json.decode(value)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        return {}
    for key in _ENVELOPES:
        if key in fields and isinstance(fields[key], dict):
            fields.update(fields.pop(key))
    return fields


def _items(fields: Fields, key: str) -> list[Fields]:
    """Each object in the list under `key`, joined with the outer fields; or those, if no list."""
    items = fields.get(key)
    if not isinstance(items, list):
        return [fields]
    return [fields | item for item in items if isinstance(item, dict)]


def _getter(place: Place) -> Callable[[Fields], Any]:
    if callable(place):
        return place
    if place.isidentifier():
        return methodcaller("get", place)
    paths = [
        [int(step) if step.isdigit() else step for step in path.split(".")]
        for path in place.split("|")
    ]

    def first_given(fields: Fields) -> Any:
        for path in paths:
            value: Any = fields
            try:
                for step in path:
                    value = value[step]
            except (LookupError, TypeError):
                continue
            if value is not None:
                return value
        return None

    return first_given
