"""Which files a recording consists of, and when two recordings count as the same input."""

from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording
from tests.local import local
from tests.markets import market, saved


def recording(*paths):
    return Recording.of(paths, ReadingSettings())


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


def test_a_store_within_a_folder_is_read_only_if_it_is_named(tmp_path):
    saved(market(("FILE",), 20), tmp_path / "books.parquet")
    data = recording(tmp_path)
    before = data.fingerprint()
    with local(tmp_path / "store", adapt=False) as replay:
        replay.serve(market(("STORED",), 20))
    assert sum(map(len, data.books())) == 20
    assert data.fingerprint() == before
    assert sum(map(len, recording(tmp_path, tmp_path / "store").books())) == 40
