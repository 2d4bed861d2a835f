"""Blobs in an S3 bucket. Only this module imports boto3."""

import errno
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import Any, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from streamer.errors import StreamerError
from streamer.store.blobs import Unavailable

_CONFLICT_WAITS = (0.05, 0.2, 0.5, 1.0)  # seconds before each new try after a 409
_CONFIG = Config(
    connect_timeout=4,
    read_timeout=8,
    max_pool_connections=32,
    retries={"mode": "standard", "total_max_attempts": 2},
    # Not every S3 server knows the newer checksum headers, and the store has checksums of its own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)

# At debug level botocore logs each request's headers, and with them the session token.
logging.getLogger("botocore").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Bucket:
    """The blobs below one prefix of a bucket. The usual AWS variables say where and as whom."""

    bucket: str
    prefix: str  # empty, or ends in a slash
    client: Any

    @classmethod
    def at(cls, location: str) -> Self:
        """Open `s3://BUCKET/PREFIX`. This makes no request yet."""
        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise StreamerError(  # the location is left out, since it may hold a key
                "a store on S3 is named s3://BUCKET/PREFIX; give the keys and the endpoint as "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return cls(bucket, prefix and f"{prefix}/", _client(variables))

    def put(self, name: str, content: bytes) -> bool:
        """Write with `If-None-Match: *`.

        412 means that the key exists. That is also the answer when a write is repeated because its
        first answer was lost, so the stored content decides whose write it was. 409 means that the
        write raced with another request for the key, and must be tried again.
        """
        for seconds in _CONFLICT_WAITS:
            status = self._put_once(name, content)
            if status == HTTPStatus.OK:
                return True
            if status == HTTPStatus.PRECONDITION_FAILED:
                with suppress(FileNotFoundError):
                    return self.get(name, 0, len(content) + 1) == content
                return False
            time.sleep(seconds)
        raise Unavailable(errno.EIO, "S3 kept answering 409 (conflict)")

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        last = "" if stop is None else stop - 1
        span = {"Range": f"bytes={start}-{last}"} if start or stop else {}
        with _translating():
            try:
                return bytes(self.client.get_object(**self._key(name), **span)["Body"].read())
            except ClientError as error:
                if error.response["Error"]["Code"] == "NoSuchKey":
                    raise FileNotFoundError(errno.ENOENT, "No such key", self.where(name)) from None
                if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b""
                raise

    def list(self, prefix: str) -> set[str]:
        """Follow the listing through all its pages, which hold at most 1,000 keys each."""
        paginator = self.client.get_paginator("list_objects_v2")
        with _translating():
            return {
                entry["Key"].removeprefix(self.prefix)
                for page in paginator.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix)
                for entry in page.get("Contents", ())
                if not entry["Key"].endswith("/")  # consoles mark a folder with such a key
            }

    def delete(self, name: str) -> None:
        with _translating():
            self.client.delete_object(**self._key(name))

    def where(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def _put_once(self, name: str, content: bytes) -> int:
        with _translating():
            try:
                self.client.put_object(**self._key(name), Body=content, IfNoneMatch="*")
            except ClientError as error:
                if _status(error) in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
                    return _status(error)
                raise
        return HTTPStatus.OK

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + name}


@cache
def _client(variables: frozenset[tuple[str, str]]) -> Any:
    """One client for each set of AWS variables, since making one takes a tenth of a second."""
    with _translating():
        try:
            return boto3.Session().client("s3", config=_CONFIG)
        except ValueError:
            raise StreamerError("AWS_ENDPOINT_URL must be an http or https address") from None


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


@contextmanager
def _translating() -> Iterator[None]:
    """Keep only an error's kind: the text of a server or of the library can quote a key."""
    try:
        yield
    except ClientError as error:
        code = error.response["Error"]["Code"]
        raise Unavailable(errno.EIO, f"S3 answered {_status(error)} ({code})") from None
    except NoCredentialsError:
        cause = "S3 needs credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise Unavailable(errno.EACCES, cause) from None
    except BotoCoreError as error:
        raise Unavailable(errno.EIO, f"S3 cannot be reached ({type(error).__name__})") from None
