"""How honest and how sharp the widths are, beside a running variance and LightGBM on top of it.

A width b is scaled on the events that the peers learn from. Its gain is the mean of
-log b - |move| / b over the scored events, less that of a constant width. Ours is
hypot(sigma, expected). Only horizons at which the mid moves after 5% of events count.
"""

from dataclasses import dataclass

import lightgbm
import numba
import numpy as np
from rich.table import Table

from adapters.recipe import DEFAULT_SPEC
from benchmarks.forecasts import markets
from benchmarks.forecasts.task import Answer
from benchmarks.peers import trees

MEMORIES_SECONDS = (1, 3, 10, 30, 100, 300, 1_000, 3_000)
FLOORS = (0.03, 0.3)  # shares of the mean variance, added so that no width is zero
RATE_SECONDS = (0.1, 1, 10, 60)
LEAST_MOVED = 0.05
UNSETTLED_EVENTS = 300  # the first, whose running variances have yet to form
MOST_ROWS = 150_000  # for LightGBM


@numba.njit
def _running_variance(ts_ns, fresh, mids, memory_seconds):
    """(events,) in bps² a second."""
    variances = np.zeros(len(mids))
    squares = seconds = 0.0
    for event in range(1, len(mids)):
        if not fresh[event]:
            left = np.exp(-1e-9 * (ts_ns[event] - ts_ns[event - 1]) / memory_seconds)
            squares = left * squares + (1e4 * (mids[event] / mids[event - 1] - 1)) ** 2
            seconds = left * seconds + memory_seconds * (1 - left)
        variances[event] = squares / max(seconds, 1e-3)
    return variances


def _split(task, horizon):
    """The events to learn from and those to score, or None if the mid moves too seldom."""
    events = task.answerable[np.isfinite(task.moves[task.answerable, horizon])]
    past = events[(events >= UNSETTLED_EVENTS) & (events < task.cut)]
    scored = events[events >= task.cut]
    if len(scored) and np.mean(abs(task.moves[scored, horizon]) > 1e-7) >= LEAST_MOVED:
        return past, scored
    return None


def gain(widths, moves, past, scored):
    def score(b):
        b = b[scored] * np.mean(abs(moves[past]) / b[past])
        return np.mean(-np.log(b) - abs(moves[scored]) / b)

    return score(widths) - score(np.ones(len(moves)))


def running_variance(task, seed):
    """The memory and the floor that do best on the past."""
    return _peer(task, lambda widths, *_: widths)


def lightgbm_widths(task, seed):
    """A factor on that, from all the running variances, event rates, the spread and the queues."""
    history = task.history
    ts_ns, levels = history.ts_ns, history.levels
    rates = [np.arange(len(ts_ns)) - ts_ns.searchsorted(ts_ns - int(1e9 * s)) for s in RATE_SECONDS]
    queues = np.sort(levels[:, [1, 3]], axis=1)
    book = np.column_stack([*rates, (levels[:, 0] - levels[:, 2]) / history.mids, queues])
    settings = trees.SETTINGS | {"objective": "poisson", "feature_fraction": 0.6, "seed": seed}

    def improved(widths, variances, moves, past):
        inputs = np.column_stack([variances / widths[:, None] ** 2, book])
        past = past[:: len(past) // MOST_ROWS + 1]
        ratios = abs(moves[past]) / widths[past]
        ratios = np.minimum(ratios / ratios.mean(), 30)
        cut = int(0.8 * len(past))
        early, late = (
            lightgbm.Dataset(inputs[past[part]], ratios[part]) for part in np.s_[:cut, cut:]
        )
        stop = lightgbm.early_stopping(15, verbose=False)
        rounds = lightgbm.train(settings, early, 300, [late], callbacks=[stop]).best_iteration
        model = lightgbm.train(settings, lightgbm.Dataset(inputs[past], ratios), max(rounds, 5))
        return widths * model.predict(inputs, num_threads=1)

    return _peer(task, improved)


def _peer(task, improved):
    history = task.history
    stream = (history.ts_ns, history.fresh, history.mids)
    variances = np.column_stack([_running_variance(*stream, each) for each in MEMORIES_SECONDS])
    answer = Answer.blank(len(history))
    answer.expected_bps[:] = 0
    for horizon, moves in enumerate(task.moves.T):
        if split := _split(task, horizon):
            past, _ = split
            floored = [variances + floor * variances[past].mean(0) for floor in FLOORS]
            options = np.sqrt(np.hstack(floored)).T
            best = max(options, key=lambda widths: gain(widths, moves, past, past))
            answer.sigma_bps[:, horizon] = improved(best, variances, moves, past)
    return answer


@dataclass
class Widths:
    """One market at one horizon."""

    gains: list  # ours, the running variance's and LightGBM's
    errors: np.ndarray  # (scored events,) ours
    sigmas: np.ndarray


def measure(task, answers):
    """The Widths by the horizon's name. `answers` are ours and the two peers'."""
    results = {}
    for column, horizon in enumerate(DEFAULT_SPEC.horizons):
        if split := _split(task, column):
            moves = task.moves[:, column]
            forecasts = [(a.expected_bps[:, column], a.sigma_bps[:, column]) for a in answers]
            gains = [gain(np.hypot(*each), moves, *split) for each in forecasts]
            expected, sigmas = (each[split[1]] for each in forecasts[0])
            results[horizon.name] = Widths(gains, moves[split[1]] - expected, sigmas)
    return results


def _honesty(errors, sigmas):
    """The root mean square of the errors over that of the sigmas, and that of error / sigma."""
    ratio = np.sqrt(np.mean(errors**2) / np.mean(sigmas**2))
    return f"{ratio:.2f} / {np.sqrt(np.mean((errors / sigmas) ** 2)):.2f}"


def table(results):
    headings = ("Error in sigmas", "Gain, ours", "Running variance", "LightGBM")
    title = "Widths. The error is the ratio of root mean squares / the root mean square of ratios"
    table = Table("Market", "Horizon", *headings, title=title)
    for market, horizons in results.items():
        for name, each in horizons.items():
            gains = (f"{value:.3f}" for value in each.gains)
            table.add_row(market, name, _honesty(each.errors, each.sigmas), *gains)
    results = {market: each for market, each in results.items() if markets.is_typical(market)}
    for group, own in markets.grouped(results):
        cases = [each for horizons in own.values() for each in horizons.values()]
        if cases:
            table.add_section()
            gains = np.mean([each.gains for each in cases], 0)
            table.add_row(f"Mean, {group}", "", "", *(f"{value:.3f}" for value in gains))
    for name in (horizon.name for horizon in DEFAULT_SPEC.horizons):
        cases = [horizons[name] for horizons in results.values() if name in horizons]
        if cases:
            table.add_section()
            errors = np.concatenate([each.errors for each in cases])
            sigmas = np.concatenate([each.sigmas for each in cases])
            for fifth, rows in enumerate(np.array_split(sigmas.argsort(), 5), 1):
                table.add_row(
                    f"All, fifth {fifth} by sigma", name, _honesty(errors[rows], sigmas[rows])
                )
    return table
