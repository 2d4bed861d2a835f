"""Settings of the HTTP server, its clients and the metrics."""

from typing import Annotated

from pydantic import AfterValidator, SecretStr

from streamer.settings.fields import Address, SettingsGroup, about

DEFAULT_LISTEN = "127.0.0.1:8470"


def _sendable(token: SecretStr) -> SecretStr:
    """The token as a header can carry it. One from a file often ends in a line break."""
    text = token.get_secret_value().strip()
    if not text.isprintable():
        raise ValueError("must be one line of printable characters")
    return SecretStr(text)


class ListenSettings(SettingsGroup):
    """Where the daemon answers, and to whom."""

    listen: Address | None = about(
        f"The HOST:PORT of the status page and the API. By default {DEFAULT_LISTEN}, but an "
        "unpaced replay opens no port."
    )
    token: Annotated[SecretStr, AfterValidator(_sendable)] | None = about(
        "The secret that HTTP requests must carry. Without one, a daemon that listens beyond "
        "loopback answers only for metrics and health."
    )


class RemoteSettings(ListenSettings):
    """How a command reaches a running daemon."""

    url: str | None = about(
        "The address of the daemon that a command talks to. By default, that of `listen`."
    )


class RemoteSymbolSettings(RemoteSettings):
    """How a command reaches a running daemon, and the symbol that it is narrowed to."""

    symbol: str | None = about("Only this symbol.")


class MonitoringSettings(SettingsGroup):
    """What the status and the metrics report."""

    silent_seconds: float = about(
        "A symbol is silent after this much trading time without an event.", 60, gt=0
    )
    dormant_hours: float = about(
        "A symbol is dormant, and raises no more alerts, after this much trading time without an "
        "event.",
        168,
        gt=0,
    )
    metric_symbols: int = about(
        "How many symbols of a process get their own series in the metrics.", 100, ge=0
    )
