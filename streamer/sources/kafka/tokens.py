"""Where the tokens of SASL OAUTHBEARER come from, where a client library has no way of its own."""

import base64
import pkgutil
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec

from streamer.sources.kafka.client import TIMEOUT_SECONDS
from streamer.sources.kafka.options import wrong

PROVIDER = "sasl.oauth.token.provider"
ENDPOINT = "sasl.oauthbearer.token.endpoint.url"
METHOD = "sasl.oauthbearer.method"
_CLIENT_ID = "sasl.oauthbearer.client.id"
_CLIENT_SECRET = "sasl.oauthbearer.client.secret"
_SCOPE = "sasl.oauthbearer.scope"
OIDC_SETTINGS = (ENDPOINT, METHOD, _CLIENT_ID, _CLIENT_SECRET, _SCOPE)
_LIFE_SECONDS = 60  # of a token that does not say when it expires


class Token(NamedTuple):
    text: str
    expires: float  # seconds since 1970


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = _LIFE_SECONDS


def from_function(name: str) -> Callable[[], Token]:
    """Tokens from the user's own function, named as `module:function`."""
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise wrong(f"sasl_oauth_token_provider takes MODULE:FUNCTION; {error}") from None
    return lambda: Token(function(), time.time() + _LIFE_SECONDS)


def from_msk() -> Callable[[], Token]:
    """Tokens for Amazon MSK, signed with the usual AWS credentials."""
    try:
        import boto3
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ModuleNotFoundError:
        raise wrong(
            "AWS_MSK_IAM needs a library: pip install aws-msk-iam-sasl-signer-python"
        ) from None
    region = boto3.Session().region_name
    if not region:
        raise wrong("AWS_MSK_IAM needs the cluster's region in AWS_DEFAULT_REGION")

    def sign() -> Token:
        text, expires_ms = generate_auth_token(region)
        return Token(text, expires_ms / 1000)

    return sign


def from_endpoint(options: dict[str, Any]) -> Callable[[], Token]:
    """Tokens by OAuth's client credentials grant, under the settings that librdkafka has for it."""
    if missing := [name for name in (_CLIENT_ID, _CLIENT_SECRET) if name not in options]:
        raise wrong(f"{ENDPOINT} needs {missing[0]}")
    credentials = base64.b64encode(f"{options[_CLIENT_ID]}:{options[_CLIENT_SECRET]}".encode())
    form = {"grant_type": "client_credentials"}
    if _SCOPE in options:
        form["scope"] = options[_SCOPE]
    request = urllib.request.Request(options[ENDPOINT], urlencode(form).encode())
    request.add_unredirected_header("Authorization", f"Basic {credentials.decode()}")
    return partial(_ask, request)


def _ask(request: urllib.request.Request) -> Token:
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        grant = msgspec.json.decode(response.read(), type=_Grant, strict=False)
    return Token(grant.access_token, time.time() + grant.expires_in)
