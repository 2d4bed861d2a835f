"""One store to a consumer group and an output topic, and one cluster to a store.

A second store in production's group would take partitions from it, and one that wrote to its output
topic would pass for it. So every member names its store and its output topic in its client id,
where any other daemon can see them.
"""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from streamer.daemon.daemon import Daemon
from streamer.errors import BrokerError, StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import options
from streamer.sources.kafka.client import SESSION_TIMEOUT_MS, Admin

log = structlog.get_logger(__name__)
_CLIENT_ID = re.compile(r".*/store=(\w+)/since=(\d+)/output=(.+)")
_BROKER_SESSION_MS = 45_000  # under group.protocol=consumer the broker decides; this is its default
_GROUPS_AT_ONCE = 200  # that a cluster can describe well within the time limit of one request
_SEARCH_SECONDS = 30.0  # the longest that other people's groups may hold up a start
_RETRY_SECONDS = 0.5
_ADVICE = "to run a second store, give it a --group and an --output-topic of its own"


class _Peer(NamedTuple):
    """A member of some consumer group. Only a daemon has the last three."""

    group: str
    store: str = ""
    since_ms: int = 0  # when it first joined
    output_topic: str = ""


class Ownership:
    """Refuses a daemon that would disturb another."""

    def __init__(self, daemon: Daemon, settings: FeedSettings) -> None:
        self._daemon = daemon
        self._settings = settings
        self._store = daemon.store.identity()
        self._since_ms: int | None = None
        self._cluster = ""

    @property
    def client_id(self) -> str:
        name = options.given(self._settings, "consumer").get("client.id", "lob-streamer")
        output_topic = self._settings.output_topic
        return f"{name}/store={self._store}/since={self._since_ms}/output={output_topic}"

    def admit(self, admin: Admin, stopping: Callable[[], bool]) -> None:
        """Check a new connection before it joins the group.

        Only the first looks for other stores: production must not give way to a trial that slipped
        in during an outage. That trial gives way instead, in `check_still_alone`.
        """
        self._cluster = admin.cluster_id()
        if self._since_ms is None:
            wait_until_alone(admin, self._settings, self._store, self._settings.group, stopping)
            self._since_ms = time.time_ns() // 10**6
        if self._daemon.policy.cluster != self._cluster:
            self._bind_store()

    def check_same_cluster(self, cluster: str) -> None:
        if cluster != self._cluster:
            raise BrokerError(f"the brokers are now those of another cluster, {cluster}")

    def check_still_alone(self, admin: Admin) -> None:
        """Of two stores that both got into the group, the one that came later leaves."""
        daemons = [peer for peer in _peers(admin, [self._settings.group]) if peer.store]
        first = min(daemons, key=lambda peer: (peer.since_ms, peer.store), default=None)
        if first and first.store != self._store and first.since_ms <= (self._since_ms or 0):
            raise _refusal(first, self._settings.group)

    def check_store_not_moved(self) -> None:
        """Stop this daemon if another has moved the store to a different Kafka cluster.

        The daemon's copy of the policy is asked first, since the store may be slow or away.
        """
        if self._daemon.policy.cluster == self._cluster:
            return
        bound = self._daemon.store.policy().cluster
        if bound != self._cluster:
            raise StreamerError(
                f"another daemon has moved the store to the Kafka cluster {bound},"
                f" and this one reads {self._cluster}"
            )

    def _bind_store(self) -> None:
        """A store may follow its feed to another cluster, once no daemon serves it any more."""
        store = self._daemon.store
        bound = store.policy().cluster
        if bound == self._cluster:
            return
        if bound is not None:
            snapshots = self._daemon.snapshots.all().values()
            if owners := [each.header.owner for each in snapshots if each.header.is_live()]:
                raise StreamerError(
                    f"{owners[0]} serves this store from the Kafka cluster {bound}, but these"
                    f" brokers are the cluster {self._cluster}; to move the store, stop its daemons"
                    " first, and wait a minute after one that was killed"
                )
            log.warning("the store moves to another Kafka cluster", old=bound, new=self._cluster)
        store.amend(
            lambda policy: (
                replace(policy, cluster=self._cluster) if policy.cluster == bound else policy
            )
        )
        self.check_store_not_moved()


def tie_to_group(daemon: Daemon, group: str) -> None:
    """Tie the store to one consumer group. Two would take each other's partitions for ever."""
    fixed = daemon.store.policy().group
    if fixed is None:
        fixed = daemon.store.amend(
            lambda policy: replace(policy, group=policy.group or group)
        ).group
    if fixed != group:
        raise StreamerError(
            f"the setting group is {group}, but the store belongs to the consumer group {fixed}"
        )


def wait_until_alone(
    admin: Admin,
    settings: FeedSettings,
    store: str,
    group: str | None,
    stopping: Callable[[], bool],
) -> None:
    """Refuse to share the group or the output topic with a daemon of another store.

    Kafka lists a member that was killed until its session has run out, so that long is waited.
    """

    def is_rival(peer: _Peer) -> bool:
        shares = peer.group == group or peer.output_topic == settings.output_topic
        return shares and peer.store != store

    peers = _peers_in_other_groups(admin, group, stopping)
    peers += _peers(admin, [group] if group else [])
    contested = sorted({peer.group for peer in peers if is_rival(peer)})
    if not contested:
        return
    log.info("another store's daemon is listed; waiting to see whether it still runs")
    given = options.given(settings, "consumer")
    usual_ms = (
        _BROKER_SESSION_MS if given.get("group.protocol") == "consumer" else SESSION_TIMEOUT_MS
    )
    deadline = time.monotonic() + int(given.get("session.timeout.ms", usual_ms)) / 1000 + 1
    while found := list(filter(is_rival, _peers(admin, contested))):
        if time.monotonic() > deadline:
            raise _refusal(found[0], group)
        if stopping():
            raise BrokerError("another store's daemon is still listed")
        time.sleep(_RETRY_SECONDS)


def _refusal(rival: _Peer, group: str | None) -> StreamerError:
    if rival.group != group:
        cause = (
            f"another store's daemon, in the group {rival.group}, writes to {rival.output_topic}"
        )
    elif rival.store:
        cause = f"another store's daemon holds the consumer group {group}"
    else:
        cause = f"another program, or an older release, holds the consumer group {group}"
    return StreamerError(f"{cause}; {_ADVICE}")


def _peers_in_other_groups(
    admin: Admin, own_group: str | None, stopping: Callable[[], bool]
) -> list[_Peer]:
    """The members of all other groups, of which a shared cluster has thousands.

    They are described a portion at a time, and a portion that fails is tried again last. What is
    left when the time is up goes unchecked, since a stranger's group must not keep a daemon down.
    """
    left = deque(sorted(group for group in admin.groups() if group and group != own_group))
    deadline = time.monotonic() + _SEARCH_SECONDS
    peers = []
    while left and time.monotonic() < deadline:
        if stopping():
            raise BrokerError("stopped while looking for another store's daemon")
        portion = [left.popleft() for _ in range(min(len(left), _GROUPS_AT_ONCE))]
        try:
            peers += _peers(admin, portion)
        except BrokerError:
            left.extend(portion)
            time.sleep(_RETRY_SECONDS)
    if left:
        log.warning(
            f"{len(left):,} consumer groups could not be described within {_SEARCH_SECONDS:g} s;"
            " if another store's daemon in one of them has this output topic, it goes unnoticed"
        )
    return peers


def _peers(admin: Admin, groups: list[str]) -> list[_Peer]:
    peers = []
    for group, client_ids in admin.client_ids(groups).items() if groups else ():
        for named in map(_CLIENT_ID.fullmatch, client_ids):
            peers.append(_Peer(group, named[1], int(named[2]), named[3]) if named else _Peer(group))
    return peers
