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


def bind(listen: str) -> socket.socket:
    """Before any long work, so that a busy port is known at once."""
    host, _, port = listen.rpartition(":")
    try:
        return socket.create_server(
            (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise StreamerError(
            f"cannot listen on {listen}: {str(error.strerror).partition(' (while')[0]}"
        ) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def serving(daemon: Daemon, listener: socket.socket) -> Iterator[None]:
    import uvicorn  # these take a while to import, and a replay may not need them

    from streamer.daemon.status import Observer
    from streamer.web.access import Access, is_loopback
    from streamer.web.api import application
    from streamer.web.connections import BACKLOG, LimitedConnection

    token = daemon.settings.token
    access = Access(
        is_loopback(listener.getsockname()[0]), token.get_secret_value() if token else None
    )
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
        log.warning(
            "off loopback and without the setting token, only /metrics and the health checks answer"
        )
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
