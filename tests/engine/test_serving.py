import numpy as np
import pytest

from adapters.model import Model, merge
from adapters.recipe import CNN, PAPER_SPEC
from adapters.serving import scoreboard, watch, windows
from adapters.serving.bank import bank_for
from adapters.spec import Layer, Spec
from adapters.training import initial_model, probabilities
from streamer import load_model
from tests.markets import made_up_adapter


def random_model(layers, seed):
    model, random = initial_model(Spec(layers), seed), np.random.default_rng(seed)
    moved = {
        name: random.uniform(0, 1, 1)
        if name.endswith("lam")
        else weight + random.normal(0, 0.05, weight.shape)
        for name, weight in model.weights.items()
    }
    for name in [name for name in moved if name.endswith(".w")]:
        np.fill_diagonal(moved[name], 1 / len(moved[name]))
    return Model(model.card, {name: weight.astype(np.float32) for name, weight in moved.items()})


def random_layers(seed):
    random = np.random.default_rng(seed)
    hidden = [
        Layer(
            str(random.choice(["bl", "tabl"])),
            int(random.integers(1, 150)),
            int(random.integers(1, 14)),
        )
        for _ in range(seed % 4)
    ]
    return (*hidden, Layer(str(random.choice(["bl", "tabl"])), 3, 1))


def served(bank, row_of, slot, inputs, shadow=False):
    seq = np.array([np.sum(slot[:event] == owner) for event, owner in enumerate(slot)])
    state, moments = windows.new_state(len(row_of)), windows.new_moments(len(row_of))
    tape, full = windows.advance(state, moments, slot, seq, np.zeros_like(seq), inputs)
    out = np.full((len(slot), 3), np.nan, np.float32)
    bank.forward(np.array(row_of, np.int32), tape, full, shadow, out)
    return out


def by_torch(model, inputs):
    return probabilities(
        model, np.stack([inputs[start : start + 10] for start in range(len(inputs) - 9)])
    )


@pytest.mark.parametrize(
    "layers", [Spec().layers, PAPER_SPEC.layers, CNN, *map(random_layers, range(16))]
)
def test_the_kernel_equals_torch_in_any_topology(layers):
    model, inputs = (
        random_model(layers, 1),
        np.random.default_rng(0).normal(size=(150, 40)).astype(np.float32),
    )
    got = served(bank_for(model), [0], np.zeros(150, np.int32), inputs)
    assert np.isnan(got[:9]).all()
    np.testing.assert_allclose(got[9:], by_torch(model, inputs), atol=1e-5, rtol=0)


def test_each_slot_has_its_own_model_and_the_shadow_pass_the_base():
    base, random = load_model(), np.random.default_rng(1)
    adapted, bank = merge(base, made_up_adapter(base, "B")), bank_for(base)
    bank.put(2, adapted)
    slot, inputs = (
        random.integers(0, 2, 300).astype(np.int32),
        random.normal(size=(300, 40)).astype(np.float32),
    )
    got, shadow = (
        served(bank, [0, 2], slot, inputs),
        served(bank, [0, 2], slot, inputs, shadow=True),
    )
    np.testing.assert_allclose(got[slot == 0][9:], by_torch(base, inputs[slot == 0]), atol=1e-5)
    np.testing.assert_allclose(got[slot == 1][9:], by_torch(adapted, inputs[slot == 1]), atol=1e-5)
    np.testing.assert_allclose(shadow[slot == 1][9:], by_torch(base, inputs[slot == 1]), atol=1e-5)
    assert np.abs(got - shadow)[slot == 1][9:].max() > 0.01


def blocks(seed, slots=2000):
    noise = (
        np.random.default_rng(seed)
        .normal(0, 0.08, (slots, scoreboard.BLOCKS, 2))
        .astype(np.float32)
    )
    return noise, np.full((slots, 2), scoreboard.BLOCKS)


def test_noise_is_neither_drift_nor_a_bad_adapter():
    assert np.count_nonzero(watch.fall_in_skill(*blocks(0))) <= 1
    assert np.count_nonzero(watch.worse_than_base(*blocks(0))) <= 1


def test_a_lasting_fall_is_drift_but_one_wild_block_is_not():
    lasting, counts = blocks(1)
    wild = lasting.copy()
    lasting[:, -watch.RECENT_BLOCKS :, scoreboard.SKILL] -= 0.5
    wild[:, -1, scoreboard.SKILL] -= 4
    assert watch.fall_in_skill(lasting, counts).all()
    assert not watch.fall_in_skill(wild, counts).any()


def test_an_adapter_is_judged_only_on_enough_blocks_of_its_own():
    figures, counts = blocks(2)
    figures[:, :, scoreboard.GAIN] -= 0.2
    assert watch.worse_than_base(figures, counts) == pytest.approx(0.2, abs=0.06)
    assert not watch.worse_than_base(figures, counts // 8).any()
