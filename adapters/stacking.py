"""What a symbol's signals add to its expected move at one horizon.

One ridge regression, starting at zero, learns what the blend has missed. Its terms are those of
all the signals and the blend's own forecast, which a good signal may partly replace. Noise also
gets some weight in a regression. So each signal's part is then scaled by its trust, which stays
zero until that part has foretold outcomes more clearly than luck would.

All is measured in a unit that changes only slowly, unlike the blend's running size. A signal pays
most where a calm market is about to jump, and the running size would make those look like freaks.
"""

import numpy as np

from adapters.compiling import inlined, subroutine
from adapters.maturing import RING
from adapters.numerics import Record, Row, bounded, squared, warming
from adapters.signals import MOST_SIGNALS, TERMS_EACH

# Term and part 0 are the blend's forecast. Each signal's follow.
_TERMS = 1 + MOST_SIGNALS * TERMS_EACH
_PARTS = 1 + MOST_SIGNALS
_LARGEST = 40.0  # units, of a term or an outcome
_FIRST_OUTCOMES = 20.0  # until about so many, the unit leans on the running size
_STILL = 0.01  # of its square stay in the unit while the mid stands, so that it falls only slowly
_WILDEST = 5.0  # the most that the running size counts for, in units
_WEIGHT_DEVIATION = 0.1  # of the prior
_MEMORY = 20_000.0  # independent outcomes
_LEVERAGE = 0.0002  # an outcome weighs less the larger its terms are
_RECENT_MEMORY = 400.0
_RECENT_PRECISION = 30.0  # of the recent slope's prior, the long slope
_BLOCK = 24  # outcomes. Neighbours overlap, but blocks of so many are nearly independent.
_LARGEST_VOTE = 2.0  # usual sizes of a block
_VOTES_LEFT = 0.9998  # at each block
_LUCK = 9.0  # the squared t-statistic up to which a part is not trusted at all
_TINY = 1e-12  # keeps the sums of an idle term from fading into slow denormal numbers

_FORECAST = np.dtype(
    [("unit", np.float32), ("terms", np.float32, _TERMS), ("parts", np.float32, _PARTS)]
)
_BALLOT = np.dtype(  # on whether a part foretells a target, by blocks of outcomes
    [
        ("block", np.float64),  # the sum of part × target over the open block
        ("blocks", np.float64),  # how many have closed
        ("usual_block", np.float64),  # their mean size
        ("votes", np.float64),  # their faded sum, with each cut to a few usual sizes
        ("doubt", np.float64),  # the squares of those, which is the variance of the votes
    ]
)
_EVIDENCE = np.dtype(  # on one part. Its target is what all the other parts left to explain.
    [
        ("squares", np.float64),  # the faded sum of part²
        ("products", np.float64),  # and of part × target
        ("recent_squares", np.float64),
        ("recent_products", np.float64),
        ("beside_others", _BALLOT),
        # This one's target is all that the blend missed. Of two signals that say much the same,
        # neither adds much beside the other, and yet they are of use.
        ("alone", _BALLOT),
    ]
)
STACK = np.dtype(
    [
        ("outcomes", np.float64),  # independent ones, ever
        ("noise", np.float64),  # the mean square of what the regression misses
        ("recent_noise", np.float64),
        ("in_block", np.int64),  # outcomes
        ("unit_square", np.float64),  # the mean square of the moves, in bps²
        ("weights", np.float32, _TERMS),
        ("cross", np.float32, _TERMS),
        ("gram", np.float32, (_TERMS, _TERMS)),
        ("trust", np.float32, _PARTS),  # 0 to 1
        ("evidence", _EVIDENCE, _PARTS),
        ("forecasts", _FORECAST, RING + 1),  # as the blend's are placed
    ],
    align=True,
)


@subroutine
def added(stack: Record, place: int, signals: Record, blended: float, size: float) -> float:
    """What the DESCRIBED signals add to the blend's forecast, in running sizes of `size` bps."""
    forecast = stack.forecasts[place]
    known = stack.outcomes / (stack.outcomes + _FIRST_OUTCOMES)
    unit = np.sqrt(known * stack.unit_square + (1 - known) * size * size)
    forecast.unit = unit
    terms = forecast.terms
    terms[0] = bounded(blended * size / unit, _LARGEST)
    forecast.parts[0] = stack.weights[0] * terms[0]
    total = 0.0
    has_signal = False
    for signal in range(signals.count):
        part = 0.0
        for own in range(TERMS_EACH):
            term = 1 + signal * TERMS_EACH + own
            value = signals.terms[signal, own]
            if signals.is_reference[signal]:
                value /= unit
            elif own == 1:  # a score foretells more where moves are larger
                value *= min(size / unit, _WILDEST)
            terms[term] = bounded(value, _LARGEST)
            part += stack.weights[term] * terms[term]
        forecast.parts[1 + signal] = part
        total += stack.trust[1 + signal] * part
        has_signal |= signals.is_flowing[signal] > 0 and stack.trust[1 + signal] > 0
    return float((total + has_signal * stack.trust[0] * forecast.parts[0]) * unit / size)


@subroutine
def learn(stack: Record, place: int, signals: int, move_bps: float, weight: float) -> None:
    """Learn from the move that followed the forecast at this place."""
    forecast = stack.forecasts[place]
    terms = forecast.terms[: 1 + signals * TERMS_EACH]
    length = 0.0
    for term in terms[1:]:
        length += term * term
    if not length:  # no signal was there
        return
    move = bounded(move_bps / forecast.unit, _LARGEST)
    missed = move - terms[0]
    unexplained = missed - forecast.parts[: 1 + signals].sum()
    stack.outcomes += weight
    rate = weight / min(stack.outcomes, _MEMORY)
    stack.noise += rate * (unexplained * unexplained - stack.noise)
    stack.unit_square += rate * (
        (move * move + _STILL) * squared(forecast.unit) - stack.unit_square
    )
    recent_rate = min(weight / min(stack.outcomes, _RECENT_MEMORY), 1.0)
    stack.recent_noise += recent_rate * (unexplained * unexplained - stack.recent_noise)
    stack.in_block = (stack.in_block + 1) % _BLOCK
    closes = stack.in_block == 0
    weight /= 1 + _LEVERAGE * length
    for part in range(1 + signals):
        given = forecast.parts[part]
        sums = stack.evidence[part]
        beside_others = _clearness(
            sums.beside_others, weight * given * (unexplained + given), closes
        )
        alone = _clearness(sums.alone, weight * given * missed, closes)
        slope = _slope(sums, given, unexplained + given, weight, stack.recent_noise)
        stack.trust[part] = slope * max(beside_others, alone)
    _refit(stack, terms, missed, weight)


@inlined
def _slope(sums: Record, given: float, target: float, weight: float, noise: float) -> float:
    """The recent slope of the target on a part that was given before it, near the long one."""
    square = weight * given * given + _TINY
    product = weight * given * target + _TINY
    left = _MEMORY / (_MEMORY + weight)
    sums.squares = left * sums.squares + square
    sums.products = left * sums.products + product
    left = _RECENT_MEMORY / (_RECENT_MEMORY + weight)
    sums.recent_squares = left * sums.recent_squares + square
    sums.recent_products = left * sums.recent_products + product

    precision = _RECENT_PRECISION * noise
    long_slope = min((sums.products + noise) / (sums.squares + noise), 1.0)
    slope = (sums.recent_products + precision * long_slope) / (sums.recent_squares + precision)
    return float(min(max(slope, 0.0), 1.0))


@inlined
def _clearness(ballot: Record, product: float, closes: bool) -> float:
    """Add an outcome. Gives 0 while luck could explain the votes, and nears 1 as it cannot.

    A block's vote is cut, or one wild minute would outweigh a day's evidence.
    """
    ballot.block += product
    if closes:
        ballot.blocks += 1
        vote = bounded(ballot.block, _LARGEST_VOTE * ballot.usual_block)
        ballot.usual_block += warming(ballot.blocks, 0.01) * (
            abs(ballot.block) - ballot.usual_block
        )
        ballot.votes = _VOTES_LEFT * ballot.votes + vote
        ballot.doubt = squared(_VOTES_LEFT) * ballot.doubt + vote * vote
        ballot.block = 0.0
    if ballot.votes <= _TINY:
        return 0.0
    return float(max(1 - squared(_LUCK * ballot.doubt / squared(ballot.votes)), 0.0))


@inlined
def _refit(stack: Record, terms: Row, outcome: float, weight: float) -> None:
    """Add the outcome to the faded sums, and move each weight to its best value given the rest."""
    left = np.float32(_MEMORY / (_MEMORY + weight))
    penalty = (stack.noise + 5 / (stack.outcomes + 5)) / squared(_WEIGHT_DEVIATION)
    for one in range(len(terms)):
        weighted = np.float32(weight * terms[one])
        stack.cross[one] = left * stack.cross[one] + weighted * outcome + _TINY
        residual = stack.cross[one] - penalty * stack.weights[one]
        gram = stack.gram[one]
        for other in range(len(terms)):
            gram[other] = left * gram[other] + weighted * terms[other] + np.float32(_TINY)
            residual -= gram[other] * stack.weights[other]
        stack.weights[one] += residual / (gram[one] + penalty)
