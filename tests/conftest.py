import os
import time
from types import SimpleNamespace

import pytest

from streamer import clock
from tests import broker as kafka
from tests.daemons import Daemons
from tests.shared_data import lacking

pytest_plugins = ["tests.replayed", "tests.s3"]


@pytest.fixture(scope="session")
def own_broker(tmp_path_factory):
    """A broker that tests may restart."""
    if reason := kafka.missing():
        lacking(reason)
    with kafka.Broker(tmp_path_factory.mktemp("kafka"), secure=True) as broker:
        yield broker


@pytest.fixture(scope="session")
def brokers(request):
    """The address of the broker named by LOB_TEST_BROKERS, or else of our own."""
    return os.environ.get("LOB_TEST_BROKERS") or request.getfixturevalue("own_broker").address


@pytest.fixture
def daemons(tmp_path):
    with Daemons(tmp_path) as started:
        yield started


@pytest.fixture
def advance(monkeypatch):
    """Stops the clock of this process's timers, and gives the function that lets seconds pass."""
    seconds, now_ns = time.monotonic(), time.time_ns()
    stopped = SimpleNamespace(monotonic=lambda: seconds, time_ns=lambda: now_ns)
    monkeypatch.setattr(clock, "time", stopped)
    monkeypatch.setattr(clock, "_ahead_seconds", 0.0)
    return clock.advance
