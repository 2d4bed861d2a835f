"""A running daemon, as the operator's commands reach it."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.settings.http import DEFAULT_LISTEN

_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.1


class Remote:
    """Through no proxy and after no redirect, so that the token goes nowhere else."""

    def __init__(self, settings: Settings) -> None:
        url = settings.url or (settings.listen or DEFAULT_LISTEN).replace("0.0.0.0", "127.0.0.1")
        self._url = url if "://" in url else f"http://{url}"
        token = settings.token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}

    def get(self, path: str) -> Any:
        return self._ask("GET", path, None)

    def post(self, path: str, body: dict[str, object] | bytes) -> Any:
        return self._ask(
            "POST", path, body if isinstance(body, bytes) else json.dumps(body).encode()
        )

    def progress(self, path: str, body: dict[str, object]) -> Iterator[dict[str, Any]]:
        """Make a request, and give its progress again and again until it is finished."""
        request = self.post(path, body)
        while True:
            yield (progress := self.get(f"{path}/{request['id']}"))
            if progress["state"] in ("done", "failed"):
                return
            time.sleep(_POLL_SECONDS * (1 + len(request["symbols"]) // 50))

    def _ask(self, method: str, path: str, body: bytes | None) -> Any:
        try:
            url = urlsplit(self._url)
            kind = (
                http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            )
            with closing(kind(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request(method, url.path.rstrip("/") + path, body, self._headers)
                response = connection.getresponse()
                answer = json.loads(response.read())
        except json.JSONDecodeError:
            raise StreamerError(f"{self._url} answers, but not as lob-streamer does") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise StreamerError(
                f"no daemon answers at {self._url}: {getattr(error, 'strerror', None) or error}"
            ) from None
        if response.status >= 300:
            raise StreamerError(f"{self._url}: {answer.get('detail', response.reason)}")
        return answer
