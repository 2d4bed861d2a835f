"""Who may ask what."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

_OPEN = ("/metrics", "/healthz", "/readyz")
MOST_BODY_BYTES = 1 << 20
MOST_MODEL_BYTES = 32 << 20


@dataclass(frozen=True)
class Access:
    on_loopback: bool
    token: str | None

    def check(self, request: Request) -> None:
        """It goes by the path that is routed: Starlette builds `request.url` from the Host header."""
        if self.on_loopback:
            _check_same_origin(request)
        if request.scope["path"] not in _OPEN and (self.token or not self.on_loopback):
            self._check_token(request)
        _check_size(request)

    def _check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette reads header bytes as Latin-1.
        if not (
            self.token
            and scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode("latin-1"), self.token.encode())
        ):
            cause = (
                "this needs the bearer token"
                if self.token
                else "off loopback this needs the setting token"
            )
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _check_same_origin(request: Request) -> None:
    """A foreign page can reach loopback under its own name (DNS rebinding) or by a request that names its origin."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        own_name = is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        own_name = False
    foreign = (
        request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        and request.scope["path"] != "/"
    )
    if not own_name or foreign or origin not in (None, f"http://{host}"):
        raise HTTPException(403, "requests from another origin are refused")


def _check_size(request: Request) -> None:
    most = MOST_MODEL_BYTES if request.scope["path"] == "/v1/base" else MOST_BODY_BYTES
    if "transfer-encoding" in request.headers:
        raise HTTPException(411, "a body needs its Content-Length")
    if int(request.headers.get("content-length", 0)) > most:
        raise HTTPException(413, f"the body is over the limit of {most} bytes")
