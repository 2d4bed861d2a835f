import contextlib
import itertools
import os
import time
from pathlib import Path

import pytest

from replay.books import concat
from streamer.daemon.upkeep import Upkeep
from streamer.errors import Fenced, StreamerError
from streamer.store.commits import Commit, Commits
from streamer.store.compaction import compact
from streamer.store.expiry import expire
from streamer.store.files import Log
from streamer.store.store import Store
from tests.local import local
from tests.markets import assert_store_is_whole, cut, market, stored

DAY = 86_400 * 10**9


def test_an_owner_that_slept_cannot_commit_even_where_its_number_was_pruned(tmp_path):
    sleeper, owner = Commits(Store(tmp_path), "p"), Commits(Store(tmp_path), "p")
    sleeper.claim()
    owner.claim()
    for number in range(20):
        with pytest.raises(Fenced):
            sleeper.commit(Commit(b"stale"), {})
        owner.commit(Commit(b"%d" % number), {})
    assert sleeper.latest()[1].state == b"19" and len(list((tmp_path / "log" / "p").iterdir())) <= 9


class Crash(BaseException):
    pass


def test_a_crash_at_any_step_of_a_commit_or_a_compaction_loses_and_repeats_nothing(tmp_path, monkeypatch):
    books, steps = market(events=100), itertools.count()

    def fragile(function):
        def call(*arguments, **options):
            if armed and next(steps) >= crash_at:
                raise Crash
            return function(*arguments, **options)

        return call

    for name in ("link", "rename", "unlink"):
        monkeypatch.setattr(os, name, fragile(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", fragile(lambda descriptor: None))
    monkeypatch.setattr("streamer.store.compaction._MANY_FILES", 2)
    for crash_at in itertools.count():
        store, armed, steps, crashed = tmp_path / str(crash_at), False, itertools.count(), True
        with contextlib.suppress(Crash), local(store) as replay:
            replay.serve(books[:70])
            replay.serve(books[70:140])
            armed = True
            replay.partition.add_housework(compact(replay.daemon.store, "replay", replay.partition.commits))
            replay.serve(books[140:])
            crashed = False
        armed = False
        with local(store) as replay:
            replay.serve(books[replay.partition.state.next_offset :])
        assert_store_is_whole(store, books)
        assert not list(store.rglob(".*.parquet"))
        if not crashed:
            break
    assert crash_at > 20


def test_small_files_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    books = market(("B", "A"), 1500)
    with local(tmp_path, adapt=False) as replay:
        for part in cut(books, 0, 60):
            replay.serve(part)
            replay.partition.add_housework(compact(replay.daemon.store, "replay", replay.partition.commits))
    assert len(list((tmp_path / "journal" / "replay").glob("0*"))) <= 20
    assert len(list((tmp_path / "log" / "replay").iterdir())) == 8
    assert_store_is_whole(tmp_path, books)


@pytest.mark.parametrize(("seconds", "most_bytes"), [(0, 1e12), (1e9, 0)])
def test_expiry_leaves_what_adaptation_needs(seconds, most_bytes, tmp_path):
    with local(tmp_path, adapt=False) as replay:
        for day in range(8):
            books = concat([market(("A",), 1600, seed=day), *[market(("thin",), 50)] * (day == 2)])
            books.ts_ns += day * DAY
            replay.serve(books)
        store, needed = replay.daemon.store, Upkeep(replay.daemon.store, replay.daemon.settings).needed
        expire(store, time.time(), 1e12, needed)
        assert len(stored(tmp_path, "journal")) == 8 * 1600 + 50
        expire(store, seconds, most_bytes, needed)
    kept = stored(tmp_path, "journal").select(["symbol", "run"]).group_by(["symbol", "run"]).aggregate([]).to_pylist()
    assert sorted((each["symbol"], each["run"] // 1600) for each in kept) == [
        ("A", 2),
        ("A", 5),
        ("A", 6),
        ("A", 7),
        ("thin", 0),
    ]
    assert not list((tmp_path / "predictions").rglob("*.parquet"))


def test_a_damaged_commit_or_a_foreign_folder_or_a_later_format_is_refused(tmp_path):
    with local(tmp_path / "store") as replay:
        replay.serve(market())
    log = Log(tmp_path / "store" / "log" / "replay")
    log.path(log.number()).write_bytes(log.latest()[1][:-1] + b"x")
    with pytest.raises(StreamerError, match="is damaged"), local(tmp_path / "store"):
        pass
    with pytest.raises(StreamerError, match="neither empty nor a store"), local(tmp_path):
        pass
    Path(tmp_path / "store" / "store.json").write_text('{"format": 2}')
    with pytest.raises(StreamerError, match="needs a newer"):
        Store.existing(tmp_path / "store")


def test_symbols_past_the_limit_are_refused_and_kept(tmp_path):
    with local(tmp_path, max_symbols=2) as replay:
        replay.serve(market(("A", "B", "C"), 30))
    assert stored(tmp_path, "rejects")["reason"].to_pylist() == ["too_many_symbols"] * 30
    assert len(stored(tmp_path, "journal")) == 60


def test_a_rotten_data_file_stops_neither_compaction_nor_expiry(tmp_path):
    with local(tmp_path) as replay:
        replay.serve(market())
        (rotten,) = tmp_path.glob("journal/replay/*")
        rotten.write_bytes(rotten.read_bytes()[:-100])
        assert compact(replay.daemon.store, "replay", replay.partition.commits) == Commit(files=[], dropped=[])
        expire(replay.daemon.store, 0, 0, dict)
    assert not rotten.exists()
