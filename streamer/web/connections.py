"""A limit on HTTP connections. Each takes a file descriptor, and a daemon that has none left cannot commit."""

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 256
BACKLOG = 128  # asyncio accepts this many at once, before any is counted


class Connection(H11Protocol):
    """Past the limit the one that has been silent longest goes, so that idle ones cannot shut out a health check."""

    heard_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = time.monotonic()
        open_ones: list[Any] = [
            each for each in self.connections if not each.transport.is_closing()
        ]
        if len(open_ones) > MOST_CONNECTIONS:
            min(open_ones, key=lambda each: each.heard_at).transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)
