"""How fast an adapter trains: python -m benchmarks.training

Each contender takes whole steps (batch, forward, backward, Adam) on one thread, on the same windows
of a simulated market. They take turns, and time is the processor's, so that other work on the
machine favours none of them.
"""

import argparse
import time

import numpy as np
import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from torch.nn.functional import cross_entropy, mse_loss

from adapters.recipe import ADAPTER, CNN, DEFAULT_SPEC, PAPER_SPEC
from adapters.spec import CONTEXT, WIDTH, Spec
from adapters.training import initial_model
from adapters.training.descent import Descent
from adapters.training.network import AdaptedNetwork
from adapters.training.samples import Samples, windows_at
from benchmarks.forecasts.markets import histories_of
from benchmarks.peers import plain
from replay.simulator import simulate

NETWORKS = {"default": DEFAULT_SPEC, "the paper's": Spec(PAPER_SPEC.layers)}
BATCHES = (256, 512, 1024, 2048)
EVENTS = 50_000
WINDOWS_PER_TURN = 8_192


class PlainNetwork(torch.nn.Module):
    """The plain layers, with a context added to the first one's output where the spec has one."""

    def __init__(self, spec):
        super().__init__()
        self.first, *rest = plain.network(spec.network)
        self.rest = torch.nn.Sequential(*rest)
        outputs = spec.layers[0].features * spec.layers[0].steps
        self.context = plain.Matrix(torch.zeros(outputs, CONTEXT)) if spec.has_context else None

    def forward(self, windows, context):
        x = self.first(windows)
        if self.context:
            x = x + (context @ self.context().T).view(x.shape)
        return self.rest(x)


def our_step(spec, samples, recipe):
    descent = Descent(AdaptedNetwork(initial_model(spec, 0), recipe, 0), samples, recipe, 0)
    return lambda: descent.step(1e-3)


def plain_tensors(samples):
    """Windows (n, 40, 10), contexts, labels and moves, laid out beforehand in the peer's favour."""
    windows = torch.from_numpy(windows_at(samples.inputs[:, :WIDTH], samples.ends))
    windows = windows.permute(1, 2, 0).contiguous()
    contexts = torch.tensor(samples.inputs[samples.ends, WIDTH:])
    moves = torch.tensor(samples.moves[samples.ends]).nan_to_num()
    return windows, contexts, torch.tensor(samples.truth).long(), moves


def plain_step(spec, tensors, batch):
    network = plain.with_adapter(PlainNetwork(spec), ADAPTER.rank)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, 1e-3, fused=True)

    def step():
        rows = torch.randint(len(tensors[0]), (batch,))
        windows, contexts, labels, moves = (tensor.index_select(0, rows) for tensor in tensors)
        optimizer.zero_grad()
        outputs = network(windows, contexts)
        loss = cross_entropy(outputs[:, :3], labels)
        if spec.horizons:
            loss = loss + mse_loss(outputs[:, 3:], moves)
        loss.backward()
        optimizer.step()

    return step


def rate(step, batch):
    """Windows a second."""
    step()
    start = time.process_time()
    for _ in range(WINDOWS_PER_TURN // batch):
        step()
    return WINDOWS_PER_TURN / (time.process_time() - start)


def race(steps, batches, rounds):
    """(contenders, rounds) windows a second."""
    contenders = list(zip(steps, batches, strict=True))
    return np.array([[rate(*contender) for contender in contenders] for _ in range(rounds)]).T


def spread(values, form):
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"


def against_plain(histories, rounds):
    """Our default batch against the peer's best."""
    headings = ("Network", "Ours", "Plain PyTorch", "Its best batch", "Ratio")
    table = Table(*headings, title="Windows a second: median (range)")
    for name, spec in NETWORKS.items():
        samples = Samples.of(initial_model(spec, 0), histories)
        tensors = plain_tensors(samples)
        steps = [our_step(spec, samples, ADAPTER)]
        steps += [plain_step(spec, tensors, batch) for batch in BATCHES]
        ours, *theirs = race(steps, (ADAPTER.batch, *BATCHES), rounds)
        best = np.median(theirs, 1).argmax()
        rates = (spread(ours, ",.0f"), spread(theirs[best], ",.0f"))
        table.add_row(name, *rates, str(BATCHES[best]), spread(ours / theirs[best], ".1f"))
    return table


def kept_bytes(step):
    """The size of all that a forward pass keeps for the backward pass."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        step()
    return sum(storages.values())


def strategies(histories, rounds):
    """The paper's two ways of training an adapter, both in torch."""
    headings = ("Network", "Strategy", "µs a window", "MB kept for the backward pass")
    table = Table(*headings, title="IS1 and IS2")
    samples = Samples.of(initial_model(Spec(), 0), histories)
    for name, layers in {"the paper's": PAPER_SPEC.layers, "CNN": CNN}.items():
        recipes = [replace(ADAPTER, strategy=strategy) for strategy in ("is1", "is2")]
        steps = [our_step(Spec(layers), samples, recipe) for recipe in recipes]
        results = race(steps, [ADAPTER.batch] * 2, rounds)
        for recipe, step, rates in zip(recipes, steps, results, strict=True):
            figures = (spread(1e6 / rates, ".1f"), f"{kept_bytes(step) / 1e6:.2f}")
            table.add_row(name, recipe.strategy.upper(), *figures)
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    histories = histories_of(simulate(["SIM"], EVENTS, trades=True))
    console = Console(width=120)
    console.print(against_plain(histories, rounds))
    console.print(strategies(histories, rounds))


if __name__ == "__main__":
    main()
