"""Limits on what HTTP connections may take from the serving process.

Each connection takes a file descriptor, and a daemon that has none left cannot commit. Each
request's body is held in memory until it is answered.
"""

import asyncio
from collections.abc import Iterable
from typing import cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from streamer import clock
from streamer.web.access import MOST_MODEL_BYTES

MOST_CONNECTIONS = 256
MOST_HELD_BYTES = 2 * MOST_MODEL_BYTES  # of all unanswered requests together
BACKLOG = 128  # asyncio accepts this many at once, before any is counted


class LimitedConnection(H11Protocol):
    """A connection that, past a limit, closes the one that has been silent longest.

    Refusing the newcomer instead would let idle or stalled clients shut out a health check or an
    operator's upload.
    """

    heard_at = 0.0
    held_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = clock.monotonic()
        connections = self._open_connections()
        if len(connections) > MOST_CONNECTIONS:
            _close_most_silent(connections)

    def data_received(self, data: bytes) -> None:
        self.heard_at = clock.monotonic()
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            return
        self.held_bytes += len(data)
        connections = self._open_connections()
        if sum(each.held_bytes for each in connections) > MOST_HELD_BYTES:
            uploading = [each for each in connections if each.held_bytes and each.cycle.more_body]
            _close_most_silent(uploading or [self])

    def on_response_complete(self) -> None:
        self.held_bytes = 0
        super().on_response_complete()

    def _open_connections(self) -> list["LimitedConnection"]:
        connections = cast(set[LimitedConnection], self.connections)
        return [each for each in connections if not each.transport.is_closing()]


def _close_most_silent(connections: Iterable[LimitedConnection]) -> None:
    min(connections, key=lambda each: each.heard_at).transport.abort()
