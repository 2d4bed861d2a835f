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
    """All that decides a model, given the data."""

    kind: Literal["base", "fine-tuned", "adapter"]
    spec: Spec
    recipe: Recipe
    seed: int
    stocks: Stocks
    days: Days
    base: "Training | None" = None


@dataclass(frozen=True)
class Experiment:
    """A base learns from the old stocks and days. Each group of new stocks then gets a model, from the new days."""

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
        """The paper's."""
        network = self.network.upper()
        if self.kind == "adapter":
            return (
                f"a{network}-{self.strategy.upper()}" if self.network == "tabl" else f"a{network}"
            )
        return network + {"everything": "", "base": "-base", "fine-tuned": "-fine-tune"}[self.kind]


@dataclass(frozen=True)
class Plan:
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
        stocks, days = (
            (SYMBOLS, self.days)
            if method.kind == "everything"
            else (experiment.old, experiment.old_days)
        )
        return Training(
            "base",
            self.specs[method.network],
            self._within_budget(PAPER_BASE, 1),
            seed,
            stocks,
            days,
        )

    def candidates(
        self, experiment: Experiment, method: Method, stocks: Stocks, seed: int
    ) -> list[Training]:
        """What a method trains for a group of new stocks: nothing, a copy of the base, or an adapter of each rank."""
        if method.kind in ("everything", "base"):
            return []
        base, recipe = (
            self.base(experiment, method, seed),
            self._within_budget(PAPER_ADAPTER, BASE_TO_ADAPTER_STEPS),
        )
        copy = Training("fine-tuned", base.spec, recipe, seed, stocks, experiment.new_days, base)
        if method.kind == "fine-tuned":
            return [copy]
        recipes = [replace(recipe, rank=rank, strategy=method.strategy) for rank in self.ranks]
        return [replace(copy, kind="adapter", recipe=recipe) for recipe in recipes]

    def trainings(self, experiments: list[Experiment]) -> list[Training]:
        """Each once, a base before what starts from it, and one seed after another."""
        found: list[Training] = []
        for seed in self.seeds:
            for experiment in experiments:
                for method in self.methods:
                    found.append(self.base(experiment, method, seed))
                    for stocks in experiment.new:
                        found += self.candidates(experiment, method, stocks, seed)
        return list(dict.fromkeys(found))

    def _within_budget(self, recipe: Recipe, divisor: int) -> Recipe:
        """A short training reaches no plateau, and would end at its first rate. So its rate falls by the step."""
        if self.budget is None:
            return recipe
        return replace(recipe, max_steps=max(self.budget // divisor, 1), schedule="one-cycle")


def _methods(network: str) -> list[Method]:
    """The paper adapts its CNN by the second strategy only."""
    strategies: tuple[Strategy, ...] = ("is1", "is2") if network == "tabl" else ("is2",)
    plain = [Method(network, "everything"), Method(network, "base"), Method(network, "fine-tuned")]
    return plain + [Method(network, "adapter", strategy) for strategy in strategies]
