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
from streamer.adapt.bases import spec_for
from streamer.errors import StreamerError
from streamer.paper import tables, trading
from streamer.paper.dataset import ALL_DAYS, Dataset, written
from streamer.paper.plan import BASE_TO_ADAPTER_STEPS, Experiment, Plan
from streamer.paper.request import PARTS, Request
from streamer.paper.results import Results
from streamer.paper.table import Table
from streamer.paper.workshop import Workshop
from streamer.settings import Settings
from streamer.sources.recording import Recording
from streamer.store.files import make_folder

_TABLES = {
    "setup1": tables.setup_1,
    "setup2": tables.setup_2,
    "online": tables.online,
    "ranks": tables.ranks,
    "confusion": tables.confusion,
    "win-rate": tables.win_rate,
}
_NO_TRADING = "normalised books hold no prices to trade at; give the DecPre files"


@dataclass(frozen=True)
class Report:
    conditions: list[str]
    tables: dict[str, Table]

    def markdown(self) -> str:
        conditions = "".join(f"- {line}\n" for line in self.conditions)
        return "\n".join(
            [
                f"# The paper's experiments\n\n{conditions}",
                *map(Table.markdown, self.tables.values()),
            ]
        )


def reproduce(paths: Sequence[Path], out: Path, request: Request, settings: Settings) -> Report:
    rule = _spec(settings, request, "tabl", priced=True).label
    dataset = Dataset.read(Recording.of(paths, settings), rule)
    parts = [part for part in request.parts if part != "trading" or dataset.priced]
    if not parts:
        raise StreamerError(_NO_TRADING)
    networks = [settings.network] if settings.network else ["tabl", "cnn"]
    specs = {network: _spec(settings, request, network, dataset.priced) for network in networks}
    seeds = range(settings.seed, settings.seed + request.seeds)
    plan = Plan(specs, dataset.training_days, seeds, request.ranks, request.budget)
    make_folder(out)
    results = Results(plan, Workshop(dataset, out), rule)
    results.workshop.complete(
        plan.trainings([each for part in parts for each in _experiments(plan, part)])
    )
    trades = trading.simulate(results) if "trading" in parts else []
    made = {
        part: trading.table(trades) if part == "trading" else _TABLES[part](results)
        for part in parts
    }
    report = Report([*_about_data(dataset, rule), *_about_training(plan)], made)
    _write(report, trades, out)
    return report


def _spec(settings: Settings, request: Request, network: str, priced: bool) -> Spec:
    """The paper's, with what the settings say of input, layers and label."""
    layers = settings.layers if network == "tabl" or settings.network else None
    own = settings.model_copy(update={"preset": None, "network": network, "layers": layers})
    return spec_for(own, priced, replace(PAPER_SPEC, label=LabelRule(request.labels)))


def _experiments(plan: Plan, part: str) -> list[Experiment]:
    own = {"setup2": [plan.setup_2()], "online": [plan.online()]}
    return own.get(part, [plan.setup_1(stock) for stock in SYMBOLS])


def _about_data(dataset: Dataset, rule: LabelRule) -> list[str]:
    days = f"FI-2010: trained on {written(dataset.training_days)}, tested on {written(dataset.test_days)}."
    if lacking := tuple(day for day in ALL_DAYS if day not in dataset.days):
        days += f" The input lacks {written(lacking)}; the paper trains on days 1-7 and tests on days 8-10."
    if rule.kind == "published":
        labels = f"The published labels at {rule.horizon} events. They mostly describe the past: see the naive rule."
    else:
        labels = f"Forward labels: the mean of the next {rule.horizon} mids, flat within {rule.threshold_bps:g} bps."
    return [
        days,
        labels,
        *([] if dataset.priced else [f"No trading and no forward labels: {_NO_TRADING}."]),
    ]


def _about_training(plan: Plan) -> list[str]:
    if plan.budget is None:
        recipe = "The paper's recipe: Adam at 0.01, cut on a plateau."
    else:
        recipe = (
            f"A budget of {plan.budget:,} steps for a base and 1/{BASE_TO_ADAPTER_STEPS} of that for each model made "
            "from it. The rate rises to 0.01 and falls to 0, where the paper cuts it on a plateau."
        )
    seeds = f"{len(plan.seeds)} seeds, mean ± deviation" if len(plan.seeds) > 1 else "one seed"
    return [
        recipe,
        f"Input: {next(iter(plan.specs.values())).input}. Ranks tried: {', '.join(map(str, plan.ranks))}.",
        f"Scores and returns are in percent, from {seeds}. Precision, recall and F1 are means over the classes.",
        "A network's bare name stands for one trained on every stock and training day.",
    ]


def _write(report: Report, trades: list[trading.Trades], out: Path) -> None:
    """The plots of an earlier run go, so that the folder shows one run."""
    for part in PARTS:
        (out / f"{part}.png").unlink(missing_ok=True)
    (out / "results.md").write_text(report.markdown(), encoding="utf-8")
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    if not find_spec("matplotlib"):
        logs.say("no plots, as matplotlib is missing: pip install '.[plots]' and run this again")
        return
    from streamer.paper import plots

    for part, table in report.tables.items():
        plots.draw(part, table, trades, out / f"{part}.png")
