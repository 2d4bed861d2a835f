"""A verdict and the figure that decides it, which are only ever made together.

The verdict goes by the figure as it is printed, so no reader can see the two disagree.
"""

from typing import Literal, NamedTuple

import msgspec

from streamer.evaluation.intervals import Estimate

Tone = Literal["good", "bad", "unclear"]
_MORE_DECIMALS = 2  # at most, to show on which side of a limit an interval ends


class Notation(NamedTuple):
    """How a kind of figure is written."""

    decimals: int
    sign: str
    scale: float
    unit: str = ""


SHARE = Notation(1, "", 100, "%")
POINTS = Notation(1, "+", 100, " points")
BPS = Notation(2, "+", 1, " bps")
SIGMAS = Notation(2, "", 1, " sigmas")


class Finding(msgspec.Struct, frozen=True):
    """A verdict in a few words, then sentences whose first figure decided it."""

    verdict: str
    tone: Tone
    text: str = ""
    figure: Estimate | None = None


def judged(
    figure: Estimate, notation: Notation, good: str, bad: str, before: str, after: str
) -> Finding:
    """`good` if the whole interval lies above zero, and `bad` if below.

    The figure is written between `before` and `after`.
    """
    sign = _printed(figure, notation)[0].sign
    tone: Tone = "good" if sign > 0 else "bad" if sign < 0 else "unclear"
    verdict = {"good": good, "bad": bad, "unclear": "The data cannot tell."}[tone]
    return Finding(verdict, tone, f"{before} {said(figure, notation)}{after}", figure)


def judged_width(figure: Estimate, before: str, after: str) -> Finding:
    """The errors in sigmas: about right if the whole interval lies between 0.8 and 1.25."""
    low, high = limits = (0.8, 1.25)
    printed, _ = _printed(figure, SIGMAS, limits)
    text = f"{before} {said(figure, SIGMAS, limits)}, where {low} to {high} counts as right{after}"
    if printed.low > high:
        return Finding("It is too narrow.", "bad", text, figure)
    if printed.high < low:
        return Finding("It is too wide.", "bad", text, figure)
    if low <= printed.low and printed.high <= high:
        return Finding("Yes.", "good", text, figure)
    return Finding("The data cannot tell.", "unclear", text, figure)


def too_little(text: str = "") -> Finding:
    return Finding("There is too little data to tell.", "unclear", text)


def said(figure: Estimate, notation: Notation, limits: tuple[float, ...] = (0,)) -> str:
    """A figure with its unit and its interval, such as "+1.1 points (+0.6 to +1.5)"."""
    printed, decimals = _printed(figure, notation, limits)
    value, low, high = (
        number(x, decimals, notation.sign) for x in msgspec.structs.astuple(printed)
    )
    return f"{value}{notation.unit} ({low} to {high})"


def number(value: float | None, decimals: int = 0, sign: str = "", scale: float = 1) -> str:
    if value is None:
        return "–"
    return f"{scale * value:{sign}z,.{decimals}f}".replace("-", "−")


def counted(count: float, thing: str) -> str:
    return f"{number(count)} {thing}{'' if count == 1 else 's'}"


def _printed(
    figure: Estimate, notation: Notation, limits: tuple[float, ...] = (0,)
) -> tuple[Estimate, int]:
    """The figure scaled and rounded, and its decimals. It gets more if an end falls on a limit."""
    for decimals in range(notation.decimals, notation.decimals + _MORE_DECIMALS + 1):
        value, low, high = (
            round(notation.scale * each, decimals) for each in msgspec.structs.astuple(figure)
        )
        if figure.low == figure.high or not {low, high}.intersection(limits):
            break
    return Estimate(value, low, high), decimals
