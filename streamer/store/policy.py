"""The store's policy: what holds for every process that uses it."""

from typing import Any

import msgspec

from adapters.model import Span
from replay.market.hours import Market
from streamer.store.blobs import Blobs
from streamer.store.numbered import Document


class Policy(msgspec.Struct, frozen=True):
    """Settings that all replicas must share, and what the operator has laid down."""

    bases: tuple[str, ...]  # the last one serves
    pause_minutes: float
    sample: str
    group: str | None = None  # the consumer group, once the store has read from Kafka
    cluster: str | None = None  # the id of that Kafka cluster
    markets: tuple[Market, ...] = ()
    keep_days: float = 30.0
    keep_gb: float = 50.0
    paused: bool = False
    pinned: tuple[str, ...] = ()
    excluded: tuple[Span, ...] = ()  # neither trained on nor scored
    base_input: str = ""  # the replayed input whose first `base_rows` rows made the first base
    base_rows: int = 0
    forked_ns: int = 0  # in a fork, the newest prediction that it shares with its original
    settings: dict[str, Any] = {}  # those that shape the results, as of the latest start


def policy_document(blobs: Blobs, folder: str = "policies") -> Document[Policy | None]:
    """Give the versions of the policy. The value is None until the store has begun."""
    return Document(blobs, folder, Policy, None)
