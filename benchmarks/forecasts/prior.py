"""Print the means for `adapters/priors.py`: python -m benchmarks.forecasts.prior

They are learnt only from markets that the packaged base may learn from, each served by a base that
never saw it. The engine runs over a market, and the sums of its regressions are read at intervals.
A prior's means solve the average of those sums, in which each data set counts the same.
"""

import argparse
from pathlib import Path

import numpy as np

from adapters.ridge import MEMORY, TERMS
from benchmarks.forecasts import base, markets
from streamer import load_model

MOST_EVENTS = 100_000
READINGS = 10
FEWEST_OUTCOMES = 50
LEAST_NOISE = 0.05  # at a horizon with less, the mid hardly ever moves
# For each prior: what is added to the terms' mean squares, and the lowest weight.
RULES = {"BASE_BLEND": (0.001, -np.inf), "WIDTH": (0.015, 0.0)}


def sums_of(market, cache):
    """(readings, 2, TERMS, TERMS + 1) the blend's and the width's sums, for one outcome each."""
    (history,) = markets.histories(markets.files_of(market))
    rows = markets.rows_of(history[:MOST_EVENTS])
    engine = markets.new_engine(load_model(base.unseen_by(market, cache)))
    found = []
    for part in np.array_split(np.arange(len(rows)), READINGS):
        engine.process(rows[part])
        for blend in engine.export()["blend"][0]:
            outcomes = blend["sample"]["outcomes"]
            if outcomes > FEWEST_OUTCOMES and blend["noise"] > LEAST_NOISE:
                remembered = -MEMORY * np.expm1(-outcomes / MEMORY)
                moves, widths = (
                    np.c_[f["gram"], f["cross"]] for f in (blend["fits"][0], blend["width"])
                )
                found.append([moves / (remembered * blend["noise"]), widths / widths[0, 0]])
    return np.array(found)


def solved(sums, shrinkage, lowest):
    """The weights for these sums, none below `lowest`, by Gauss-Seidel."""
    gram, cross = sums[:, :-1], sums[:, -1]
    gram = gram + shrinkage * np.eye(TERMS)
    weights = np.zeros(TERMS)
    for turn in np.tile(np.arange(TERMS), 2_000):
        step = (cross[turn] - gram[turn] @ weights) / gram[turn, turn]
        weights[turn] = max(weights[turn] + step, lowest)
    return weights


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cache", type=Path, default=Path(".cache/forecasts"))
    cache = parser.parse_args().cache
    cache.mkdir(parents=True, exist_ok=True)
    sums = [
        np.concatenate([sums_of(market, cache) for market in data_set.markets]).mean(0)
        for data_set in base.DATA_SETS.values()
        if data_set.markets
    ]
    for (name, rule), own in zip(RULES.items(), np.mean(sums, 0), strict=True):
        print(name, solved(own, *rule).round(2).tolist())


if __name__ == "__main__":
    main()
