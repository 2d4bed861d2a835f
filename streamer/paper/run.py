"""From files to a folder of tables and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from adapters.recipe import PAPER_SPEC
from adapters.spec import LabelRule, Spec
from replay.files.formats.fi2010 import SYMBOLS
from streamer import logs
from streamer.adapt.specs import spec_for
from streamer.errors import StreamerError
from streamer.paper import comparisons, long_only
from streamer.paper.cache import TrainingCache
from streamer.paper.choices import PARTS, Choices
from streamer.paper.dataset import ALL_DAYS, Dataset, written
from streamer.paper.plan import BASE_TO_ADAPTER_STEPS, Experiment, Plan
from streamer.paper.result_table import ResultTable
from streamer.paper.results import Results
from streamer.settings.model import ModelSettings, NetworkSettings
from streamer.settings.reading import ReadingSettings
from streamer.sources.recording import Recording

_TABLES = {
    "setup1": comparisons.setup_1,
    "setup2": comparisons.setup_2,
    "online": comparisons.online,
    "ranks": comparisons.ranks,
    "confusion": comparisons.confusion,
    "win-rate": comparisons.win_rate,
    "trading": long_only.table,
}
_NO_TRADING = "normalised books hold no prices to trade at; give the DecPre files"


@dataclass(frozen=True)
class Report:
    """The tables of one run, and the conditions that their figures hold under."""

    conditions: list[str]
    tables: dict[str, ResultTable]

    def markdown(self) -> str:
        conditions = "".join(f"- {line}\n" for line in self.conditions)
        tables = [table.markdown() for table in self.tables.values()]
        return "\n".join([f"# The paper's experiments\n\n{conditions}", *tables])


def reproduce(
    paths: Sequence[Path], out: Path, choices: Choices, settings: NetworkSettings
) -> Report:
    """Train what the folder `out` still lacks, and write the tables and plots into it."""
    rule = _spec(settings, choices, "tabl", priced=True).label
    dataset = Dataset.read(Recording.of(paths, ReadingSettings()), rule)
    parts = [part for part in choices.parts if part != "trading" or dataset.priced]
    if not parts:
        raise StreamerError(_NO_TRADING)
    networks = [settings.network] if settings.network else ["tabl", "cnn"]
    specs = {network: _spec(settings, choices, network, dataset.priced) for network in networks}
    seeds = range(settings.seed, settings.seed + choices.seeds)
    plan = Plan(specs, dataset.training_days, seeds, choices.ranks, choices.budget)
    out.mkdir(parents=True, exist_ok=True)
    results = Results(plan, TrainingCache(dataset, out), rule)
    experiments = [each for part in parts for each in _experiments(plan, part)]
    results.cache.complete(plan.trainings(experiments))
    tables = {part: _TABLES[part](results) for part in parts}
    report = Report([*_about_data(dataset, rule), *_about_training(plan)], tables)
    _write(report, results, out)
    return report


def _spec(settings: NetworkSettings, choices: Choices, network: str, priced: bool) -> Spec:
    """The paper's spec, with the input, layers and label that the settings ask for."""
    layers = settings.layers if network == "tabl" or settings.network else None
    fields = settings.model_dump() | {"network": network, "layers": layers}
    paper = replace(PAPER_SPEC, label=LabelRule(choices.labels))
    return spec_for(ModelSettings.model_validate(fields), priced, paper)


def _experiments(plan: Plan, part: str) -> list[Experiment]:
    own = {"setup2": [plan.setup_2()], "online": [plan.online()]}
    return own.get(part, [plan.setup_1(stock) for stock in SYMBOLS])


def _about_data(dataset: Dataset, rule: LabelRule) -> list[str]:
    trained = written(dataset.training_days)
    days = f"FI-2010: trained on {trained}, tested on {written(dataset.test_days)}."
    if lacking := tuple(day for day in ALL_DAYS if day not in dataset.days):
        days += f" The input lacks {written(lacking)}; "
        days += "the paper trains on days 1-7 and tests on days 8-10."
    if rule.given:
        labels = f"The published labels at {rule.horizon} events. "
        labels += "They mostly describe the past: see the naive rule."
    else:
        labels = f"Forward labels: the mean of the next {rule.horizon} mids, "
        labels += f"flat within {rule.threshold_bps:g} bps."
    if dataset.priced:
        return [days, labels]
    return [days, labels, f"No trading and no forward labels: {_NO_TRADING}."]


def _about_training(plan: Plan) -> list[str]:
    if plan.budget is None:
        recipe = "The paper's recipe: Adam at 0.01, cut on a plateau."
    else:
        recipe = (
            f"A budget of {plan.budget:,} steps for a base and 1/{BASE_TO_ADAPTER_STEPS} of that "
            "for each model made from it. The rate rises to 0.01 and falls to 0, where the paper "
            "cuts it on a plateau."
        )
    seeds = f"{len(plan.seeds)} seeds, mean ± deviation" if len(plan.seeds) > 1 else "one seed"
    spec = next(iter(plan.specs.values()))  # all have the same input
    return [
        recipe,
        f"Input: {spec.input}. Ranks tried: {', '.join(map(str, plan.ranks))}.",
        f"Scores and returns are in percent, from {seeds}. "
        "Precision, recall and F1 are means over the classes.",
        "A network's bare name stands for one trained on every stock and training day.",
    ]


def _write(report: Report, results: Results, out: Path) -> None:
    """Write the report. The plots of an earlier run go, so that the folder shows one run."""
    for part in PARTS:
        (out / f"{part}.png").unlink(missing_ok=True)
    (out / "results.md").write_text(report.markdown(), encoding="utf-8")
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    if not find_spec("matplotlib"):
        logs.say("no plots, as matplotlib is missing: `pip install matplotlib` and run this again")
        return
    from streamer.paper import plots

    for part, table in report.tables.items():
        plots.draw(part, table, results, out / f"{part}.png")
