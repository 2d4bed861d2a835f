import numpy as np
import pytest
import safetensors.numpy
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import FORMAT, Card, Model, merge, with_horizons
from adapters.spec import parse_horizons
from adapters.training import initial_model
from adapters.training.autograd import torch_forward
from tests.adapters.books import SMALL

BASE = initial_model(SMALL, 0)
DATA = BASE.to_bytes()


def test_a_model_survives_its_file():
    loaded = Model.from_bytes(DATA)
    assert (loaded.id, loaded.card, loaded.to_bytes()) == (BASE.id, BASE.card, DATA)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"not a model at all",
        DATA[:100],
        DATA[:-1],
        DATA + b"0",
        safetensors.numpy.save({"other": np.ones(3)}),
    ],
    ids=["empty", "text", "head", "cut short", "too long", "another program's"],
)
def test_what_is_not_a_whole_model_is_refused(data):
    with pytest.raises(ModelError, match="damaged"):
        Model.from_bytes(data)


def test_no_flipped_bit_gives_another_model():
    refused = 0
    for place in [*range(1_500), *range(1_500, len(DATA), 50)]:
        damaged = bytearray(DATA)
        damaged[place] ^= 1
        try:
            assert Model.from_bytes(bytes(damaged)).to_bytes() == DATA
        except ModelError:
            refused += 1
    assert refused > 1_400


def test_a_newer_format_is_refused():
    with pytest.raises(ModelError, match="newer"):
        Model.from_bytes(Model(replace(BASE.card, format=FORMAT + 1), BASE.weights).to_bytes())


def test_an_adapter_merges_only_with_its_own_base():
    with pytest.raises(ModelError, match="was trained on"):
        merge(initial_model(SMALL, 1), Model(Card(SMALL, base=BASE.id), {}))


def test_other_horizons_take_the_nearest_heads_and_keep_the_classes():
    base = initial_model(replace(SMALL, horizons=parse_horizons("100ms,1s,5s,30s")), 0)
    derived = with_horizons(base, parse_horizons("250ms,2s,60s"))
    windows = np.random.default_rng(0).normal(size=(5, 10, 64))
    wanted = torch_forward(base)(windows)[:, [0, 1, 2, 3, 4, 6]]
    np.testing.assert_allclose(torch_forward(derived)(windows), wanted, atol=1e-6)
    assert with_horizons(base, base.spec.horizons) is base
    with pytest.raises(ModelError, match="train another base"):
        with_horizons(BASE, base.spec.horizons)


def test_horizons_are_sorted_and_named_in_one_way():
    fields = [horizon.field for horizon in parse_horizons("2000ms, 1500ms,2s")]
    assert fields == ["expected_bps_1500ms", "expected_bps_2s"]


@pytest.mark.parametrize(
    "text", ["", "5", "0s", "1.5s", "1s,", "1m", "3601s", "1s,2s,3s,4s,5s,6s,7s,8s,9s"]
)
def test_wrong_horizons_are_refused(text):
    with pytest.raises(ValueError, match="must be"):
        parse_horizons(text)
