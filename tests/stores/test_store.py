import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path

import pytest

from replay.market.books import concat
from streamer.adapt.journal import Reach, latest_days
from streamer.daemon.status import Observer
from streamer.daemon.upkeep import Upkeep
from streamer.errors import Damaged, Fenced, StreamerError
from streamer.evaluation.reading import Reader
from streamer.evaluation.scores import daily_scores
from streamer.store.commits import Commit, Commits
from streamer.store.compaction import compact
from streamer.store.expiry import expire, remove_strays
from streamer.store.files import Log
from streamer.store.rejects import newest_rejects
from streamer.store.requests import Requests
from streamer.store.store import Store
from tests.local import ask, local, swapping
from tests.markets import assert_store_is_whole, cut, made_up_adapter, market, stored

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


def test_a_crash_at_any_step_of_a_commit_or_a_compaction_loses_and_repeats_nothing(
    tmp_path, monkeypatch
):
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
            replay.partition.add_housework(
                compact(replay.daemon.store, "replay", replay.partition.commits, set())
            )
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
            replay.partition.add_housework(
                compact(replay.daemon.store, "replay", replay.partition.commits, set())
            )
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
        store, needed = (
            replay.daemon.store,
            Upkeep(replay.daemon.store, replay.daemon.settings).needed,
        )
        expire(store, time.time(), 1e12, needed)
        assert len(stored(tmp_path, "journal")) == 8 * 1600 + 50
        expire(store, seconds, most_bytes, needed)
    kept = (
        stored(tmp_path, "journal")
        .select(["symbol", "run"])
        .group_by(["symbol", "run"])
        .aggregate([])
        .to_pylist()
    )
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


@pytest.mark.parametrize("rotted", [slice(-100, None), slice(4, 400)])
def test_a_rotten_data_file_stops_neither_compaction_nor_expiry(rotted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    books, damaged = market(events=1000), set()
    with local(tmp_path, adapt=False) as replay:
        replay.serve(books[:20])
        rot(rotten := next(tmp_path.glob("journal/replay/*")), rotted)
        for part in cut(books[20:], 0, 60):
            replay.serve(part)
            replay.partition.add_housework(
                compact(replay.daemon.store, "replay", replay.partition.commits, damaged)
            )
        assert damaged == {rotten} and len(list(rotten.parent.glob("0*"))) <= 20
        expire(replay.daemon.store, 0, 0, dict)
    assert not rotten.exists()


def rot(path, where):
    content = bytearray(path.read_bytes())
    content[where] = b"\xff" * len(content[where])
    path.write_bytes(content)


@pytest.mark.parametrize(
    "files",
    [
        "policy/0*",
        "symbols/*/0*",
        "verdicts/*/*.json",
        "verdicts/*/request",
        "*/replay/*.parquet",
        "log/replay/0*",
    ],
)
def test_whoever_reads_a_damaged_file_is_told_its_name(files, tmp_path):
    with local(good := tmp_path / "good", swapping(), adapt=False, max_symbols=1) as replay:
        replay.serve(market(("A", "refused"), 3500))
        request, base = ask(replay, "adapt").request, replay.partition.engine.base
    newest = {path.parent: path for path in sorted(good.glob(files))}
    assert newest
    for number, path in enumerate(newest.values()):
        store = Store(shutil.copytree(good, tmp_path / str(number)))
        rot(rotten := store.path / path.relative_to(good), slice(-10, None))
        with pytest.raises(Damaged, match=f"{rotten} is damaged"), local(store.path):
            Requests(store).progress(request)
            latest_days(store, Reach("A", [("replay", 0)], range(3500), 2, 2**62), base.spec.label)
            daily_scores(store)
            newest_rejects(store, None, 1)
            list(Reader(store, 10, None).joined("replay"))


def test_files_of_others_in_the_stores_folders_do_no_harm(tmp_path):
    books = market()
    with local(tmp_path) as replay:
        replay.serve(books[:500])
        ask(replay, "adapt")
    for folder in ("log", "verdicts", "models", "symbols", "policy", "log/replay"):
        (tmp_path / folder / "notes.txt").write_text("mine")
    with local(tmp_path) as replay:
        replay.serve(books[500:])
        assert [each.events for each in Observer(replay.daemon).status().symbols] == [500, 500]
        assert len(replay.daemon.requests.verdicts("A")) == 1
        replay.daemon.requests.prune(0)


def test_an_adapter_that_no_commit_took_in_is_removed_after_a_day(tmp_path):
    with local(tmp_path, swapping(), adapt=False) as replay:
        store, base, books = replay.daemon.store, replay.partition.engine.base, market(("A",), 3600)
        kept = {base.id}
        for part in (books[:3500], books[3500:]):
            replay.serve(part)
            kept.add(ask(replay, "adapt").model)
        store.save(made_up_adapter(base, "A", seed=1))
        for path in tmp_path.glob("models/*"):
            os.utime(path, (0, 0))
        store.save(fresh := made_up_adapter(base, "A", seed=2))
        remove_strays(store, Upkeep(store, replay.daemon.settings).kept_models)
    assert {path.stem for path in tmp_path.glob("models/*")} == kept | {fresh.id} and len(kept) == 3
