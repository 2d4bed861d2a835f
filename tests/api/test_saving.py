"""`save` and `load` go on exactly, and `gap` keeps what has been learnt."""

import logging
import zlib

import msgspec
import numpy as np
import pytest

from replay.market.hours import Market
from streamer import Forecaster, load_model
from streamer.api import saving
from streamer.errors import StreamerError
from tests.api.ticks import feed
from tests.local import ask, local, swapping
from tests.markets import SECOND, made_up_adapter, market


@pytest.mark.parametrize("seed", range(4))
def test_a_loaded_forecaster_goes_on_exactly_wherever_it_was_saved(seed, tmp_path):
    random = np.random.default_rng(seed)
    rows = market(("A", "B"), 700, seed=seed, trades=True)
    pause = random.integers(100, len(rows))
    rows.ts_ns[pause:] += 3600 * SECOND
    base = load_model()
    adapter = made_up_adapter(base, "A", seed)
    for model in (base, adapter):
        (tmp_path / f"{model.id}.safetensors").write_bytes(model.to_bytes())
    model = load_model(tmp_path / f"{(base, adapter)[seed % 2].id}.safetensors")
    given = {"sample": ("all", "all", "3", "20ms")[seed], "pause_minutes": 5}
    wanted = feed(Forecaster(model, **given), rows)

    forecaster = Forecaster(model, **given)
    for file in tmp_path.iterdir():
        file.unlink()
    got = []
    for part in np.split(
        np.arange(len(rows)), sorted([1, pause + 1, *random.integers(len(rows), size=3)])
    ):
        got += feed(forecaster, rows[part])
        forecaster.save(tmp_path / "state")
        forecaster = Forecaster.load(tmp_path / "state")
    assert got == wanted and [file.name for file in tmp_path.iterdir()] == ["state"]


@pytest.mark.slow
def test_the_file_holds_all_that_a_followed_store_gave(tmp_path):
    rows = market(("A", "B"), 3300)
    hours = [Market("*", "UTC", "00:00-23:59")]
    with local(tmp_path / "store", swapping(0.1), adapt=False, markets=hours) as replay:
        replay.serve(rows[:6200])
        adapter = ask(replay, "adapt", "B").model
    with Forecaster.follow(tmp_path / "store") as followed:
        feed(followed, rows[6200:6300][rows.symbol_id[6200:6300] == 0])
        followed.save(tmp_path / "state")
        wanted = feed(followed, rows[6300:])
    loaded = Forecaster.load(tmp_path / "state")
    assert feed(loaded, rows[6300:]) == wanted and adapter in {each["model"] for each in wanted}
    assert loaded._engine.markets == tuple(hours)


def test_a_damaged_foreign_or_later_file_is_refused_and_unknown_fields_are_not(tmp_path):
    path = tmp_path / "state"
    Forecaster().save(path)
    whole = path.read_bytes()
    opening, _, packed = whole[:-4].partition(b"\n")

    def with_fields(**fields):
        content = opening + b"\n" + msgspec.msgpack.encode(msgspec.msgpack.decode(packed) | fields)
        return content + zlib.crc32(content).to_bytes(4)

    for content, cause in (
        (whole[:-100], "damaged or cut short"),
        (whole[:900] + bytes([whole[900] ^ 1]) + whole[901:], "damaged or cut short"),
        (load_model().to_bytes(), "not a file of Forecaster.save"),
        (b"", "not a file of Forecaster.save"),
        (with_fields(format=saving.FORMAT + 1, models=0), "needs a newer lob-streamer"),
    ):
        path.write_bytes(content)
        with pytest.raises(StreamerError, match=cause):
            Forecaster.load(path)
    path.write_bytes(with_fields(something_new=1))
    assert feed(Forecaster.load(path), market(("A",), 12))
    with pytest.raises(StreamerError, match="cannot be read: No such file"):
        Forecaster.load(tmp_path / "missing")
    with pytest.raises(StreamerError, match="cannot be written: No such file"):
        Forecaster().save(tmp_path / "missing" / "state")


@pytest.mark.parametrize("symbol", ["A", None])
def test_a_gap_opens_a_run_and_keeps_what_was_learnt(symbol):
    rows = market(("A",), 6000)
    forecaster = Forecaster()
    before = feed(forecaster, rows[:5800])
    forecaster.gap(symbol)
    forecaster.gap("never seen")
    after = feed(forecaster, rows[5900:])
    assert before[-1]["quality"] == "ok"
    assert (len(after), after[0]["seq"], after[0]["quality"]) == (100 - 9, 5809, "after_gap")
    assert forecaster._engine.export()["blend"]["sample"]["outcomes"][0, 0] > 100


def test_a_symbol_that_the_followed_store_does_not_know_is_warming_up_and_logged_once(
    tmp_path, caplog
):
    with local(tmp_path, adapt=False) as replay:
        replay.serve(market(("BTC-USD",), 30))
    with Forecaster.follow(tmp_path) as forecaster, caplog.at_level(logging.WARNING, "streamer"):
        feed(forecaster, market(("BTC-USD",), 30))
        for _ in range(2):
            assert {each["quality"] for each in feed(forecaster, market(("BTCUSD",), 30))} == {
                "warming_up"
            }
            forecaster.forget("BTCUSD")
    (message,) = caplog.messages
    assert "no symbol 'BTCUSD'" in message and message.endswith("BTC-USD")
