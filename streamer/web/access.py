"""Which requests the HTTP server answers: their origin, their token and their size."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

MOST_BODY_BYTES = 1 << 20
MOST_MODEL_BYTES = 32 << 20
_MONITORING = ("/metrics", "/healthz", "/readyz")


@dataclass(frozen=True)
class Access:
    """The rules of one listening address.

    On loopback the danger is a foreign web page in the user's own browser. Elsewhere it is anyone
    on the network, so all that reads or changes the daemon's state needs the token.
    """

    on_loopback: bool
    token: str | None

    def check(self, request: Request) -> None:
        """Raise the refusal, if the request deserves one."""
        # `request.url` will not do: Starlette builds it from the Host header.
        path = request.scope["path"]
        has_token = self._has_token(request)
        is_static = path.startswith("/static/")  # the page's own files hold no data
        if self.on_loopback:
            _check_origin(request)
            # A proxy passes its own name on. Where the token guards the data, any name will do.
            if not has_token and (not self.token or path in _MONITORING):
                _check_host(request)
        is_guarded = bool(self.token) or not self.on_loopback
        if is_guarded and not has_token and not is_static and path not in _MONITORING:
            cause = "this needs the bearer token"
            if not self.token:
                cause = "off loopback, the daemon and its clients need the setting token"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
        _check_size(request)

    def _has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not self.token or scheme.lower() != "bearer":
            return False
        # Starlette reads a header's bytes as Latin-1, and clients send the token as UTF-8.
        return hmac.compare_digest(given.encode("latin-1"), self.token.encode())


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _check_origin(request: Request) -> None:
    """Refuse what a page of another origin sends. Its links to the status page may be followed."""
    site = request.headers.get("sec-fetch-site")
    own_origin = f"http://{request.headers.get('host', '')}"
    foreign_site = site in ("cross-site", "same-site") and request.scope["path"] != "/"
    foreign_origin = (
        site != "same-origin" and request.headers.get("origin", own_origin) != own_origin
    )
    if foreign_site or foreign_origin:
        raise HTTPException(403, "requests from another origin are refused")


def _check_host(request: Request) -> None:
    """Refuse a foreign name, under which a page can reach loopback by DNS rebinding."""
    try:
        name = urlsplit(f"//{request.headers.get('host', '')}").hostname
    except ValueError:
        name = None
    if not is_loopback(name):
        cause = "requests under another host name are refused; behind a proxy, set a token"
        raise HTTPException(403, cause)


def _check_size(request: Request) -> None:
    most = MOST_MODEL_BYTES if request.scope["path"] == "/v1/base" else MOST_BODY_BYTES
    if "transfer-encoding" in request.headers:
        raise HTTPException(411, "a body needs its Content-Length")
    if int(request.headers.get("content-length", 0)) > most:
        raise HTTPException(413, f"the body is over the limit of {most} bytes")
