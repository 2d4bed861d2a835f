"""Which files a recording consists of, and when two recordings count as the same input."""

from streamer.settings.daemon import ReplaySettings
from streamer.sources.recording import Recording
from tests.local import local
from tests.markets import market, saved


def recording(folder, **settings):
    return Recording.of([folder], ReplaySettings(**settings))


def test_the_fingerprint_follows_linked_folders_and_ignores_hidden_files(tmp_path):
    for name in ("monday", "tuesday", "data"):
        (tmp_path / name).mkdir()
        saved(market((name,), 20), tmp_path / name / "books.parquet")
    data = recording(tmp_path / "data")
    fingerprints = {data.fingerprint()}
    for name in ("monday", "tuesday"):
        (tmp_path / "data" / name).symlink_to(tmp_path / name)
        fingerprints.add(data.fingerprint())
    (tmp_path / "data" / ".DS_Store").write_text("a view of the folder")
    assert len(fingerprints) == 3
    assert data.fingerprint() in fingerprints


def test_a_replay_does_not_read_its_own_store_in_the_folder_of_its_input(tmp_path):
    saved(market(("FILE",), 20), tmp_path / "books.parquet")
    data = recording(tmp_path, store=tmp_path / "store")
    before = data.fingerprint()
    with local(tmp_path / "store", adapt=False) as replay:
        replay.serve(market(("STORED",), 20))
    assert sum(map(len, data.books())) == 20
    assert data.fingerprint() == before
