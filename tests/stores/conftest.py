import os

import pytest

from streamer.store.store import Store


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """These tests write thousands of small files, and cut no power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def store(tmp_path):
    with Store.serving(tmp_path / "store", alone=False) as opened:
        yield opened


@pytest.fixture
def small_files(monkeypatch):
    """Files of 50 rows, so that a few hundred rows make segments of several files."""
    for module in ("commits", "compaction"):
        monkeypatch.setattr(f"streamer.store.{module}.FILE_ROWS", 50)
    monkeypatch.setattr("streamer.store.compaction.MANY_SEGMENTS", 3)
    monkeypatch.setattr("streamer.store.parquet._SMALL_GROUP_ROWS", 8)
