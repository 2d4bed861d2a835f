import numpy as np
import pytest
import safetensors.numpy
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import FORMAT, Card, Model, merge
from adapters.training import initial_model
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
