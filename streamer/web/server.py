"""The HTTP server, on a thread beside the serving loop."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from streamer.daemon.daemon import Daemon
from streamer.errors import StreamerError

log = structlog.get_logger(__name__)
Listener = socket.socket


def bind(listen: str) -> Listener:
    """Open the port. Call this before any long work, so that a busy port is known at once."""
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]  # the rest repeats the address
        raise StreamerError(f"cannot listen on {listen}: {cause}") from None


def address(listener: Listener) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(daemon: Daemon, listener: Listener) -> Iterator[None]:
    """Answer HTTP requests about the daemon while the block runs."""
    # These take a while to import, and an unpaced replay does not need them.
    import uvicorn

    from streamer.web.access import Access, is_loopback
    from streamer.web.api import application
    from streamer.web.connections import BACKLOG, LimitedConnection
    from streamer.web.observer import Observer

    token = daemon.settings.token
    on_loopback = is_loopback(listener.getsockname()[0])
    access = Access(on_loopback, token.get_secret_value() if token else None)
    config = uvicorn.Config(
        application(Observer(daemon), access),
        http=LimitedConnection,
        ws="none",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    log.info("listening", url=address(listener))
    if not access.on_loopback and not token:
        log.warning("off loopback and without a token, only /metrics and the health checks answer")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
