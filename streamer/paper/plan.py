"""Which models each of the paper's experiments compares."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from adapters.recipe import PAPER_ADAPTER, PAPER_BASE, Recipe
from adapters.spec import Spec
from replay.files.formats.fi2010 import SYMBOLS
from streamer.paper.dataset import Days

Stocks = tuple[str, ...]
Strategy = Literal["is1", "is2"]

BASE_TO_ADAPTER_STEPS = 5  # under a budget
_OLD_STOCKS = 3  # of Setup 2


class Training(Struct, frozen=True):
    """Everything but the data that determines one model, so that it can name the model's file."""

    kind: Literal["base", "fine-tuned", "adapter"]
    spec: Spec
    recipe: Recipe
    seed: int
    stocks: Stocks
    days: Days
    base: "Training | None" = None


@dataclass(frozen=True)
class Experiment:
    """One experiment of the paper.

    A base learns from the old stocks on the old days. Each group of new stocks then gets a model of
    its own, which learns from the new days.
    """

    old: Stocks
    old_days: Days
    new: tuple[Stocks, ...]
    new_days: Days
    tested: Stocks


@dataclass(frozen=True)
class Method:
    """A row of the paper's tables."""

    network: str
    kind: Literal["everything", "base", "fine-tuned", "adapter"]
    strategy: Strategy = "is1"

    @property
    def name(self) -> str:
        """The name of the row in the paper, such as aTABL-IS1."""
        network = self.network.upper()
        if self.kind != "adapter":
            suffixes = {"everything": "", "base": "-base", "fine-tuned": "-fine-tune"}
            return network + suffixes[self.kind]
        if self.network == "tabl":
            return f"a{network}-{self.strategy.upper()}"
        return f"a{network}"


@dataclass(frozen=True)
class Plan:
    """The trainings that one run of the experiments needs."""

    specs: dict[str, Spec]  # by network
    days: Days  # to train on
    seeds: range
    ranks: tuple[int, ...]
    budget: int | None  # the most steps of a base

    @property
    def methods(self) -> list[Method]:
        return [method for network in self.specs for method in _methods(network)]

    def setup_1(self, stock: str) -> Experiment:
        """Section 4.2: one stock is new."""
        others = tuple(other for other in SYMBOLS if other != stock)
        return Experiment(others, self.days, ((stock,),), self.days, (stock,))

    def setup_2(self) -> Experiment:
        """Section 4.3: two stocks are new, and all five must be served."""
        new = tuple((stock,) for stock in SYMBOLS[_OLD_STOCKS:])
        return Experiment(SYMBOLS[:_OLD_STOCKS], self.days, new, self.days, SYMBOLS)

    def online(self) -> Experiment:
        """Section 4.4: the last two training days are new, or the last one of fewer than four."""
        old = len(self.days) - (2 if len(self.days) >= 4 else 1)
        return Experiment(SYMBOLS, self.days[:old], (SYMBOLS,), self.days[old:], SYMBOLS)

    def base(self, experiment: Experiment, method: Method, seed: int) -> Training:
        """The model that serves the stocks that have none of their own."""
        recipe = self._within_budget(PAPER_BASE, 1)
        spec = self.specs[method.network]
        if method.kind == "everything":
            return Training("base", spec, recipe, seed, SYMBOLS, self.days)
        return Training("base", spec, recipe, seed, experiment.old, experiment.old_days)

    def candidates(
        self, experiment: Experiment, method: Method, stocks: Stocks, seed: int
    ) -> list[Training]:
        """The models that a method trains for a group of new stocks.

        That is none, one fine-tuned copy of the base, or an adapter of each rank.
        """
        if method.kind in ("everything", "base"):
            return []
        base = self.base(experiment, method, seed)
        recipe = self._within_budget(PAPER_ADAPTER, BASE_TO_ADAPTER_STEPS)
        copy = Training("fine-tuned", base.spec, recipe, seed, stocks, experiment.new_days, base)
        if method.kind == "fine-tuned":
            return [copy]
        recipes = [replace(recipe, rank=rank, strategy=method.strategy) for rank in self.ranks]
        return [replace(copy, kind="adapter", recipe=recipe) for recipe in recipes]

    def trainings(self, experiments: list[Experiment]) -> list[Training]:
        """Every training once, seed after seed, with each base before the models made from it."""
        found: list[Training] = []
        for seed in self.seeds:
            for experiment in experiments:
                for method in self.methods:
                    found.append(self.base(experiment, method, seed))
                    for stocks in experiment.new:
                        found += self.candidates(experiment, method, stocks, seed)
        return list(dict.fromkeys(found))

    def _within_budget(self, recipe: Recipe, divisor: int) -> Recipe:
        """The recipe, cut to its share of the budget.

        A short training reaches no plateau and would end at its first learning rate, so its rate
        follows one cycle instead.
        """
        if self.budget is None:
            return recipe
        return replace(recipe, max_steps=max(self.budget // divisor, 1), schedule="one-cycle")


def _methods(network: str) -> list[Method]:
    """The paper adapts its CNN by the second strategy only."""
    strategies: tuple[Strategy, ...] = ("is1", "is2") if network == "tabl" else ("is2",)
    plain = [Method(network, "everything"), Method(network, "base"), Method(network, "fine-tuned")]
    return plain + [Method(network, "adapter", strategy) for strategy in strategies]
