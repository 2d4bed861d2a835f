"""A running daemon, as the operator's commands reach it."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from streamer.errors import StreamerError
from streamer.settings.http import DEFAULT_LISTEN, RemoteSettings

_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.1


class Remote:
    """An HTTP client of one daemon.

    It uses no proxy and follows no redirect, so that the token goes nowhere else.
    """

    def __init__(self, settings: RemoteSettings) -> None:
        url = settings.url or (settings.listen or DEFAULT_LISTEN).replace("0.0.0.0", "127.0.0.1")
        self._url = url if "://" in url else f"http://{url}"
        self._headers = {}
        if settings.token:
            # As bytes, since http.client would encode text as Latin-1.
            self._headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}".encode()

    def get(self, path: str, symbol: str | None = None) -> Any:
        query = "" if symbol is None else f"?{urlencode({'symbol': symbol})}"
        return self._ask("GET", path + query, None)

    def post(self, path: str, body: dict[str, object] | bytes) -> Any:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self._ask("POST", path, content)

    def progress(self, path: str, body: dict[str, object]) -> Iterator[dict[str, Any]]:
        """Make a request, and give its progress again and again until it is finished."""
        request = self.post(path, body)
        while True:
            progress = self.get(f"{path}/{request['id']}")
            yield progress
            if progress["state"] in ("done", "failed"):
                return
            # Each answer holds all verdicts so far, so a large request is asked about less often.
            time.sleep(_POLL_SECONDS * (1 + len(request["symbols"]) // 50))

    def _ask(self, method: str, path: str, body: bytes | None) -> Any:
        try:
            url = urlsplit(self._url)
            is_secure = url.scheme == "https"
            connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
            with closing(connect(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request(method, url.path.rstrip("/") + path, body, self._headers)
                response = connection.getresponse()
                content = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise StreamerError(f"no daemon answers at {self._url}: {cause}") from None
        try:
            answer = msgspec.json.decode(content)
        except (msgspec.DecodeError, UnicodeDecodeError):
            cause = f"{response.status} {response.reason}, but not as lob-streamer does"
            raise StreamerError(f"{self._url} answers {cause}") from None
        if response.status >= 300:
            advice = "; give it as STREAMER_TOKEN or in --config" if response.status == 401 else ""
            raise StreamerError(f"{self._url}: {answer.get('detail', response.reason)}{advice}")
        return answer
