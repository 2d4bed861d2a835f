"""A user's own signals, turned into terms of a usual size whatever their scale or offset.

A signal counts from the symbol's next event on. Its own stamp is never read: all times here are
those of the events. Each term is a series less its own recent mean, so no level matters.
"""

import numpy as np

from adapters.compiling import inlined, subroutine
from adapters.numerics import Record, Row, bounded, fading, squared, warming

MOST_SIGNALS = 8  # of one symbol
TERMS_EACH = 5
# In place of a trade's side, these mark a plain signal and a reference price.
PLAIN, REFERENCE = 2.0, 3.0
STATES = ("warming_up", "flowing", "stopped")
WARMING_UP, FLOWING, STOPPED = range(3)

# The seconds over which each term's mean is taken. A plain signal's first two terms are its level.
# A reference price's first two are its distance from our mid, and the others its own moves.
_PLAIN_SECONDS = (600.0, 600.0, 0.3, 3.0, 30.0)
_REFERENCE_SECONDS = (3.0, 100.0, 0.3, 3.0, 30.0)
_BASIS_TERMS = 2
_LONGEST_STEP_SECONDS = 60.0  # so that a night does not count as hours of the evening's value

_STRAYS = 16  # so many wild values in a row are a new scale, and the first values are all wild
_WILD_DEVIATIONS = 30.0
_WILD_BASIS_BPS = 300.0  # a reference price nearer to its usual distance than this is never wild
_LARGEST_DEVIATIONS = 12.0
_VALUES_REMEMBERED = 5_000

# A signal begins to fade once it is some usual gaps late, and has stopped after many.
_FADING_GAPS, _FADING_SECONDS = 4.0, 1.0
_STOPPED_GAPS, _STOPPED_SECONDS = 30.0, 60.0
_GAPS_LEFT = 0.995  # of the sums of gaps, at each arrival

SIGNAL = np.dtype(
    [
        ("is_reference", np.bool_),
        ("is_new", np.bool_),  # it has come since the last event
        ("given", np.float64),  # the newest value
        ("judged", np.float64),  # the newest that an event has seen
        ("strays", np.int64),  # how many of the last values were wild
        ("stray_values", np.float64, _STRAYS),  # in rising order
        ("values", np.float64),  # that the scale rests on; 0 until it is known
        ("center", np.float64),
        ("variance", np.float64),
        ("level", np.float64),  # that stands: in deviations, or a price's logarithm in bps
        ("event_ns", np.int64),  # the last event
        ("arrived_ns", np.int64),  # the event by which the last sound value came
        ("gaps", np.float64),  # the faded sum of the seconds between values
        ("gap_squares", np.float64),
        ("seconds", np.float64),  # that the means rest on
        ("series", np.float64, TERMS_EACH),  # at the last event
        ("means", np.float64, TERMS_EACH),
    ],
    align=True,
)
DESCRIBED = np.dtype(  # a symbol's signals at one event
    [
        ("count", np.int64),
        ("terms", np.float32, (MOST_SIGNALS, TERMS_EACH)),
        ("is_reference", np.int8, MOST_SIGNALS),  # then its terms are in bps
        ("is_flowing", np.int8, MOST_SIGNALS),
    ],
    align=True,
)


@inlined
def on_value(signal: Record, value: float, kind: float) -> None:
    signal.is_reference = kind == REFERENCE
    signal.is_new = True
    signal.given = value


@subroutine
def on_event(signal: Record, ts_ns: int, mid: float, opens_run: bool, terms: Row) -> int:
    """Write the signal's TERMS_EACH terms at this event, and return its place among STATES."""
    own_level = 1e4 * np.log(mid)
    _follow_means(signal, ts_ns)
    if opens_run:
        # What came before a gap says nothing after it, and the gap is not the signal's fault.
        signal.seconds *= not signal.is_reference
        signal.arrived_ns = min(signal.arrived_ns, ts_ns)
    if signal.is_new:
        _judge(signal, own_level)
        if not signal.strays:
            _note_arrival(signal, ts_ns)
    signal.is_new = False

    presence = _presence(signal, ts_ns) if signal.values else 0.0
    for term in range(TERMS_EACH):
        is_basis = signal.is_reference and term < _BASIS_TERMS
        signal.series[term] = signal.level - own_level * is_basis
        if not signal.seconds:
            signal.means[term] = signal.series[term]
        terms[term] = presence * (signal.series[term] - signal.means[term])
    if not presence:
        signal.seconds = 0.0
        return STOPPED if signal.values else WARMING_UP
    signal.seconds += 1e-9  # the means have begun
    return FLOWING


@inlined
def _follow_means(signal: Record, ts_ns: int) -> None:
    """Add the time since the last event, during which the series stood still."""
    seconds = min(max(1e-9 * (ts_ns - signal.event_ns), 0.0), _LONGEST_STEP_SECONDS)
    signal.event_ns = ts_ns
    if not (seconds and signal.seconds):
        return
    signal.seconds += seconds
    spans = _REFERENCE_SECONDS if signal.is_reference else _PLAIN_SECONDS
    for term in range(TERMS_EACH):
        rate = max(1 - fading(seconds / spans[term]), seconds / signal.seconds)
        signal.means[term] += rate * (signal.series[term] - signal.means[term])


@inlined
def _judge(signal: Record, own_level: float) -> None:
    """Let the new value stand, unless it is wild. Only values that differ shape the scale."""
    if signal.given == signal.judged and (signal.values or signal.strays):
        return
    signal.judged = signal.given
    price_level = 1e4 * np.log(signal.given) if signal.is_reference else 0.0
    value = price_level - own_level if signal.is_reference else signal.given
    reach = max(_WILD_DEVIATIONS * np.sqrt(signal.variance), _WILD_BASIS_BPS * signal.is_reference)
    if signal.values and abs(value - signal.center) <= reach:
        signal.values += 1
        rate = warming(signal.values, 1 / _VALUES_REMEMBERED)
        signal.variance += rate * (squared(value - signal.center) - signal.variance)
        signal.center += rate * (value - signal.center)
    elif not _is_new_scale(signal, value):
        return
    signal.strays = 0
    deviations = bounded((value - signal.center) / np.sqrt(signal.variance), _LARGEST_DEVIATIONS)
    signal.level = price_level if signal.is_reference else deviations


@inlined
def _is_new_scale(signal: Record, value: float) -> bool:
    """Keep a wild value. With enough of them, take a scale from their quartiles."""
    kept = signal.stray_values
    place = signal.strays
    while place and kept[place - 1] > value:
        kept[place] = kept[place - 1]
        place -= 1
    kept[place] = value
    signal.strays += 1
    if signal.strays < _STRAYS:
        return False
    signal.values = _STRAYS
    signal.center = kept[_STRAYS // 2]
    signal.variance = squared(0.7 * (kept[-_STRAYS // 4] - kept[_STRAYS // 4 - 1]))
    signal.seconds = 0.0
    return True


@inlined
def _note_arrival(signal: Record, ts_ns: int) -> None:
    if signal.arrived_ns:
        gap = min(1e-9 * (ts_ns - signal.arrived_ns), _stopped_after(signal) / 4)
        signal.gaps = _GAPS_LEFT * signal.gaps + gap
        signal.gap_squares = _GAPS_LEFT * signal.gap_squares + gap * gap
    signal.arrived_ns = ts_ns


@inlined
def _usual_gap(signal: Record) -> float:
    """The length of the gap that a moment usually lies in. Bursts do not shorten it."""
    return float(signal.gap_squares / signal.gaps) if signal.gaps > 0 else 0.0


@inlined
def _stopped_after(signal: Record) -> float:
    return max(_STOPPED_GAPS * _usual_gap(signal), _STOPPED_SECONDS)


@inlined
def _presence(signal: Record, ts_ns: int) -> float:
    """1 while the signal comes as often as it used to, then less, and 0 once it has stopped."""
    age = 1e-9 * (ts_ns - signal.arrived_ns)
    patience = max(_FADING_GAPS * _usual_gap(signal), _FADING_SECONDS)
    if age <= patience:
        return 1.0
    return squared(patience / age) if age < _stopped_after(signal) else 0.0
