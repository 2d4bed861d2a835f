import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from msgspec import structs

from adapters.model import Model
from adapters.recipe import PAPER_SPEC
from replay.market.checks import SAMPLED_OUT
from replay.wire.decoder import Decoder
from streamer import Forecaster, load_model
from streamer.engine import records
from streamer.errors import StreamerError
from tests.api.ticks import as_dicts, feed, sides
from tests.engine.runs import base, run
from tests.markets import START, engine, ladder, made_up_adapter, market, random_model


def damaged_market(seed):
    """Books and trades with repeats, faults, wild times, a pause and a clock that steps back."""
    random = np.random.default_rng(seed)
    rows = market(("A", "B", "C"), 500, seed=seed, trades=True)
    rows = rows[np.sort(random.integers(0, len(rows), len(rows)))]
    rows.ts_ns[len(rows) // 3 :] += 10**13
    rows.ts_ns[len(rows) // 2 :] -= 10**10
    rows.ts_ns += (random.random(len(rows)) < 0.01) * random.choice([-(10**9), 10**16], len(rows))
    rows.levels[random.random(len(rows)) < 0.02, 1] = -1
    rows.trade[rows.is_trade & (random.random(len(rows)) < 0.05), 0] = np.nan
    rows.trade[rows.is_trade & (random.random(len(rows)) < 0.2), 2] = 0
    return rows


@pytest.mark.parametrize("sample", ["all", "changed", "3", "first:25ms"])
@pytest.mark.parametrize("seed", range(2))
def test_it_gives_the_engines_predictions_bit_for_bit(seed, sample):
    rows = damaged_market(seed)
    wanted = records.predictions(run(engine(base(), sample), rows))
    assert len(wanted) > 100
    assert feed(Forecaster(base(), sample=sample), rows) == as_dicts(wanted)


def test_under_a_clock_a_book_gives_the_newest_tick_that_no_call_has_given():
    rows = damaged_market(0)
    rows.origin = np.arange(len(rows))
    served = engine(base(), "40ms")
    wanted = []
    owed = {}
    for row in range(len(rows)):
        symbol = rows.symbols[rows.symbol_id[row]]
        step, sequenced = served.process(rows[row : row + 1])
        if len(step):
            owed[symbol] = as_dicts(records.predictions(step))[-1:]
        refused = sequenced.dropped[sequenced.reasons != SAMPLED_OUT]
        is_refused = sequenced.is_holding or (len(refused) and row in refused.origin)
        if not rows.is_trade[row] and not is_refused:
            run_start = served.sequencer.numbering.rows["run"][served.slot_of[symbol]]
            wanted += [each for each in owed.pop(symbol, []) if each["seq"] >= run_start]
    assert len(wanted) > 100
    assert feed(Forecaster(base(), sample="40ms"), rows) == wanted


def test_no_tick_is_lost_because_a_trade_ended_it():
    books = ladder(100 + np.arange(60) % 3, 0.01 + 0.1 * np.arange(60))
    forecaster = Forecaster(base(), sample="100ms")
    given = []
    for ts_ns, book in zip(books.ts_ns.tolist(), books.levels, strict=True):
        forecaster.trade("A", ts_ns - 1, 100, 1)
        given.append(forecaster.update("A", ts_ns, *sides(book)))
    assert [each.seq for each in given if each] == [*range(9, 59)]
    assert forecaster.update("A", ts_ns + 1, *sides(book)) is None


def test_a_loaded_adapter_serves_beside_its_base_as_in_the_daemon(tmp_path):
    adapter = made_up_adapter(base(), "A")
    for model in (base(), adapter):
        (tmp_path / f"{model.id}.safetensors").write_bytes(model.to_bytes())
    rows = market(("A",), 400, trades=True)
    served = engine(base())
    served.swap("A", adapter)
    forecaster = Forecaster(load_model(tmp_path / f"{adapter.id}.safetensors"))
    assert feed(forecaster, rows) == as_dicts(records.predictions(run(served, rows)))


@pytest.mark.parametrize(
    "form",
    [
        lambda side: side.tolist(),
        lambda side: [(str(price), str(size)) for price, size in side.tolist()],
        lambda side: np.asfortranarray(side[::-1]),
        lambda side: np.vstack([side, np.zeros((5, 2))]),
        lambda side: np.frombuffer(side.tobytes()).reshape(-1, 2),
        lambda side: np.frombuffer(b"." + side.tobytes(), offset=1).reshape(-1, 2),
        lambda side: side.astype(">f8"),
        lambda side: side.astype(object),
    ],
    ids=["lists", "text", "reversed", "padded", "read-only", "unaligned", "big-endian", "objects"],
)
def test_any_form_of_a_side_gives_the_same(form):
    books = market(("A",), 30)
    forecaster = Forecaster(base())
    for ts_ns, book in zip(books.ts_ns, books.levels, strict=True):
        prediction = forecaster.update("A", ts_ns, *map(form, sides(book)))
    assert structs.asdict(prediction) == feed(Forecaster(base()), books)[-1]


def test_thin_books_and_milliseconds_give_what_their_messages_give():
    books = market(("A",), 40)
    forecaster = Forecaster(base())
    messages = []
    for ts_ms, book in zip((books.ts_ns // 10**6).tolist(), books.levels, strict=True):
        bids, asks = (side[:3].tolist() for side in sides(book))
        bids[1][1] = 0
        messages.append(json.dumps({"symbol": "A", "ts": ts_ms, "bids": bids, "asks": asks}))
        prediction = forecaster.update("A", ts_ms, bids, asks)
    decoded = Decoder().decode([message.encode() for message in messages]).books
    wanted = as_dicts(records.predictions(run(engine(base()), decoded)))
    assert structs.asdict(prediction) == wanted[-1]


@pytest.mark.parametrize(
    ("seconds", "bids", "asks", "reason"),
    [
        (19.5, [(101, 1)], [(100, 1)], "crossed: the best bid is above the best ask"),
        (19.5, [], [(100, 1)], "empty_side"),
        (19.5, [(99, np.nan)], [(100, 1)], "not_finite"),
        (19.5, [(99, -1)], [(100, 1)], "negative_size"),
        (19.5, [(-99, 1)], [(100, 1)], "bad_price"),
        (10**6, [(99, 1)], [(100, 1)], "held"),
        (-5, [(99, 1)], [(100, 1)], "held"),
        (-(10**10), [(99, 1)], [(100, 1)], "bad_time"),
        (10**15, [(99, 1)], [(100, 1)], "bad_time"),
    ],
)
def test_a_bad_tick_gives_none_and_its_reason_and_spoils_nothing(seconds, bids, asks, reason):
    books = ladder(100 + np.arange(30) % 4)
    forecaster = Forecaster(base())
    before = feed(forecaster, books[:20])
    assert forecaster.update("A", START + int(seconds * 10**9), bids, asks) is None
    assert forecaster.reason.startswith(reason)
    assert before + feed(forecaster, books[20:]) == feed(Forecaster(base()), books)
    assert forecaster.reason is None


def test_it_says_that_it_is_warming_up_and_why_a_trade_is_dropped():
    forecaster = Forecaster(base())
    assert feed(forecaster, ladder(100 + np.arange(9))) == []
    assert forecaster.reason == "warming_up: a prediction needs 10 events of one run"
    assert forecaster.trade("A", START, 100, 1, "BUY") is True
    assert forecaster.trade("A", START, 100, -1, -1) is False
    assert forecaster.reason == "negative_size: a size is negative"


SIDE = np.array([[100.0, 1.0]])


@pytest.mark.parametrize(
    ("call", "arguments", "error", "words"),
    [
        ("update", ("A", START, np.ones((2, 10)), SIDE), ValueError, r"bids .* not \(2, 10\)"),
        ("update", ("A", START, SIDE, np.ones(20)), ValueError, r"asks .* \(levels, 2\)"),
        ("update", ("A", START, [(1, 2), (3,)], SIDE), TypeError, "bids must be pairs"),
        ("update", ("A", START, {100: 1}, SIDE), TypeError, "bids must be pairs"),
        ("update", ("A", START, None, SIDE), ValueError, "bids must have the shape"),
        ("update", ("A", 1.7e18, SIDE, SIDE), TypeError, "ts_ns must be whole nanoseconds"),
        ("update", (7, START, SIDE, SIDE), TypeError, "symbol must be a name"),
        ("trade", ("A", START, 100, 1, "long"), ValueError, "side must be"),
        ("trade", ("A", START, None, 1, "buy"), TypeError, "price and size must be numbers"),
    ],
)
def test_wrong_shapes_and_types_raise(call, arguments, error, words):
    books = ladder(100 + np.arange(30) % 4)
    forecaster = Forecaster(base())
    before = feed(forecaster, books[:20])
    with pytest.raises(error, match=words):
        getattr(forecaster, call)(*arguments)
    assert before + feed(forecaster, books[20:]) == feed(Forecaster(base()), books)


def test_a_model_takes_the_sampling_that_it_was_trained_on_and_no_other():
    sampled = Model(structs.replace(base().card, sample="1s"), base().weights)
    books = market(("A",), 2000)
    times = [prediction["ts"] for prediction in feed(Forecaster(sampled), books)]
    assert set(np.diff(times)) == {10**9}
    Forecaster(sampled, sample="1000ms")
    with pytest.raises(StreamerError, match="trained with sample='1s', so it cannot serve 'all'"):
        Forecaster(sampled, sample="all")


def test_a_model_that_needs_published_labels_is_refused():
    with pytest.raises(StreamerError, match="FI-2010"):
        Forecaster(random_model(structs.replace(PAPER_SPEC, input="features")))


def test_many_symbols_come_and_go_without_disturbing_one_that_stays():
    books = market(("A",), 300)
    forecaster = Forecaster(base())
    got = []
    for row in range(len(books)):
        got += feed(forecaster, books[row : row + 1])
        feed(forecaster, ladder([5, 6], symbol=f"passing-{row}"))
        forecaster.forget(f"passing-{row - 40}")
    assert got == feed(Forecaster(base()), books)


def test_threads_may_share_it():
    markets = [market([f"{name}{number}" for number in range(20)], 30) for name in "ABCD"]
    shared = Forecaster(base())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            got = list(pool.map(partial(feed, shared), markets))
    finally:
        sys.setswitchinterval(interval)
    assert got == [feed(Forecaster(base()), books) for books in markets]


def test_a_tick_keeps_no_memory():
    books = market(("A",), 3000, trades=True)
    forecaster = Forecaster(base())
    feed(forecaster, books[:1000])
    tracemalloc.start()
    feed(forecaster, books[1000:])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20_000


@pytest.mark.slow
def test_it_never_imports_torch_and_compiles_nothing_once_it_has_started():
    script = """
import sys
import numpy as np
from numba.core import event
import streamer

forecaster = streamer.Forecaster()
with event.install_recorder("numba:compile") as compiling:
    for tick in range(30):
        book = np.array([[101.0 + tick % 3, 5, 99, 7]])
        forecaster.trade("A", 1_700_000_000_000 + tick, 100, 1, None)
        prediction = forecaster.update("A", 1_700_000_000_000 + tick, book[:, 2:], [(102, 3)])
assert prediction.seq == 29 and not compiling.buffer and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
