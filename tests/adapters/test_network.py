import numpy as np
import pytest
import torch
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import Card, Model, merge
from adapters.recipe import ADAPTER, CNN, PAPER_SPEC
from adapters.spec import Layer, Spec
from adapters.training import initial_model
from adapters.training.adam import Adam
from adapters.training.autograd import Autograd, torch_forward
from adapters.training.network import AdaptedNetwork, Network, views
from tests.adapters.books import SMALL

WINDOWS = np.random.default_rng(0).normal(size=(33, 10, 40)).astype(np.float32)
X = torch.from_numpy(WINDOWS).transpose(0, 1).contiguous()
every_spec = pytest.mark.parametrize(
    "spec", [SMALL, Spec(), PAPER_SPEC, Spec(CNN)], ids=["small", "ours", "paper", "cnn"]
)


def probabilities(model, windows):
    return torch_forward(model)(windows)[:, :3]


def random_base(spec):
    model, random = initial_model(spec, 0), np.random.default_rng(1)
    noise = {
        name: random.normal(0, 0.05, weight.shape).astype(weight.dtype)
        for name, weight in model.weights.items()
    }
    return Model(model.card, {name: weight + noise[name] for name, weight in model.weights.items()})


def random_adapter(base, strategy):
    network = AdaptedNetwork(base, replace(ADAPTER, strategy=strategy), 0)
    random = np.random.default_rng(0)
    for weight in network.trained.values():
        weight += 0.05 * random.standard_normal(weight.shape, np.float32)
    return network


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


def by_the_equations(model, window):
    """Eqs. 1-5 and 22 on one window, as the paper writes them."""
    x = window.T.astype(np.float64)
    for index, layer in enumerate(model.spec.layers):
        own = {
            name.split(".")[1]: weight
            for name, weight in model.weights.items()
            if name.startswith(f"{index}.")
        }
        x = np.maximum(x, 0) if index else x
        if layer.kind == "conv":
            x = np.einsum(
                "ndt,dst->ns",
                own["filters"],
                np.lib.stride_tricks.sliding_window_view(x, layer.steps, 1),
            )
        else:
            x = own["w1"] @ x
            if layer.kind == "tabl":
                x = own["lam"] * x * softmax(x @ own["w"]) + (1 - own["lam"]) * x
            x = x @ own["w2"]
        x = x + own["bias"]
    return softmax(x[:, 0])


@every_spec
def test_a_batch_equals_the_equations_window_by_window(spec):
    base = random_base(spec)
    np.testing.assert_allclose(
        probabilities(base, WINDOWS), [by_the_equations(base, w) for w in WINDOWS], atol=1e-5
    )


@every_spec
@pytest.mark.parametrize("strategy", ["is1", "is2"])
def test_an_adapter_starts_as_a_no_op(spec, strategy):
    base = random_base(spec)
    fresh = AdaptedNetwork(base, replace(ADAPTER, strategy=strategy), 0)
    assert torch.equal(Autograd(fresh)(X), Autograd(Network(base))(X))


@every_spec
def test_merged_equals_unmerged(spec):
    base = random_base(spec)
    network = random_adapter(base, "is2")
    merged = probabilities(merge(base, Model(Card(spec, base=base.id), network.arrays())), WINDOWS)
    np.testing.assert_allclose(merged, Autograd(network)(X).softmax(1).detach(), atol=1e-5)
    assert abs(merged - probabilities(base, WINDOWS)).max() > 1e-3


@every_spec
def test_is1_and_is2_have_equal_outputs_and_gradients(spec):
    results = []
    for strategy in ("is1", "is2"):
        network = Autograd(random_adapter(random_base(spec), strategy))
        logits = network(X)
        results.append(
            [logits, *torch.autograd.grad(logits.square().mean(), list(network.trained.values()))]
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert all(gradient.abs().max() > 0 for gradient in results[0])


@pytest.mark.parametrize(("spec", "count"), [(PAPER_SPEC, 17_914), (Spec(CNN), 17_207)])
def test_the_papers_networks_have_their_sizes(spec, count):
    assert (
        sum(
            weight.size
            for name, weight in initial_model(spec, 0).weights.items()
            if name[0].isdigit()
        )
        == count
    )


def test_a_network_must_end_in_three_classes():
    with pytest.raises(ModelError, match="must end in 3 features"):
        initial_model(Spec((Layer("bl", 8, 2),)), 0)


def test_no_windows_give_no_probabilities():
    assert probabilities(random_base(SMALL), WINDOWS[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("peer", "decay", "penalty"), [(torch.optim.AdamW, 0.3, 0.0), (torch.optim.Adam, 0, 0.3)]
)
def test_our_adam_equals_torchs(peer, decay, penalty):
    theirs = [X[0].clone(), X[1, 0].clone()]
    vector = np.concatenate([each.numpy() for each in theirs], axis=None)
    arrays = views(vector, {"matrix": theirs[0].numpy(), "vector": theirs[1].numpy()})
    adam = Adam(vector, decay, np.full_like(vector, penalty))
    ours = [torch.from_numpy(array).requires_grad_() for array in arrays.values()]
    optimizer = peer([w.requires_grad_() for w in theirs], 0.01, weight_decay=0.3)
    for _ in range(20):
        parts = torch.autograd.grad((ours[0] @ ours[1]).square().mean(), ours)
        adam.step(torch.cat([part.flatten() for part in parts]).numpy(), 0.01)
        optimizer.zero_grad()
        (theirs[0] @ theirs[1]).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours, theirs)
