"""How fast an adapter trains: python -m benchmarks.training

Each contender takes whole steps (batch, forward, backward, Adam) on one thread, on the same windows of a simulated
market. They take turns, and time is the processor's, so that other work on the machine favours none of them.
"""

import argparse
import time

import numpy as np
import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from adapters.recipe import ADAPTER, CNN, PAPER_SPEC
from adapters.spec import Spec
from adapters.training import initial_model
from adapters.training.descent import Descent
from adapters.training.network import AdaptedNetwork
from adapters.training.samples import Samples, windows_at
from benchmarks.peers import plain

NETWORKS = {"default": Spec(), "the paper's": Spec(PAPER_SPEC.layers)}
BATCHES = (256, 512, 1024, 2048)
EVENTS = 50_000
WINDOWS_PER_TURN = 8_192


def our_step(spec, samples, recipe):
    descent = Descent(AdaptedNetwork(initial_model(spec, 0), recipe, 0), samples, recipe, 0)
    return lambda: descent.step(1e-3)


def plain_step(spec, windows, labels, batch):
    network = plain.with_adapter(plain.network(spec.layers), ADAPTER.rank)
    optimizer = torch.optim.Adam(
        [weight for weight in network.parameters() if weight.requires_grad], 1e-3, fused=True
    )

    def step():
        rows = torch.randint(len(labels), (batch,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            network(windows.index_select(0, rows)), labels[rows]
        ).backward()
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
    return np.array(
        [[rate(*pair) for pair in zip(steps, batches, strict=True)] for _ in range(rounds)]
    ).T


def spread(values, form):
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"


def against_plain(samples, rounds):
    table = Table(
        "Network",
        "Batch",
        "Ours",
        "Plain PyTorch",
        "Ratio",
        title="Windows a second: median (range)",
    )
    windows, labels = (
        windows_at(samples.inputs, samples.ends).permute(1, 2, 0).contiguous(),
        torch.tensor(samples.truth),
    )
    for name, spec in NETWORKS.items():
        steps = [our_step(spec, samples, replace(ADAPTER, batch=batch)) for batch in BATCHES]
        steps += [plain_step(spec, windows, labels.long(), batch) for batch in BATCHES]
        ours, theirs = np.split(race(steps, 2 * BATCHES, rounds), 2)
        default, best = (
            BATCHES.index(ADAPTER.batch),
            [np.median(rates, 1).argmax() for rates in (ours, theirs)],
        )
        for note, (i, j) in (("default", (default, default)), ("best", best)):
            figures = (
                spread(ours[i], ",.0f"),
                spread(theirs[j], ",.0f"),
                spread(ours[i] / theirs[j], ".1f"),
            )
            table.add_row(name, f"{note}: {BATCHES[i]} and {BATCHES[j]}", *figures)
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


def strategies(samples, rounds):
    table = Table(
        "Network", "Strategy", "µs a window", "MB kept for the backward pass", title="IS1 and IS2"
    )
    for name, spec in (NETWORKS | {"CNN": Spec(CNN)}).items():
        steps = [
            our_step(spec, samples, replace(ADAPTER, strategy=strategy))
            for strategy in ("is1", "is2")
        ]
        for strategy, step, rates in zip(
            ("IS1", "IS2"), steps, race(steps, [ADAPTER.batch] * 2, rounds), strict=True
        ):
            table.add_row(
                name, strategy, spread(1e6 / rates, ".1f"), f"{kept_bytes(step) / 1e6:.2f}"
            )
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    samples, console = (
        Samples.of(initial_model(Spec(), 0), [markets.simulated(EVENTS)]),
        Console(width=120),
    )
    console.print(against_plain(samples, rounds))
    console.print(strategies(samples, rounds))


if __name__ == "__main__":
    main()
