"""Looking for another store's daemon among the thousands of groups of a shared cluster."""

import pytest
from structlog.testing import capture_logs

from streamer.errors import BrokerError, StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import ownership

SETTINGS = FeedSettings(output_topic="ours", kafka=["session.timeout.ms=0"])
RIVAL = "lob-streamer/store=theirs/since=1/output=ours"


class Cluster:
    """An admin client that cannot describe a thousand groups in time, nor the `silent` ones."""

    def __init__(self, members=(), silent=()):
        self.members = {f"group-{number}": ["other"] for number in range(5_000)} | dict(members)
        self.silent = set(silent)
        self.described = []

    def groups(self):
        return list(self.members)

    def client_ids(self, groups):
        if len(groups) >= 1_000 or self.silent & set(groups):
            raise BrokerError("asking about groups: no answer in time")
        self.described += groups
        return {group: self.members.get(group, []) for group in groups}


def start(cluster, group="ours", stopping=lambda: False):
    ownership.wait_until_alone(cluster, SETTINGS, "mine", group, stopping)


@pytest.mark.parametrize("group", ["ours", None])
def test_each_of_thousands_of_groups_is_described_once(group):
    start(cluster := Cluster(), group)
    assert sorted(cluster.described) == sorted(filter(None, [*cluster.members, group]))


def test_a_rival_is_found_among_them_and_only_its_group_is_watched():
    cluster = Cluster({"group-4321": [RIVAL]})
    with pytest.raises(StreamerError, match="in the group group-4321, writes to ours"):
        start(cluster)
    assert set(cluster.described[5_001:]) == {"group-4321"}


def test_a_strangers_silent_group_delays_the_start_but_does_not_prevent_it(monkeypatch):
    monkeypatch.setattr(ownership, "_SEARCH_SECONDS", 1)
    monkeypatch.setattr(ownership, "_RETRY_SECONDS", 0.01)
    with capture_logs() as logged:
        start(Cluster(silent=["group-7"]))
    assert "200 consumer groups could not be described" in logged[0]["event"]


def test_the_own_group_must_answer():
    with pytest.raises(BrokerError, match="no answer in time"):
        start(Cluster(silent=["ours"]))


def test_a_stop_ends_the_search():
    cluster = Cluster()
    with pytest.raises(BrokerError, match="stopped"):
        start(cluster, stopping=lambda: len(cluster.described) > 500)
    assert len(cluster.described) < 1_000
