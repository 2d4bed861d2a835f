"""Serving goes on while commits are slow, and a swap is durable before it serves."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from adapters.errors import ModelError
from streamer import load_model
from tests.local import live, local, submit, swapping
from tests.markets import assert_store_is_whole, cut, ladder, market, stored


@contextmanager
def commits_held(run):
    """Commits that begin in the block do not become durable before it ends."""
    gate = threading.Event()
    log = run.partition().committer.log
    commit = log.commit
    log.commit = lambda *arguments: gate.wait() and commit(*arguments)
    try:
        yield
    finally:
        gate.set()


def tick_until(run, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        run.daemon.tick()
        time.sleep(0.002)


def is_committing(run):
    return run.partition().committer.is_busy


def test_a_stalled_store_stops_reading_only_at_the_bound_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.daemon.shared.MOST_UNCOMMITTED", 300)
    monkeypatch.setattr("streamer.daemon.committer._STALLED_SECONDS", 0)
    books = market(("A",), 400)
    with live(tmp_path) as run:
        meter = run.daemon.meter
        with commits_held(run):
            for start in (0, 100, 200):
                assert not run.partition().is_full and meter.store_outage is None
                run.serve(books[start : start + 100])
                run.daemon.tick()
                assert run.sent()[-1]["seq"] == start + 99
            assert run.partition().is_full
            tick_until(run, lambda: meter.store_outage)
        tick_until(run, lambda: not run.partition().is_full and meter.store_outage is None)
        run.serve(books[300:])
        run.release()
    assert_store_is_whole(tmp_path, books)


@contextmanager
def swap_being_committed(path, books, monkeypatch):
    """A daemon at 3,100 events, whose swap 50 events ahead is not yet durable."""
    monkeypatch.setattr("streamer.daemon.swaps.Swaps.lead_events", lambda *_: 50)
    with live(path, trainer := swapping(), adapt=False, commit_seconds=600) as run:
        run.serve(books[:3050])
        run.settle()
        judge = trainer.answer
        trainer.answer = lambda job: None
        submit(run.daemon, "adapt")
        run.daemon.start_background()
        tick_until(run, lambda: trainer.jobs)
        run.serve(books[3050:3100])
        with commits_held(run):
            trainer.answer = judge
            tick_until(run, lambda: is_committing(run))
            yield run
        tick_until(run, lambda: run.daemon.meter.verdicts and not run.partition().committer.writing)


def test_a_swap_holds_up_no_prediction_and_serves_only_once_it_is_durable(tmp_path, monkeypatch):
    books = market(("A",), 3200)
    with swap_being_committed(tmp_path, books, monkeypatch) as run:
        run.serve(books[3100:3150])
        assert run.sent()[-1]["seq"] == 3149
        run.serve(books[3150:])
        assert run.sent()[-1]["seq"] == 3149
    (verdict,) = run.daemon.store.requests.verdicts()
    assert verdict.from_seq == 3150
    assert [row["model"] for row in run.sent()[-51:]] == [verdict.previous] + [verdict.model] * 50


def test_a_swap_that_lies_ahead_at_a_crash_falls_on_the_same_event(tmp_path, monkeypatch):
    books = market(("A",), 3200)
    with swap_being_committed(tmp_path, books, monkeypatch) as crashed:
        crashed.serve(books[3100:])
    with live(tmp_path, adapt=False) as run:
        assert run.partition().position.next_offset == 3050
        run.settle()
    with live(tmp_path, adapt=False) as run:
        for batch in cut(books[3050:], seed=0):
            run.serve(batch)
        run.release()
    assert run.sent() == crashed.sent()[-150:]
    assert_store_is_whole(tmp_path, books)


def test_a_batch_that_a_clock_multiplies_is_served_a_commit_at_a_time(tmp_path, monkeypatch):
    books = ladder(100 + np.arange(700) % 7, 10 * np.arange(700))
    with local(tmp_path / "whole", sample="1s", adapt=False) as replay:
        replay.serve(books)
    monkeypatch.setattr("streamer.daemon.committer.COMMIT_ROWS", 2000)
    with live(tmp_path / "parts", sample="1s") as run:
        run.serve(books)
        assert run.partition().is_full and run.partition().events_served == 2550
        run.settle()
    with live(tmp_path / "parts", sample="1s") as run:
        tick_until(run, lambda: not run.partition().is_full)
        run.release()
    assert stored(tmp_path / "parts", "journal") == stored(tmp_path / "whole", "journal")


def test_the_base_serves_in_place_of_a_damaged_adapter(tmp_path):
    books = market(("A",), 3200)
    with live(tmp_path, swapping(), adapt=False) as run:
        run.serve(books[:3100])
        submit(run.daemon, "adapt")
        run.settle()
    (adapter,) = tmp_path.glob("models/adapter*")
    adapter.write_bytes(b"rot")
    with live(tmp_path, adapt=False) as run:
        run.serve(books[3100:])
        run.release()
    verdict = run.daemon.store.requests.verdicts()[0]
    assert (verdict.trigger, verdict.outcome, verdict.from_seq) == ("damage", "failed", 3100)
    assert [row["model"] for row in run.sent()] == [load_model().id] * 100
    with pytest.raises(ModelError, match="cannot be used"):
        run.daemon.store.load(verdict.previous)
