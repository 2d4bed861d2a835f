import numpy as np
import pytest

from adapters.history import History
from adapters.inputs import inputs_of
from adapters.model import merge
from adapters.recipe import CNN, PAPER_SPEC
from adapters.spec import Layer, Spec, parse_horizons
from adapters.training.autograd import torch_forward
from tests.engine.runs import adapted_engine, base, run
from tests.markets import engine, made_up_adapter, market, random_model


def random_spec(seed):
    random = np.random.default_rng(seed)

    def layer(features, steps):
        return Layer(str(random.choice(["bl", "tabl"])), int(features), int(steps))

    hidden = [layer(random.integers(1, 150), random.integers(1, 14)) for _ in range(seed % 4)]
    horizons = ",".join(f"{number + 1}s" for number in range(seed % 9)) or "none"
    return Spec((*hidden, layer(3, 1)), horizons=parse_horizons(horizons))


def by_torch(model, books):
    """(events - 9, outputs) for one symbol's books."""
    history = History("A", books.ts_ns, np.arange(len(books)) == 0, books.levels)
    inputs = inputs_of(model, history)
    return torch_forward(model)(inputs[np.arange(len(books) - 9)[:, None] + np.arange(10)])


@pytest.mark.parametrize(
    "spec",
    [
        Spec(),
        Spec(PAPER_SPEC.layers),
        pytest.param(Spec(CNN), marks=pytest.mark.slow),
        *map(random_spec, range(16)),
    ],
)
def test_the_kernel_equals_torch_in_any_topology(spec):
    model = random_model(spec, 1)
    books = market(("A",), 150)
    got = run(engine(model), books).forecasts[9:, :3]
    np.testing.assert_allclose(got, by_torch(model, books)[:, :3], atol=1e-5, rtol=0)


def test_each_symbol_has_its_own_model_and_the_base_runs_beside_an_adapter():
    books = market(("A", "B"), 300)
    served = adapted_engine("B")
    step = run(served, books)
    adapted = merge(base(), made_up_adapter(base(), "B"))
    for symbol, model in [("A", base()), ("B", adapted)]:
        own = step.events.symbol_id == served.slot_of[symbol]
        wanted = by_torch(model, step.events[own])[:, :3]
        np.testing.assert_allclose(step.forecasts[own][9:, :3], wanted, atol=1e-5)
    alone = engine(base())
    alone.add(served.symbols)
    run(alone, books)
    np.testing.assert_array_equal(served.readings().log_loss[:, 1], alone.readings().log_loss[:, 0])
