"""When automation may try a symbol again. Pure functions of its record and a verdict."""

import math

from msgspec.structs import replace

from adapters.recipe import GROWTH, MAX_EVENTS
from streamer.store.policy import Policy
from streamer.store.requests import Verdict
from streamer.store.state import Attempts, SymbolRecord


def restraint(record: SymbolRecord, policy: Policy, now_ns: int, by_operator: bool) -> str | None:
    """The reason why the symbol's model must not change now, or None if it may."""
    if record.name in policy.pinned:
        return "Its model is pinned."
    if policy.paused and not by_operator:
        return "Adaptation is paused."
    if now_ns < record.held_until_ns and not by_operator:
        return "The operator rolled it back, so automation leaves it alone for now."
    return None


def after(
    attempts: Attempts,
    verdict: Verdict,
    trained: range | None,
    events: int,
    now_ns: int,
    hold_ns: int,
) -> Attempts:
    """Note an attempt, and put off whatever asked for it, so that it does not ask again at once.

    `trained` holds the `seq`s that a trainer was given, if one was, and `events` is the symbol's
    number of events.
    """
    if verdict.outcome == "rolled_back":
        attempts = replace(attempts, held_until_ns=now_ns + hold_ns)
    elif verdict.trigger == "operator" and verdict.outcome in ("swapped", "reverted"):
        attempts = replace(attempts, held_until_ns=0)
    if trained and verdict.outcome != "failed":
        attempts = replace(attempts, attempted_seq=trained.stop)

    if verdict.trigger == "drift":
        attempts = replace(attempts, drifted_ns=now_ns, retry_seq=0)
        if trained:
            return _when_grown(replace(attempts, regime_seq=trained.start), trained.stop)
    elif attempts.retry_seq and (trained or verdict.trigger in ("first", "follow_up")):
        return _when_grown(attempts, trained.stop if trained else events)
    return attempts


def _when_grown(attempts: Attempts, events: int) -> Attempts:
    """A new symbol or regime adapts again whenever its events have grown, until they suffice."""
    grown = math.ceil(GROWTH * (events - attempts.regime_seq))
    return replace(attempts, retry_seq=attempts.regime_seq + grown if grown <= MAX_EVENTS else 0)
