"""Two rules that only exchanges' messages need: the choice of a channel, and Coinbase's count."""

import msgspec

from replay.market.messages import NO_NUMBER

HEARTBEATS_ASKED, HEARTBEAT = 1, 2  # flags for what a counted message says
_SILENCE_NS = 60 * 10**9
_PROVING_COUNTS = 10


class Channel(msgspec.Struct, array_like=True, gc=False):
    """The channel that gives a symbol's books, or its trades.

    Two depths of one book would take turns as if the book kept changing, and single trades beside
    their sums would count twice. A live feed cannot look ahead, so the first channel to come gives
    the rows, until a richer one comes or it has been silent for a minute.
    """

    number: int
    richness: tuple[bool, int]  # whether it keeps a full book, and how many levels it showed
    last_ns: int

    def yields_to(self, other: "Channel") -> bool:
        return other.richness > self.richness or abs(other.last_ns - self.last_ns) > _SILENCE_NS


class ConnectionCount(msgspec.Struct, array_like=True):
    """Coinbase's `sequence_num`, which counts a connection's messages of all channels and symbols.

    A recorder may leave some out, and a partition may hold only some. So a skip means a loss only
    if the count has been whole from its start, with the heartbeats if any were asked for.
    """

    expected: int = NO_NUMBER
    expected_of_old: int = NO_NUMBER  # the connection before, which may run on beside this one
    is_whole: bool = False
    flags: int = 0

    def skips(self, count: int, flags: int) -> bool:
        """Whether messages were lost just before the one with this count."""
        expected, self.expected = self.expected, count + 1
        if count <= 1 and count != expected:
            self.expected_of_old, self.is_whole, self.flags = expected, True, 0
        self.flags |= flags
        if count in (0, 1, expected):
            return False
        is_ahead = _PROVING_COUNTS <= expected < count and count != self.expected_of_old
        self.is_whole &= is_ahead and self.flags != HEARTBEATS_ASKED
        return self.is_whole
