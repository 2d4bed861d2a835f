"""Figures put into plain words, the same on the page and in `streamer status`."""

from datetime import UTC, datetime

_LEAST_R2 = 0.005  # below this, a live score cannot be told from none
_RIGHT_SIGMAS = (0.8, 1.25)


def lately(horizon: str, r2: float | None, error_sigmas: float | None) -> str:
    """Say how the forecast has recently done, with the figures from which the words follow."""
    if r2 is None:
        needed = "more known moves, on events that the model has not learnt from"
        return f"The forecast {horizon} ahead has no score yet. That takes {needed}."
    if r2 >= _LEAST_R2:
        skill = f"has explained {r2:.1%} of the variance of the moves (R²)"
    elif r2 > -_LEAST_R2:
        skill = f"has done about as well as expecting no move (R² {r2:z.1%})"
    else:
        skill = f"has done worse than expecting no move (R² {r2:.1%})"
    if error_sigmas is None:
        return f"Lately the forecast {horizon} ahead {skill}."
    ratio = round(error_sigmas, 2)  # so that the words agree with the figure as it is shown
    low, high = _RIGHT_SIGMAS
    fit = "too wide" if ratio < low else "too narrow" if ratio > high else "about right"
    band = f"its band has been {fit} (errors of {ratio:.2f} times the width)"
    return f"Lately the forecast {horizon} ahead {skill}, and {band}."


def duration(seconds: float) -> str:
    """Give a length of time in the largest unit that fits, such as "15 min"."""
    for size, unit in ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{1e3 * seconds:.0f} ms"


def utc(ts_ns: int) -> str:
    return f"{datetime.fromtimestamp(ts_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC"
