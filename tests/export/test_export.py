"""The C library gives what a Forecaster gives, and nothing that it is given can crash it."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from adapters.conditions import QUALITIES
from adapters.model import with_horizons
from adapters.spec import parse_horizons
from replay.files.inputs import read
from replay.market.books import concat
from replay.market.hours import Market
from streamer import Forecaster, load_model
from streamer.api.model_reader import LEARNT, Changes
from streamer.api.saving import Contents
from streamer.engine import Prepared
from streamer.errors import StreamerError
from streamer.export import calls, exporting, library
from streamer.export.image import image
from streamer.export.library import Target
from tests.daemons import streamer, wait_for
from tests.export.binding import Handle, assert_same, built, results
from tests.local import ask, local, swapping
from tests.manual import ROOT
from tests.markets import SECOND, made_up_adapter, market
from tests.shared_data import DATA, data, program
from tests.signals import among

pytestmark = pytest.mark.slow
HERE = ROOT / "tests" / "export"
BASE = load_model()
OTHER_BASE = replace(BASE, weights=BASE.weights | {"0.bias": 0.5 * BASE.weights["0.bias"]})
REAL_MARKETS = sorted(path.stem for path in (DATA / "markets" / "books").glob("*.parquet"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "a folder"
    streamer("export", "--out", folder)
    return folder


@pytest.fixture(scope="module")
def build():
    return Target.of(None).build


@pytest.fixture
def opened(exported):
    return lambda path: Handle(exported / library.NAME, path)


@pytest.fixture
def written(build, tmp_path):
    def write(name, base=BASE, sample="all", **contents):
        (tmp_path / name).write_bytes(image(Contents(base, 30.0, sample, **contents), build))
        return tmp_path / name

    return write


def troubled(rows, seed):
    """The rows with signals, jitter, a pause, a loss, a wild stamp, a repeat and bad books."""
    random = np.random.default_rng(seed)
    books = rows[~rows.is_trade]
    mids = books.levels[:, 0]
    signals = among(books, ahead_price=np.roll(mids, -3), noise=random.normal(size=len(books)))
    rows = concat([signals[signals.is_signal], rows])
    rows = rows[np.argsort(rows.ts_ns, kind="stable")]
    pause, lost, wild, again, crossed, broken = random.choice(np.flatnonzero(~rows.is_trade), 6)
    rows.ts_ns -= (random.random(len(rows)) < 0.05) * random.integers(5_000_000, size=len(rows))
    rows.ts_ns[pause:] += 3600 * SECOND
    rows.ts_ns[wild] += 10**6 * SECOND
    rows.after_loss = np.arange(len(rows)) == lost
    rows.levels[crossed, 2] = 2 * rows.levels[crossed, 0]
    rows.levels[broken, 1] = np.inf
    return concat([rows[: again + 1], rows[again:]])


def swap(forecaster, symbol, adapter):
    forecaster._take(Changes(0.0, adapters={symbol: adapter}))


@pytest.mark.parametrize("name", REAL_MARKETS or ["any"])
def test_real_markets_with_signals_jitter_pauses_and_swaps(name, opened, written):
    """The first rows of each. `python -m benchmarks.export markets` compares them whole."""
    paths = [data("markets") / table / f"{name}.parquet" for table in ("books", "trades")]
    rows = concat(list(islice(read([path for path in paths if path.exists()]), 1)))[:1500]
    assert_same_with_swaps(troubled(rows, len(name)), opened, written)


def assert_same_with_swaps(rows, opened, written):
    symbol = rows.symbols[rows.symbol_id[0]]
    adapters = [Prepared.of(BASE, made_up_adapter(BASE, symbol, seed)) for seed in range(2)]
    python = Forecaster()
    with opened(written("first")) as handle:
        parts = np.array_split(np.arange(len(rows)), 4)
        for part, adapter in zip(parts, [None, *adapters, None], strict=True):
            swap(python, symbol, adapter)
            handle.reload(written("next", adapters={symbol: adapter}))
            got = results(handle, rows[part])
            assert_same(got, results(python, rows[part]))
            assert {each[9] for each in got if isinstance(each, tuple)} == {(adapter or BASE).id}


@pytest.mark.parametrize("sample", ["all", "changed", "3", "first:50ms", "50ms"])
def test_it_goes_on_from_pythons_file_and_from_its_own(sample, opened, tmp_path):
    rows = troubled(market(("A", "Bü"), 1500, trades=True, rate=50), 1)
    python = Forecaster(sample=sample)
    python._engine.markets = (Market("B*", "UTC", "09:00-09:01"), Market("*", "UTC", "01:00-23:00"))
    results(python, rows[:1001])
    python.save(tmp_path / "saved")
    exporting.export(str(tmp_path / "saved"), tmp_path, None, None, follow=False)
    got = []
    for part in (rows[1001:1002], rows[1002:5000], rows[5000:]):
        with opened(tmp_path / "forecaster.lob") as handle:
            got += results(handle, part)
            handle.save(tmp_path / "forecaster.lob")
    assert_same(got, results(python, rows[1001:]))


def test_a_followed_store_gives_what_pythons_follower_gives(exported, opened, tmp_path):
    rows = market(("A", "B"), 3600, trades=True)
    parts = [rows[part] for part in np.array_split(np.arange(len(rows) * 5 // 6, len(rows)), 3)]
    file = tmp_path / "out" / "forecaster.lob"
    with local(tmp_path / "store", swapping(0.1), adapt=False) as replay:
        replay.serve(rows[: len(rows) * 5 // 6])
        ask(replay, "adapt", "A")
        replay.daemon.commit(replay.partition)
        command = ["-m", "streamer", "export", tmp_path / "store", "--out", file.parent, "--follow"]
        with subprocess.Popen([sys.executable, *map(str, command)]) as exporter:
            try:
                wait_for(file.exists, 300)
                python = Forecaster.follow(tmp_path / "store", poll_seconds=0.05)
                with python, opened(file) as handle:
                    assert_same(results(handle, parts[0]), results(python, parts[0]))
                    model = ask(replay, "adapt", "B").model
                    wait_for(lambda: model.encode() in file.read_bytes())
                    wait_for(lambda: python._engine.model_of("B") == model)
                    handle.reload(file)
                    got = results(handle, parts[1])
                    assert_same(got, results(python, parts[1]))
                    assert model in {each[9] for each in got if isinstance(each, tuple)}
            finally:
                exporter.terminate()


@pytest.mark.parametrize("horizons", [None, "1s,2s"])
def test_a_new_base_keeps_the_windows_and_brings_its_warmed_blend(horizons, opened, written):
    rows = troubled(market(("A",), 2500, trades=True), 2)
    base = with_horizons(OTHER_BASE, parse_horizons(horizons)) if horizons else OTHER_BASE
    warmer = Forecaster(base)
    results(warmer, rows[:5000])
    states = warmer._engine.export()
    learnt = {name: states[name] for name in LEARNT if name != "stacks"}
    states = replace(states, tables=learnt).without_waiting()
    python = Forecaster()
    with opened(written("first")) as handle:
        assert_same(results(handle, rows[:5000]), results(python, rows[:5000]))
        handle.reload(written("next", base, learnt=[states]))
        python._take(Changes(0.0, base=base, learnt={"A": states}))
        got = results(handle, rows[5000:])
        assert_same(got, results(python, rows[5000:]))
    first = next(each for each in got if each != "None")
    assert first[9] == base.id and first[-1] != "warming_up"


def test_a_file_that_does_not_fit_is_refused_and_the_old_models_serve_on(opened, written, tmp_path):
    whole = written("whole").read_bytes()
    Forecaster().save(tmp_path / "saved")
    files = {
        "checksum fails": whole[:-100],
        "another build": image(Contents(BASE, 30.0, "all"), "0" * 16),
        "not a file of `streamer export`": (tmp_path / "saved").read_bytes(),
        "another sample": written("sampled", sample="5").read_bytes(),
    }
    rows = market(("A",), 20)
    with opened(tmp_path / "whole") as handle:
        handle.reload(written("other", OTHER_BASE))
        for cause, content in files.items():
            (tmp_path / "bad").write_bytes(content)
            with pytest.raises(OSError, match=cause):
                handle.reload(tmp_path / "bad")
        assert results(handle, rows)[-1][9] == OTHER_BASE.id


@pytest.mark.parametrize("sanitiser", ["address,undefined", "thread"])
def test_abuse_under_a_sanitiser(sanitiser, exported, written, tmp_path):
    flags = (f"-fsanitize={sanitiser}", "-fno-sanitize-recover=all", "-g")
    (tmp_path / library.NAME).write_bytes(Target.of(None).library(flags))
    abuse = built(HERE / "abuse.c", tmp_path, tmp_path / "abuse", "-I", exported, *flags)
    adapter = Prepared.of(BASE, made_up_adapter(BASE, "A"))
    first = written("first", markets=[Market("A", "UTC", "09:00-17:00")], adapters={"A": adapter})
    files = (first, written("other", OTHER_BASE), tmp_path / "scratch")
    rounds = "30" if sanitiser == "thread" else "200"
    # The thread sanitiser of older compilers fails where addresses are widely randomised.
    command = [program("setarch"), "--addr-no-randomize", abuse, *files, rounds]
    assert subprocess.check_output(command, text=True) == "done\n"


def test_a_tick_makes_no_system_call_and_allocates_nothing(exported, written, tmp_path):
    sealed = built(HERE / "sealed.c", exported, tmp_path / "sealed")
    files = (written("first", sample="1s"), written("other", OTHER_BASE, sample="1s"))
    predicted, model = subprocess.check_output([sealed, *files], text=True).split()
    assert int(predicted) > 1400 and model == OTHER_BASE.id


def test_the_library_needs_nothing_but_the_c_library(exported):
    listed = subprocess.check_output([program("nm"), "-D", exported / library.NAME], text=True)
    needed = re.findall(r" U (\S+)", listed)
    assert needed and all("@GLIBC" in name for name in needed)


def test_the_header_has_the_codes_and_qualities_of_the_source():
    header = library.HEADER.read_text()
    codes = re.findall(r"^    LOB_(\w+)", header.partition("enum lob_direction")[0], re.MULTILINE)
    assert [each.lower() for each in codes if each != "PREDICTED"] == list(calls.CODES)
    assert tuple(map(str.lower, re.findall(r"LOB_QUALITY_(\w+)", header))) == QUALITIES


@pytest.mark.parametrize("language", ["c", "c++", "rust"])
def test_the_examples_print_what_python_gives(language, exported, tmp_path):
    out = tmp_path / "quote"
    if language == "rust":
        linking = ["-L", exported, "-C", f"link-arg=-Wl,-rpath,{exported}", "-o", out]
        source = ["--edition", "2021", ROOT / "examples" / "quote.rs"]
        subprocess.run([program("rustc"), *source, *linking], check=True)
    else:
        compiler = program({"c": "cc", "c++": "c++"}[language])
        built(ROOT / "examples" / "quote.c", exported, out, compiler=compiler)
    printed = subprocess.check_output([out, exported / "forecaster.lob"], text=True).splitlines()
    python = Forecaster()
    for tick in range(12):
        ts_ns = 1_700_000_000 * SECOND + tick * SECOND // 10
        python.trade("BTC", ts_ns, 100.02, 3, "buy")
        p = python.update(
            "BTC", ts_ns, [(100.01, 9 + tick), (100, 20)], [(100.02, 4), (100.03, 15)]
        )
    assert printed[0].startswith("warming_up: ") and len(printed) == 12
    assert (
        printed[-1] == f"in 1000 ms: {p.expected_bps_1s:+.4f} bps, sigma {p.sigma_bps_1s:.4f}, wait"
    )


def test_a_processor_that_lacks_an_extension_is_refused(exported, monkeypatch, tmp_path):
    """No processor has both AVX2 and AMD's old XOP, which stands in for one that ours lacks."""
    own = Target.of(None)
    code = own._object_file(tmp_path)
    monkeypatch.setattr(Target, "_object_file", lambda *_: code)
    (tmp_path / "lib.so").write_bytes(replace(own, extensions=("avx2", "xop")).library())
    with pytest.raises(OSError, match=r"^(xop|avx2): this processor lacks it"):
        Handle(tmp_path / "lib.so", exported / "forecaster.lob")


def test_export_says_what_it_lacks(monkeypatch, tmp_path):
    assert "avx2" in Target.of("x86-64-v3").extensions and not Target.of("x86-64").extensions
    for arguments, cause in [
        ((None, tmp_path, "abacus", None, False), "does not know the processor 'abacus'"),
        ((None, tmp_path, None, None, True), "--follow needs a store"),
        ((str(tmp_path / "nothing"), tmp_path, None, None, False), "nothing"),
    ]:
        with pytest.raises(StreamerError, match=cause):
            exporting.export(*arguments)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(StreamerError, match="needs a C compiler"):
        exporting.export(None, tmp_path, None, None, False)
    assert not list(tmp_path.iterdir())
