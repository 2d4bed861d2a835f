import numpy as np
import pytest
from msgspec.structs import replace

from adapters.recipe import ADAPTER, DEFAULT_SPEC
from adapters.spec import Layer, parse_horizons
from adapters.training import initial_model, passes
from adapters.training.autograd import Autograd
from adapters.training.backprop import Backprop
from adapters.training.descent import Descent
from adapters.training.network import AdaptedNetwork, Network
from adapters.training.samples import Samples
from tests.adapters.books import market

pytestmark = pytest.mark.slow

ODD_SIZES = replace(
    DEFAULT_SPEC,
    layers=(Layer("bl", 16, 7), Layer("bl", 80, 3), Layer("tabl", 3, 1)),
    horizons=parse_horizons("1s,2s,3s,4s,5s,6s,7s,90s"),
)


def disturbed(spec, adapted, batch):
    """A descent whose trained weights are all away from their start."""
    base = initial_model(spec, 0)
    recipe = replace(ADAPTER, batch=batch)
    network = AdaptedNetwork(base, recipe, 0) if adapted else Network(base)
    descent = Descent(network, Samples.of(base, [market(400, trades=True)]), recipe, 0)
    noise = np.random.default_rng(1).normal(0, 0.1, len(network.vector))
    network.vector += noise.astype(np.float32)
    return descent


@pytest.mark.parametrize("spec", [DEFAULT_SPEC, ODD_SIZES])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("batch", [21, 75])
def test_the_compiled_gradient_is_torchs(spec, adapted, batch):
    ours, theirs = disturbed(spec, adapted, batch), disturbed(spec, adapted, batch)
    assert isinstance(ours.passes, Backprop)
    theirs.passes = Autograd(theirs.network)
    cuts = np.cumsum([weight.size for weight in ours.network.trained.values()])[:-1]
    for ends in (ours.samples.ends[:batch], ours.samples.ends[-batch:]):
        got, expected = (
            np.split(each.passes.gradient(each.samples, ends, each.augmentation), cuts)
            for each in (ours, theirs)
        )
        for name, one, other in zip(ours.network.trained, got, expected, strict=True):
            if batch <= passes.CHUNK or not name.startswith("0.w2"):  # which is sampled
                np.testing.assert_allclose(one, other, atol=2e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("spec", [DEFAULT_SPEC, ODD_SIZES])
def test_the_compiled_forward_pass_is_torchs(spec):
    descent = disturbed(spec, True, 64)
    inputs, ends = descent.samples.inputs, descent.samples.ends
    expected = Autograd(descent.network).forward(inputs, ends)
    np.testing.assert_allclose(descent.passes.forward(inputs, ends), expected, atol=1e-4)
