"""The report as a command, and on stores of every form."""

import re
import shutil
import tracemalloc
import zipfile
from itertools import pairwise

import pytest
from msgspec.structs import replace

from adapters.model import Span
from adapters.spec import LabelRule, Spec
from adapters.training import initial_model
from replay.market.books import Books
from streamer.errors import StreamerError
from streamer.evaluation import rows as reading
from streamer.evaluation.evidence import Evidence
from streamer.evaluation.recent import recent_peers
from streamer.evaluation.taker import Terms
from streamer.store.store import Store
from tests.evaluation import desk
from tests.evaluation.desk import CALL, PUT
from tests.evaluation.pages import report, rows_of, run, table, words
from tests.evaluation.stores import MARKUP, ROOT
from tests.local import ask, local, swapping
from tests.markets import market
from tests.topics import Topics

pytestmark = pytest.mark.slow


def replayed(path, books, spec=None, swaps_at=()):
    """A store that has served these books with the packaged base, or an untrained one."""
    settings = {"adapt": False}
    if spec:
        settings["base"] = path.with_suffix(".safetensors")
        settings["base"].write_bytes(initial_model(spec, 0).to_bytes())
    with local(path, swapping(), **settings) as replay:
        for start, end in pairwise([0, *swaps_at, len(books)]):
            if start:
                ask(replay, "adapt")
            replay.serve(books[start:end])
    return path


def test_the_command_writes_the_page_with_defaults_that_do_not_flatter(readapted, tmp_path):
    run("report", readapted, cwd=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page == report(readapted)
    assert "filled 1 event after its call" in " ".join(page.split())
    assert "a size of 10,000 and a delay of 10 ms or more" in words(page, "terms")
    assert all("before fees" in words(page, each) for each in ("maker", "taker"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--symbol", "NONE"], "no predictions of a symbol called 'NONE'"),
        (["--fee-bps", "nan"], "--fee-bps must lie between"),
        (["--maker-fee-bps", "inf"], "--maker-fee-bps must lie between"),
        (["--size", "0"], "--size must lie between"),
        (["--delay-ms", "-1"], "--delay-ms must lie between"),
        (["."], "is not a store"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(readapted, tmp_path, arguments, cause):
    with pytest.raises(StreamerError, match=cause):
        run("report", "--store", readapted, *arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_does_not_overwrite_a_file_of_the_store(readapted):
    marker = readapted / "store.json"
    content = marker.read_bytes()
    with pytest.raises(StreamerError, match="belongs to the store"):
        run("report", readapted, "--out", marker)
    assert marker.read_bytes() == content


def test_one_symbols_report_speaks_of_that_symbol(readapted):
    page = report(readapted, PUT)
    assert f"Verdicts on {PUT}: 2 swapped." in words(page, "verdicts")
    assert not re.search(r"pooled|\bsymbols\b|" + CALL, re.sub(r"<[^>]*>", "", page))


def test_each_swap_has_its_verdict(readapted, rows):
    swaps = rows_of(report(readapted), "swaps")
    adapters = {row["model"] for row in rows if row["model"].startswith("adapter")}
    assert sorted(cells[3] for cells in swaps) == sorted(adapters)
    assert {cells[5] for cells in swaps} == {"Swapped. Made up."}


def test_a_symbol_that_is_wholly_excluded_names_the_exclusion(readapted, tmp_path):
    copy = shutil.copytree(readapted, tmp_path / "store")
    span = Span(PUT, desk.FIRST_NS, desk.FIRST_NS + 3 * 3_600 * 10**9)
    Store.existing(copy).amend(lambda policy: replace(policy, excluded=(span,)))
    page = report(copy, PUT)
    assert f"{PUT} is excluded from 2024-01-02 23:40:00 to 2024-01-03 02:40:00" in words(
        page, "nothing"
    )
    assert "No label" not in page
    assert table(report(copy), "symbols")[PUT][:2] == ["0", "–"]


def test_four_scored_events_are_too_little_data(tmp_path):
    page = report(replayed(tmp_path / "store", market(("A",), 23)))
    assert "4 of 14 predictions are scored" in words(page, "extent")
    for answer in ("forecast", "better", "width", "maker", "taker"):
        assert "There is too little data to tell." in words(page, answer)
    assert words(page, "headline") == ""
    assert set(table(page, "symbols")["A"][1:8]) == {"–"}


def test_a_store_without_predictions_says_so(tmp_path):
    page = report(replayed(tmp_path / "store", Books.empty()))
    assert words(page, "nothing") == "Nothing has been scored. The store holds no predictions."


def test_it_loads_nothing_and_a_name_stays_text(tmp_path):
    page = report(replayed(tmp_path / "store", market((MARKUP,), 300)), MARKUP)
    assert list(table(page, "symbols")) == [MARKUP]
    assert not re.search(r"<(img|script|link)|https?:|url\(", page)


@pytest.mark.parametrize("priced", [True, False])
def test_published_labels_carry_a_warning_and_unpriced_books_no_money(tmp_path, priced):
    books = market(("A",), 5_000, rate=4)
    books.priced = priced
    books.published = (books.ts_ns[:, None] % 3).repeat(5, axis=1).astype("i1")
    spec = Spec(input="book", label=LabelRule("published", 100), priced=priced)
    page = report(replayed(tmp_path / "store", books, spec, swaps_at=(3_200, 3_600)))
    assert "mostly describe the past" in words(page, "caveat")
    assert "publishes for a horizon of 100" in page and "Repeat the last move" in page
    assert [text in page for text in ("bps", "A taker", "half the spread", "R²")] == [priced] * 4
    assert table(page, "frozen")["Macro-F1 (%)"][2:] == ["+0.0", "1,390"]
    assert bool(recent_peers(Store.existing(tmp_path / "store"), "A").events) == priced


def test_a_base_without_horizons_is_judged_by_its_probabilities(tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "stores" / "format-1.zip") as archive:
        (name,) = (name for name in archive.namelist() if "/base-" in name)
        (tmp_path / "base.safetensors").write_bytes(archive.read(name))
    with local(tmp_path / "store", adapt=False, base=tmp_path / "base.safetensors") as replay:
        replay.serve(market(("A",), 5_000, rate=4))
    page = report(tmp_path / "store")
    assert "This base gives no expected moves" in page
    assert "No adapter has served" in words(page, "adapting")
    assert float(table(page, "r2")["Served"][1]) > 1


def test_hundreds_of_symbols(tmp_path):
    names = [f"S{number:03}" for number in range(250)]
    page = report(replayed(tmp_path / "store", market(names, 30)))
    assert {name: cells[0] for name, cells in table(page, "symbols").items()} == dict.fromkeys(
        names, "11"
    )
    assert len(page) < 120_000


def test_memory_does_not_grow_with_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_ROWS", 4_096)
    peaks = []
    for events in (20_000, 20_000, 100_000):  # the first also loads the compiled code
        store = Store.existing(replayed(tmp_path / f"{len(peaks)}", market(("A",), events)))
        tracemalloc.start()
        assert Evidence(store, None, Terms()).totals["predictions"] == events - 9
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_store_that_two_kafka_replicas_wrote_reports_as_one_replay_does(brokers, daemons):
    books = market(("A", "D"), 4_000, rate=4)  # on different partitions of two
    topics = Topics(brokers, 2)
    flags = [*topics.flags(), "--no-adapt"]
    replicas = [daemons.start(*flags), daemons.start(*flags)]

    def own_symbols(daemon):
        return re.findall(
            r'^streamer_symbol_state.*symbol="(.)"', daemon.ask("/metrics")[1] or "", re.M
        )

    topics.send(books[:1_000])
    replicas[0].wait_for(lambda: sorted(map(own_symbols, replicas)) == [["A"], ["D"]])
    topics.send(books[1_000:5_000])
    replicas[0].wait_for(lambda: topics.committed() == 5_000)
    replicas[0].stop()
    topics.send(books[5_000:])
    replicas[1].wait_for(lambda: topics.committed() == len(books))
    page = report(daemons.store)  # while a replica still runs
    assert "7,962 of 7,982 predictions are scored" in words(page, "extent")
    assert page == report(replayed(daemons.folder / "replayed", books))


def test_predictions_whose_books_have_expired_are_scored_without_peers(readapted, monkeypatch):
    whole = report(readapted)
    scan = Store.scan

    def scan_newer_books(store, table, **selection):
        if table in ("journal", "trades"):
            selection["start_ns"] = desk.FIRST_NS + 12 * 60 * 10**9
        return scan(store, table, **selection)

    monkeypatch.setattr(Store, "scan", scan_newer_books)
    page = report(readapted)
    assert table(page, "f1") == table(whole, "f1")
    events = [int(table(each, "r2")["Events"][1].replace(",", "")) for each in (page, whole)]
    assert 3_000 < events[0] < events[1] - 3_000
    assert "nan" not in re.sub(r"<[^>]*>", "", page).split()
