"""A silent broker is noticed by the writer and by the watcher, in either order."""

from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from streamer.daemon.meter import Meter
from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka.health import Health

SILENCE = "cannot reach Kafka at broker:9092: no answer in time"
UNCONFIRMED = "Kafka does not confirm the predictions; reading waits until it does"


def connected(stopping=False):
    meter = Meter(most_symbols=1)
    daemon = SimpleNamespace(meter=meter, settings=SimpleNamespace(commit_seconds=5))
    health = Health(daemon, FeedSettings(), lambda: stopping)
    health.connected()
    assert meter.connected
    return health, meter


def test_unconfirmed_predictions_are_told_once_and_end_with_a_confirmation():
    health, meter = connected()
    with capture_logs() as lines:
        health.waited(confirmed=False)
        health.waited(confirmed=False)
        health.still_connected()
    assert [line["event"] for line in lines] == [UNCONFIRMED]
    assert meter.feed_outage.cause == "Kafka does not confirm predictions"
    health.waited(confirmed=True)
    assert meter.connected


def test_silence_replaces_unconfirmed_predictions_as_the_cause_of_one_outage():
    health, meter = connected()
    health.waited(confirmed=False)
    since_ns = meter.feed_outage.since_ns
    health.silent(since_ns + 1, SILENCE)
    assert meter.feed_outage.cause == "Kafka unreachable"
    assert meter.feed_outage.since_ns == since_ns


def test_unconfirmed_predictions_do_not_hide_an_unreachable_kafka():
    health, meter = connected()
    with capture_logs() as lines:
        health.silent(1, SILENCE)
        health.waited(confirmed=False)
    assert [line["event"] for line in lines] == [f"{SILENCE}; trying again"]
    assert meter.feed_outage.cause == "Kafka unreachable"


def test_a_stopping_daemon_gives_up_on_a_confirmation():
    health, _ = connected(stopping=True)
    with pytest.raises(BrokerError, match="has not confirmed"):
        health.waited(confirmed=False)
