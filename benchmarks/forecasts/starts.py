"""A symbol's first minutes and first thousands of events."""

from dataclasses import dataclass

import numpy as np
from rich.table import Table

from adapters import baselines, scores
from adapters.recipe import DEFAULT_SPEC
from adapters.spec import FLAT, NO_LABEL
from benchmarks.forecasts import markets
from benchmarks.forecasts.task import BLOCKS, DRAWS, Answer
from streamer.evaluation.fitting import PastFits

STARTS = 20
COLD_NS = 600 * 10**9
FIRST_START = 0.2  # of a market's events, by when the replay is warm
AGES = (3_000, 10_000, 24_000)  # events
HORIZONS = [horizon.name for horizon in DEFAULT_SPEC.horizons]
FIVE_SECONDS = HORIZONS.index("5s")


def _gains(moves, expected):
    """(events, horizons) what each forecast takes off the squared error."""
    return np.nan_to_num(moves**2 - (moves - expected) ** 2)


def _r2(gains, squares):
    """In percent, or NaN where nothing moved."""
    return 100 * gains / np.where(squares > 1e-9, squares, np.nan)


def cold_starts(task, base, warm):
    """(2, horizons) R² over ten minutes from each start: cold, and of the `warm` answer.

    A cold symbol is served by the base alone, although on a fast feed it would adapt by then.
    """
    history = task.history
    first = int(FIRST_START * len(history))
    last = history.ts_ns.searchsorted(history.ts_ns[-1] - COLD_NS)
    if last <= first:
        return None
    sums = np.zeros((3, len(HORIZONS)))
    for start in np.linspace(first, last, STARTS).astype(int):
        stop = max(history.ts_ns.searchsorted(history.ts_ns[start] + COLD_NS), start + 1)
        step, _ = markets.new_engine(base).process(markets.rows_of(history[start:stop]))
        events = np.intersect1d(start + np.flatnonzero(step.classes[:, 0] >= 0), task.answerable)
        moves = task.moves[events]
        cold = step.forecasts[events - start, 3 : DEFAULT_SPEC.outputs]
        parts = (_gains(moves, cold), _gains(moves, warm.expected_bps[events]), moves**2)
        sums += np.nansum(parts, axis=1)
    return _r2(sums[:2], sums[2])


def cold_table(results):
    title = f"R² over the ten minutes after {STARTS} cold starts / when warm, in percent"
    table = Table("Market", *HORIZONS, "Share at 5s", title=title)

    def add_row(name, figures):
        cells = [f"{cold:.1f} / {warm:.1f}" if cold == cold else "" for cold, warm in figures.T]
        cold, warm = figures[:, FIVE_SECONDS]
        table.add_row(name, *cells, f"{cold / warm:.0%}")

    results = {market: figures for market, figures in results.items() if figures is not None}
    for market, figures in results.items():
        add_row(market, figures)
    table.add_section()
    for group, own in markets.grouped(results):
        real = [figures for market, figures in own.items() if markets.is_typical(market)]
        if real:
            add_row(f"Mean, {group}", np.ma.masked_invalid(real).mean(0).filled(np.nan))
    return table


@dataclass
class Youth:
    """A market's first events in the replay."""

    r2: np.ndarray  # (ages, 2, horizons) ours and the desk regression's, from its first forecast on
    is_behind: np.ndarray  # (ages, horizons) ours is lower, with 95% confidence
    base_events: int  # before the first adapter
    macro_f1: tuple  # over those, ours and the naive rule's


def _learning_desk(task):
    """The desk regression as the status page has it: refitted as outcomes come, from 1,000 on."""
    history = task.history[: max(AGES)]
    events = np.flatnonzero(np.diff(history.ts_ns, append=-1) != 0)
    inputs = baselines.desk_inputs(baselines.new_state(), history.fresh, history.levels)
    fits = PastFits(DEFAULT_SPEC.horizons, np.ones((1, inputs.shape[1]), bool))
    columns = (history.ts_ns, inputs, task.moves, task.scales.astype(np.float64))
    answer = Answer.blank(len(history))
    answer.expected_bps[events] = fits.forecast(*(each[events] for each in columns))[:, 0].T
    return answer


def youth(task, ours):
    desk = _learning_desk(task)
    draws = np.random.default_rng(0).integers(BLOCKS, size=(DRAWS, BLOCKS))
    r2, is_behind = [], []
    for age in AGES:
        events = task.answerable[task.answerable < age]
        moves = np.where(np.isnan(desk.expected_bps[events]), np.nan, task.moves[events])
        gains = np.array([_gains(moves, each.expected_bps[events]) for each in (ours, desk)])
        r2.append(_r2(gains.sum(1), np.nansum(moves**2, 0)))
        leads = (gains[0] - gains[1])[np.isfinite(moves).any(1)]
        blocks = np.array([block.sum(0) for block in np.array_split(leads, BLOCKS)])
        is_behind.append((np.percentile(blocks[draws].sum(1), 97.5, 0) < 0) & (r2[-1][1] > 0))

    labels = task.samples.labels
    base_events = int(np.append(ours.is_adapted, True).argmax())
    events = np.flatnonzero(ours.calls[:base_events] >= 0)
    newest = np.roll(labels, DEFAULT_SPEC.label.delay)
    macro_f1 = tuple(
        100 * scores.macro_f1(scores.confusion(labels[events], calls[events]))
        for calls in (ours.calls, np.where(newest == NO_LABEL, FLAT, newest))
    )
    return Youth(np.array(r2), np.array(is_behind), base_events, macro_f1)


def youth_table(results):
    ages = (f"R² at 5s, to {age:,}" for age in AGES)
    title = "A young symbol: ours / the desk regression, and macro-F1 of ours / the naive rule"
    table = Table("Market", *ages, "Clearly behind", "Before an adapter", "Macro-F1", title=title)
    for market, each in results.items():
        behind = [
            f"{HORIZONS[horizon]} to {AGES[age]:,} by {np.diff(each.r2[age, :, horizon])[0]:.1f}"
            for age, horizon in np.argwhere(each.is_behind)
        ]
        table.add_row(
            market,
            *("{:.1f} / {:.1f}".format(*pair) for pair in each.r2[..., FIVE_SECONDS]),
            ", ".join(behind),
            f"{each.base_events:,}",
            "{:.1f} / {:.1f}".format(*each.macro_f1),
        )
    return table
