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
        f"HOST:PORT for HTTP. {DEFAULT_LISTEN}, but none in an unpaced replay."
    )
    token: Annotated[SecretStr, AfterValidator(_sendable)] | None = about(
        "The bearer token. Off loopback, only metrics and health answer without one."
    )


class RemoteSettings(ListenSettings):
    """How a command reaches a running daemon."""

    url: str | None = about("Where the daemon to talk to answers. By default, at `listen`.")


class RemoteSymbolSettings(RemoteSettings):
    """How a command reaches a running daemon, and the symbol that it is narrowed to."""

    symbol: str | None = about("Only this symbol.")


class MonitoringSettings(SettingsGroup):
    """What the status and the metrics report."""

    silent_seconds: float = about(
        "A symbol without an event for this long, in trading hours, is silent.", 60, gt=0
    )
    dormant_hours: float = about(
        "After this long in trading hours it is dormant, and raises no alert.", 168, gt=0
    )
    metric_symbols: int = about("How many symbols of a process get series of their own.", 100, ge=0)
