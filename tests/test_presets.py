"""Whatever the settings ask of a base, its adapters are trained and judged."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from streamer.adapt import bases, jobs
from streamer.adapt.specs import spec_for
from streamer.settings.model import ModelSettings
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from tests.daemons import streamer
from tests.local import ask, local
from tests.markets import market, saved

pytestmark = pytest.mark.slow


def labelled(symbol, events):
    books = market((symbol,), events)
    books.published = np.random.default_rng(0).integers(0, 3, (len(books), 5), np.int8)
    return books


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """The recipes stay as they are in all else, such as their schedules."""
    for module, kind in ((bases, "BASE"), (jobs, "ADAPTER")):
        for name in (kind, f"PAPER_{kind}"):
            brief = replace(getattr(module, name), min_steps=0, max_steps=3)
            monkeypatch.setattr(module, name, brief)


@pytest.mark.parametrize("targets", [{}, {"horizon": 100, "horizons": "1s"}], ids=["own", "other"])
@pytest.mark.parametrize("input", ["features", "book"])
@pytest.mark.parametrize("network", ["tabl", "cnn"])
@pytest.mark.parametrize("preset", ["default", "paper"])  # forward labels, and published ones
def test_an_adapter_is_trained_and_judged(tmp_path, preset, network, input, targets):
    settings = ModelSettings(preset=preset, network=network, input=input, **targets)
    old = Recording.of([saved(labelled("OLD", 600), tmp_path / "old.parquet")], ReadingSettings())
    training = bases.BaseTraining(old, None, spec_for(settings, priced=True), "all", 0)
    base = tmp_path / "base.safetensors"
    base.write_bytes(training.run(lambda *_: None))

    with local(tmp_path / "store", base=base, adapt=False) as replay:
        replay.serve(labelled("A", 5_000 if targets else 3_000))
        verdict = ask(replay, "adapt")

    assert verdict.outcome in ("swapped", "kept"), verdict.reason
    assert verdict.trained_events > 500 and verdict.gate_events > 300
    assert np.isfinite(verdict.gain) and verdict.candidate != verdict.base


def test_a_replay_says_that_its_adaptations_failed_and_why(tmp_path):
    books = saved(market(("A", "B"), 4_200), tmp_path / "books.parquet")
    command = ("replay", books, "--store", tmp_path / "store", "--trainer-gb", 0.001)
    *_, counts, failures = streamer(*command).stdout.splitlines()
    assert counts == "Adaptations: 2 failed."
    assert failures.startswith("2 failed for A, B. ") and "0.001 GB of memory" in failures
    again = streamer(*command, "--json")
    assert json.loads(again.stdout) and failures in again.stderr
