"""Published networks on the z-scored book, trained from scratch on all of the past."""

import torch
from msgspec.structs import replace

from adapters.gate import Forecast
from adapters.inputs import inputs_of
from adapters.recipe import BASE, PAPER_BASE, PAPER_SPEC
from adapters.spec import WIDTH, WINDOW, Layer, Spec
from adapters.training import train_base
from adapters.training.learn import fit, probabilities_at, untrained_base
from adapters.training.network import Network
from adapters.training.samples import Samples

BIN_LAYERS = (Layer("bl", 60, 10), Layer("bl", 120, 5), Layer("tabl", 3, 1))
BIN_RECIPE = replace(BASE, weight_decay=0.05)


def papers_recipe(task, seed):
    base = train_base(task.past, replace(PAPER_SPEC, label=task.rule), PAPER_BASE, seed)
    return task.forecasts([base] * len(task.histories))


class Normalised(Network):
    """BiN-TABL: the network sees a learnt mix of its window z-scored along time and along the features."""

    def __init__(self, model):
        super().__init__(model)
        for axis, shape in ((0, (1, 1, WIDTH)), (2, (WINDOW, 1, 1))):
            self.own |= {f"gain{axis}": torch.ones(shape), f"shift{axis}": torch.zeros(shape)}
            self.own[f"mix{axis}.lam"] = torch.tensor([0.5])

    def hidden(self, weights, x):
        return super().hidden(weights, self._along(0, x) + self._along(2, x))

    def _along(self, axis, x):
        centred = x - x.mean(axis, keepdim=True)
        deviation = (centred * centred).mean(axis, keepdim=True).sqrt()
        mix, gain, shift = (
            self.own[name] for name in (f"mix{axis}.lam", f"gain{axis}", f"shift{axis}")
        )
        return torch.addcmul(
            mix * shift, mix * gain, centred / torch.where(deviation < 1e-5, 1, deviation)
        )


def bin_tabl(task, seed):
    """With our schedule, auxiliary horizons and call."""
    start = untrained_base(task.past, Spec(BIN_LAYERS, "book", task.rule), seed)
    network = Normalised(start)
    call = fit(network, Samples.of(start, task.past, BIN_RECIPE.horizons), BIN_RECIPE, seed)
    symbols = zip(task.histories, task.judged, strict=True)
    return [
        Forecast(probabilities_at(network, inputs_of(start, all_), judged.ends), call)
        for all_, judged in symbols
    ]
