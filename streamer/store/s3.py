"""Blobs in an S3 bucket. Only this module imports boto3, and all its failures are `Unavailable`."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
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
_FIRST_WAIT_SECONDS = 0.25  # before a request is repeated; each further wait is twice as long
_PATIENT_TRIES = 8  # with half a minute of waiting in all
_HASTY_TRIES = 2
_PASSING_STATUSES = (408, 409, 429)  # a timeout, a race for one key, and too many requests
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
        """Write with `If-None-Match: *`, to which S3 answers 412 if the key exists.

        It answers the same when a write is repeated because its first answer was lost. So the
        stored content decides whose write it was.
        """
        request = {**self._key(name), "Body": content, "IfNoneMatch": "*"}
        if self._request(lambda: self.client.put_object(**request), {412: None}) is not None:
            return True
        with suppress(FileNotFoundError):
            return self.get(name, 0, len(content) + 1) == content
        return False

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        request = self._key(name)
        if start or stop:
            request["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        content: bytes | None = self._request(
            lambda: self.client.get_object(**request)["Body"].read(),
            {"NoSuchKey": None, 416: b""},  # the range lies past the end
        )
        if content is None:
            raise FileNotFoundError(errno.ENOENT, "No such key", self.where(name))
        return content

    def list(self, prefix: str) -> set[str]:
        def keys() -> set[str]:
            listing = self.client.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix)
            return {entry["Key"] for page in pages for entry in page.get("Contents", ())}

        # Consoles mark a folder with a key that ends in a slash.
        return {key.removeprefix(self.prefix) for key in self._request(keys) if key[-1] != "/"}

    def delete(self, name: str) -> None:
        self._request(lambda: self.client.delete_object(**self._key(name)))

    def replace(self, name: str, content: bytes) -> None:
        """Overwrite a blob in one step. Only an upgrade does, to `store.json`."""
        self._request(lambda: self.client.put_object(**self._key(name), Body=content))

    def where(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def _request(self, call: Callable[[], Result], answers: Mapping[Any, Result] = {}) -> Result:
        """Make a request, and repeat it after a fault that may pass.

        `answers` gives the result for each status or error code that is no fault.
        """
        failures = 0
        while True:
            try:
                return call()
            except StreamerError:
                raise
            except Exception as error:  # the providers of credentials raise errors of any kind
                status, code = _answer(error)
                for expected in answers.keys() & {status, code}:
                    return answers[expected]
                if code == "ExpiredToken":
                    _client.cache_clear()  # a client reads a file of credentials only once
                failures += 1
                if failures == self.tries or not _may_pass(error):
                    raise Unavailable(errno.EIO, _cause(error)) from None
                if failures == _HASTY_TRIES:
                    log.warning("waiting for the store", cause=_cause(error))
            time.sleep(_FIRST_WAIT_SECONDS * 2 ** (failures - 1))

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


def _answer(error: Exception) -> tuple[int, str]:
    """Give the status and the error code with which S3 answered, or 0 if it did not."""
    if not isinstance(error, ClientError):
        return 0, ""
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    return int(status), str(error.response.get("Error", {}).get("Code"))


def _may_pass(error: Exception) -> bool:
    """Tell a busy server or a faulty network from a refusal."""
    status, code = _answer(error)
    # Amazon gives its RequestTimeout the status 400.
    is_busy = status >= 500 or status in _PASSING_STATUSES or code == "RequestTimeout"
    return is_busy or isinstance(error, _NETWORK_ERRORS)


def _cause(error: Exception) -> str:
    """Name only an error's kind: the text of a server or of the library can quote a key."""
    status, code = _answer(error)
    if status:
        return f"S3 answered {status} ({code})"
    if isinstance(error, NoCredentialsError):
        return "S3 needs credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if isinstance(error, _NETWORK_ERRORS):
        return f"S3 cannot be reached ({type(error).__name__})"
    if "expired" in str(error):  # botocore has no class of error for this
        return "the credentials for S3 have expired, and no new ones could be had"
    return f"no request to S3 could be made ({type(error).__name__})"
