"""How good the forecasts are, beside what a user could train instead: python -m benchmarks.forecasts

fi2010     the replay: a base from days 1-5, adapted through the gate after days 6 and 7, scored on day 10
unseen     the packaged base, adapted through the gate on the first 60% of a market and scored on the rest
published  FI-2010's own labels: days 1-7 to learn from, day 10 scored

Peers learn from every event before the scored ones. The data are read from LOB_TEST_DATA.
"""

import argparse
from functools import cache
from importlib.resources import files

import numpy as np
import torch

from adapters import scores
from adapters.gate import Forecast
from adapters.model import Model, merge
from adapters.recipe import ADAPTER, BASE
from adapters.spec import LabelRule, Spec
from adapters.training import adapt, train_base
from benchmarks.peers import libraries, markets, networks, rules
from benchmarks.peers.task import Task

PEERS = {
    "lightgbm": ("LightGBM on our features", libraries.boosted_trees),
    "river": ("River on our features", libraries.online),
    "bin": ("BiN-TABL", networks.bin_tabl),
    "paper": ("The paper's recipe", networks.papers_recipe),
    "imbalance": ("Top-of-book imbalance", rules.imbalance),
    "naive": ("Repeat the newest label", rules.newest_label),
}
UNSEEDED = (libraries.online, rules.imbalance, rules.newest_label, rules.last_move)
BLOCKS = 20  # of a stock-day, for the standard error of a difference in macro-F1


def fi2010_task(day, rule):
    """Day `day` is scored, and all that the file has before it is the past."""
    return Task(
        markets.fi2010(1, day), [len(history) for history in markets.fi2010(1, day - 1)], rule
    )


def after(model, history):
    """The first event of the history that the model has not learnt from."""
    ends = [span.last_ns for span in model.card.trained_on if span.symbol == history.symbol]
    return int(np.searchsorted(history.ts_ns, max(ends), "right")) if ends else 0


def adapted(base, serving, history, seed):
    """The adapter that serves after one adaptation, or None for the base."""
    judgement, adapter = adapt(
        base, serving, history, after(serving or base, history), ADAPTER, seed
    )
    return adapter if judgement.outcome in ("swapped", "reverted") else serving


def merged(base, adapter):
    return merge(base, adapter) if adapter else base


@cache
def nightly(seed):
    """The base, and the models that serve each stock on days 7 and 10."""
    base, serving, served = train_base(markets.fi2010(1, 5), Spec(), BASE, seed), [None] * 5, {}
    for night, day in ((6, 7), (7, 10)):
        serving = [
            adapted(base, *pair, seed)
            for pair in zip(serving, markets.fi2010(6, night), strict=True)
        ]
        served[day] = [merged(base, adapter) for adapter in serving]
    return {"frozen": dict.fromkeys(served, [base] * 5), "served": served}


def f1_lead(truth, ours: Forecast, theirs: Forecast):
    """The difference in macro-F1 points and its standard error, by a jackknife over consecutive blocks."""
    blocks = np.array_split(np.arange(len(truth)), BLOCKS)
    calls = scores.calls(*ours), scores.calls(*theirs)
    counts = np.array(
        [[scores.confusion(truth[block], call[block]) for block in blocks] for call in calls]
    )
    whole = counts.sum(1, keepdims=True)
    lead, without_one = (
        100 * np.subtract(*scores.macro_f1(part)) for part in (whole, whole - counts)
    )
    return lead[0], without_one.std() * (BLOCKS - 1) ** 0.5


def header(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def compare(title, tasks, forecasters, seeds):
    """A row for each forecaster: the mean over tasks and seeds, and the deviation over seeds of macro-F1."""
    each = list(tasks) if len(tasks) > 1 else []
    header(title, "Forecaster", "Macro-F1", "MCC", "Log-loss", "Calibration error", *each)
    for name, forecaster in forecasters:
        used = seeds[:1] if forecaster in UNSEEDED else seeds
        figures = np.array(
            [[task.figures(forecaster(task, seed)) for task in tasks.values()] for seed in used]
        )
        f1, *others = figures.mean((0, 1))
        deviation = f" ± {figures[..., 0].mean(1).std(ddof=1):.1f}" if len(used) > 1 else ""
        cells = [
            f"{f1:.1f}{deviation}",
            *("" if np.isnan(figure) else f"{figure:.3f}" for figure in others),
        ]
        cells += [f"{score:.1f}" for score in figures[..., 0].mean(0)[: len(each)]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def fi2010(ours, peers, seeds, day):
    def replayed(which):
        return lambda task, seed: task.forecasts(nightly(seed)[which][day])

    rows = (
        [("Ours, served", replayed("served")), ("Ours, frozen base", replayed("frozen"))]
        if ours
        else []
    )
    compare(f"FI-2010, day {day}", {"": fi2010_task(day, LabelRule())}, rows + peers, seeds)
    if ours:
        stock_days(seeds, sorted({7, day}))


def stock_days(seeds, days):
    leads = []
    for day in days:
        task = fi2010_task(day, LabelRule())
        truths = [judged.truth for judged in task.judged]
        pairs = [
            [task.forecasts(nightly(seed)[which][day]) for which in ("served", "frozen")]
            for seed in seeds
        ]
        leads.append(
            [[f1_lead(*stock) for stock in zip(truths, *pair, strict=True)] for pair in pairs]
        )
    header(
        "Served less frozen, macro-F1 ± standard error",
        "Day",
        *(history.symbol for history in task.histories),
    )
    for day, stocks in zip(days, np.mean(leads, 1), strict=True):
        print(f"| {day} | {' | '.join(f'{lead:+.1f} ± {error:.1f}' for lead, error in stocks)} |")
    lead, error = np.reshape(leads, (-1, 2)).T
    print(
        f"\nMean {lead.mean():+.2f}. Lower by two standard errors: {(lead < -2 * error).sum()} of {len(lead)}."
    )


def unseen(ours, peers, seeds, day):
    base = Model.from_bytes((files("adapters") / "base.safetensors").read_bytes())

    def served(task, seed):
        return task.forecasts([merged(base, adapted(base, None, task.past[0], seed))])

    rows = (
        [
            ("Ours, adapted", served),
            ("Ours, frozen base", lambda task, seed: task.forecasts([base])),
        ]
        if ours
        else []
    )
    groups = {
        "Binance": [markets.binance(name) for name in markets.BINANCE],
        "Simulated": [markets.simulated(40_000)],
    }
    for title, histories in groups.items():
        tasks = {
            history.symbol: Task([history], [int(0.6 * len(history))], LabelRule())
            for history in histories
        }
        compare(f"{title}, the last 40%", tasks, rows + peers, seeds)


def published(ours, peers, seeds, day):
    def base(task, seed):
        return task.forecasts(
            [train_base(task.past, Spec(label=task.rule), BASE, seed)] * len(task.histories)
        )

    rows = [("Ours, a base", base)] if ours else []
    rows += [
        ("Repeat the last move", rules.last_move) if peer == PEERS["naive"] else peer
        for peer in peers
    ]
    compare(
        f"FI-2010's published labels, day {day}",
        {"": fi2010_task(day, LabelRule("published"))},
        rows,
        seeds,
    )


def main():
    parts, names = {part.__name__: part for part in (fi2010, unseen, published)}, ["ours", *PEERS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="the forecasters to run"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--day", type=int, choices=(7, 10), default=10, help="FI-2010's scored day; tune on 7"
    )
    options = parser.parse_args()
    if not markets.DATA.is_dir():
        parser.error(f"no market data in {markets.DATA}; set LOB_TEST_DATA to its folder")
    torch.set_num_threads(1)
    peers = [peer for name, peer in PEERS.items() if name in options.only]
    for part in options.parts:
        parts[part]("ours" in options.only, peers, range(options.seeds), options.day)


if __name__ == "__main__":
    main()
