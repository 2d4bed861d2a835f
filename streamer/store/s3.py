"""Blobs in an S3 bucket. Only this module imports boto3, and all its failures are `Unavailable`."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from http import HTTPStatus
from typing import Any, Self

import boto3
import botocore.exceptions
import structlog
import urllib3.exceptions
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError

from streamer.errors import StreamerError
from streamer.store.blobs import Result, Unavailable

log = structlog.get_logger(__name__)
_CONFLICT_WAITS = (0.05, 0.2, 0.5, 1.0)  # seconds before each new try after a 409
_FIRST_WAIT_SECONDS = 0.25  # before a request is repeated; each further wait is twice as long
_PATIENT_TRIES = 8  # with half a minute of waiting in all
_HASTY_TRIES = 2
_CONFIG = Config(
    connect_timeout=4,
    read_timeout=8,
    max_pool_connections=32,
    # We repeat requests ourselves, since botocore would not repeat a download that was cut.
    retries={"mode": "standard", "total_max_attempts": 1},
    # Not every S3 server knows the newer checksum headers, and the store has checksums of its own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)

# At debug level botocore logs each request's headers, and with them the session token. Its warning
# about credentials that it cannot renew has a traceback, and comes with every request.
logging.getLogger("botocore").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Bucket:
    """The blobs below one prefix of a bucket. The usual AWS variables say where and as whom."""

    bucket: str
    prefix: str  # empty, or ends in a slash
    tries: int  # of a request that meets a passing fault
    variables: frozenset[tuple[str, str]] = field(repr=False)  # they may hold a key

    @classmethod
    def at(cls, location: str, patient: bool) -> Self:
        """Open `s3://BUCKET/PREFIX`. This makes no request yet."""
        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise StreamerError(  # the location is left out, since it may hold a key
                "a store on S3 is named s3://BUCKET/PREFIX; give the keys and the endpoint as "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        tries = _PATIENT_TRIES if patient else _HASTY_TRIES
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return cls(bucket, prefix and f"{prefix}/", tries, variables)

    @property
    def client(self) -> Any:
        """The boto3 client, which all buckets with the same variables share."""
        return _client(self.variables)

    def put(self, name: str, content: bytes) -> bool:
        """Write with `If-None-Match: *`.

        412 means that the key exists. That is also the answer when a write is repeated because its
        first answer was lost, so the stored content decides whose write it was. 409 means that the
        write raced with another request for the key, and must be tried again.
        """
        for seconds in _CONFLICT_WAITS:
            status = self._request(lambda: self._put_once(name, content))
            if status == HTTPStatus.OK:
                return True
            if status == HTTPStatus.PRECONDITION_FAILED:
                with suppress(FileNotFoundError):
                    return self.get(name, 0, len(content) + 1) == content
                return False
            time.sleep(seconds)
        raise Unavailable(errno.EIO, "S3 kept answering 409 (conflict)")

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        content = self._request(lambda: self._get_once(name, start, stop))
        if content is None:
            raise FileNotFoundError(errno.ENOENT, "No such key", self.where(name))
        return content

    def list(self, prefix: str) -> set[str]:
        """Follow the listing through all its pages, which hold at most 1,000 keys each."""
        asked = {"Bucket": self.bucket, "Prefix": self.prefix + prefix}
        keys = []
        while True:
            page = self._request(lambda: self.client.list_objects_v2(**asked))
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):
                break
            asked["ContinuationToken"] = page["NextContinuationToken"]
        # Consoles mark a folder with a key that ends in a slash.
        return {key.removeprefix(self.prefix) for key in keys if not key.endswith("/")}

    def delete(self, name: str) -> None:
        self._request(lambda: self.client.delete_object(**self._key(name)))

    def replace(self, name: str, content: bytes) -> None:
        """Overwrite a blob in one step. Only an upgrade does, to `store.json`."""
        self._request(lambda: self.client.put_object(**self._key(name), Body=content))

    def where(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def _request(self, call: Callable[[], Result]) -> Result:
        """Make a request, and repeat it after a fault that may pass."""
        failures = 0
        while True:
            try:
                return call()
            except StreamerError:
                raise
            except Exception as error:  # the providers of credentials raise errors of any kind
                failures += 1
                if isinstance(error, ClientError) and _code(error) == "ExpiredToken":
                    _client.cache_clear()  # a client reads a file of credentials only once
                if failures == self.tries or not _may_pass(error):
                    raise Unavailable(errno.EIO, _cause(error)) from None
                if failures == _HASTY_TRIES:
                    log.warning("waiting for the store", cause=_cause(error))
            time.sleep(_FIRST_WAIT_SECONDS * 2 ** (failures - 1))

    def _put_once(self, name: str, content: bytes) -> int:
        try:
            self.client.put_object(**self._key(name), Body=content, IfNoneMatch="*")
        except ClientError as error:
            if _status(error) in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
                return _status(error)
            raise
        return HTTPStatus.OK

    def _get_once(self, name: str, start: int, stop: int | None) -> bytes | None:
        """None if there is no such blob."""
        last = "" if stop is None else stop - 1
        span = {"Range": f"bytes={start}-{last}"} if start or stop else {}
        try:
            return bytes(self.client.get_object(**self._key(name), **span)["Body"].read())
        except ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            raise

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + name}


@cache
def _client(variables: frozenset[tuple[str, str]]) -> Any:
    """One client for each set of AWS variables, since making one takes a tenth of a second."""
    session = boto3.Session()
    session.get_credentials()  # first, so that their ValueError is not taken for the endpoint's
    try:
        return session.client("s3", config=_CONFIG)
    except ValueError:
        raise StreamerError("AWS_ENDPOINT_URL must be an http or https address") from None


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _may_pass(error: Exception) -> bool:
    """Tell a busy server or a faulty network from a refusal."""
    if not isinstance(error, ClientError):
        return isinstance(error, _NETWORK_ERRORS)
    return (
        _status(error) >= HTTPStatus.INTERNAL_SERVER_ERROR
        or _status(error) in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        or _code(error) == "RequestTimeout"  # Amazon gives this one the status 400
    )


def _cause(error: Exception) -> str:
    """Name only an error's kind: the text of a server or of the library can quote a key."""
    if isinstance(error, ClientError):
        return f"S3 answered {_status(error)} ({_code(error)})"
    if isinstance(error, NoCredentialsError):
        return "S3 needs credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if isinstance(error, _NETWORK_ERRORS):
        return f"S3 cannot be reached ({type(error).__name__})"
    if "expired" in str(error):  # botocore has no class of error for this
        return "the credentials for S3 have expired, and no new ones could be had"
    return f"no request to S3 could be made ({type(error).__name__})"
