"""The endpoints that change something. All go through the store, so any replica can be asked."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import pyarrow as pa
from fastapi import APIRouter, HTTPException, Response
from msgspec.structs import replace

from adapters.model import Model, Span
from replay.market.hours import DAY_NS
from streamer import clock
from streamer.adapt import bases
from streamer.daemon.daemon import Daemon
from streamer.engine.spans import AFTER_ALL_NS
from streamer.settings.daemon import MAX_DAYS, MAX_RANK
from streamer.store.policy import Policy
from streamer.store.presence import POLL_SECONDS
from streamer.store.requests import Action, Request, Requests
from streamer.web.bodies import Body, answer, parse
from streamer.web.sentences import duration, utc
from streamer.web.survey import Survey

_MOST_OPEN_REQUESTS = 32  # of operators
_MOST_EXCLUSIONS = 1_000
_POLICY_SECONDS = 0.5
_SWAP_SECONDS = 1.5  # within which another replica commits a swap, and this one reads that
_FORCE = "force it if that is meant"
_SEQ = pa.schema({"seq": pa.int64()})
Member = TypeVar("Member")
# An empty list is refused, since it mostly comes of a script's search that found nothing.
Symbols = Annotated[list[str], msgspec.Meta(min_length=1)]


class AdaptBody(msgspec.Struct, forbid_unknown_fields=True):
    symbols: Symbols | None = None  # None for all
    days: Annotated[int, msgspec.Meta(ge=1, le=MAX_DAYS)] | None = None
    rank: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)] | None = None
    dry_run: bool = False
    expected_model: str | None = None  # the one that must be serving


class RollbackBody(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    expected_model: str | None = None  # the one that must be serving
    to_model: str | None = None  # the one that must be next in line


class ForgetBody(msgspec.Struct, forbid_unknown_fields=True):
    symbols: Symbols


class PauseBody(msgspec.Struct, forbid_unknown_fields=True):
    paused: bool = True


class PinBody(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    pinned: bool = True
    expected_model: str | None = None  # the one that must be serving


class ExclusionBody(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    first_ns: int
    last_ns: int
    excluded: bool = True
    force: bool = False  # accept a stretch that has no events, or ends far ahead


def add_requests(router: APIRouter, daemon: Daemon) -> None:
    """Add the actions that each symbol's owner carries out, and answers with a verdict."""
    lock = threading.Lock()

    def submit(action: Action, symbols: tuple[str, ...], **options: Any) -> Response:
        name = f"{action}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        request = Request(name, action, "operator", symbols, daemon.now_ns(), **options)
        with lock:
            submitted = _submit_once(daemon.store.requests, request)
        return answer({"id": submitted.id, "symbols": symbols}, 202)

    @router.post("/v1/adaptations")
    def adapt(body: Body) -> Response:
        asked = parse(body, AdaptBody)
        survey = Survey(daemon, only=asked.symbols or ())
        symbols = _served(daemon, survey, asked.symbols)
        _check_serving(survey, symbols, asked.expected_model)
        options = msgspec.structs.asdict(asked)
        del options["symbols"]
        return submit("adapt", symbols, **options)

    @router.post("/v1/rollbacks")
    def roll_back(body: Body) -> Response:
        asked = parse(body, RollbackBody)
        survey = Survey(daemon, only=[asked.symbol])
        symbols = _served(daemon, survey, [asked.symbol])
        _check_serving(survey, symbols, asked.expected_model)
        before = ["no model", "no model", *survey.models(asked.symbol)][-2]
        if asked.to_model not in (None, before):
            raise HTTPException(409, f"a rollback now leads to {before}, not to {asked.to_model}")
        return submit("rollback", symbols, expected_model=asked.expected_model)

    @router.post("/v1/forget")
    def forget(body: Body) -> Response:
        symbols = parse(body, ForgetBody).symbols
        survey = Survey(daemon, only=symbols)
        return submit("forget", _served(daemon, survey, symbols, needs_book=False))


def _submit_once(requests: Requests, request: Request) -> Request:
    """Submit the request. If the same is still open, give that one, so that a retry is safe."""
    waiting = [
        each
        for each in requests.open()
        if each.trigger == "operator" and not requests.is_answered(each)
    ]
    for each in waiting:
        if each.order == request.order and each.symbols == request.symbols:
            return each
    if len(waiting) >= _MOST_OPEN_REQUESTS:
        cause = f"{_MOST_OPEN_REQUESTS} requests are open already; wait for their verdicts"
        raise HTTPException(429, cause)
    requests.submit(request, patient=False)
    return request


def _check_serving(survey: Survey, symbols: Sequence[str], expected: str | None) -> None:
    """Refuse at once an action that is out of date. The owner checks a request again later."""
    for symbol in symbols if expected is not None else ():
        serving = ["no model", *survey.models(symbol)][-1]
        if serving != expected:
            raise HTTPException(409, f"the model has changed: {serving} serves now, not {expected}")


def add_policy(router: APIRouter, daemon: Daemon) -> None:
    """Add the actions that change the store's policy, which every replica follows."""
    store = daemon.store

    def amend(change: Callable[[Policy], Policy]) -> Response:
        policy = store.amend(change)
        _await_policy(daemon, policy)
        return answer(policy)

    def set_pin(symbol: str, is_pinned: bool) -> Response:
        return amend(lambda old: replace(old, pinned=_with(old.pinned, symbol, is_pinned)))

    @router.post("/v1/pause")
    def pause(body: Body) -> Response:
        paused = parse(body, PauseBody).paused
        return amend(lambda old: replace(old, paused=paused))

    @router.post("/v1/pins")
    def pin(body: Body) -> Response:
        asked = parse(body, PinBody)
        symbols = [asked.symbol]
        survey = Survey(daemon, only=symbols)
        was_pinned = asked.symbol in store.policy().pinned
        if not was_pinned:
            _served(daemon, survey, symbols)
        _check_serving(survey, symbols, asked.expected_model)
        policy = set_pin(asked.symbol, asked.pinned)
        if asked.pinned and asked.expected_model and not was_pinned:
            # The symbol's owner may swap its model until it has heard of the pin.
            if survey.entries[asked.symbol].partition not in daemon.partitions:
                time.sleep(_SWAP_SECONDS + (0 if store.folder else POLL_SECONDS))
            try:
                _check_serving(Survey(daemon, only=symbols), symbols, asked.expected_model)
            except HTTPException:
                set_pin(asked.symbol, False)
                raise
        return policy

    @router.post("/v1/exclusions")
    def exclude(body: Body) -> Response:
        asked = parse(body, ExclusionBody, strict=False)
        span = Span(asked.symbol, asked.first_ns, asked.last_ns)
        excluded = store.policy().excluded
        if asked.excluded:
            survey = Survey(daemon, only=[asked.symbol])
            _served(daemon, survey, [asked.symbol])
            _check_new_exclusion(span, excluded)
            if not asked.force:
                _check_is_meant(daemon, survey, span)
        elif span not in excluded:
            raise HTTPException(404, "no exclusion has this symbol and these times")
        return amend(lambda old: replace(old, excluded=_with(old.excluded, span, asked.excluded)))

    @router.post("/v1/base")
    def replace_base(body: Body, packaged: bool = False) -> Response:
        if packaged and body:
            raise HTTPException(422, "give a model file or ask for the packaged base, not both")
        bases.install(store, bases.packaged(store) if packaged else Model.from_bytes(body))
        return answer(store.policy())


def _await_policy(daemon: Daemon, policy: Policy) -> None:
    """Give the daemon a moment to take the policy up, so that the next status shows the change."""
    deadline = clock.monotonic() + _POLICY_SECONDS
    while daemon.policy != policy and clock.monotonic() < deadline:
        time.sleep(0.02)


def _check_new_exclusion(span: Span, excluded: Sequence[Span]) -> None:
    if not all(0 <= ts_ns <= AFTER_ALL_NS for ts_ns in (span.first_ns, span.last_ns)):
        raise HTTPException(422, "the times must lie from 1970 to 2261; give all of the year")
    if span.first_ns > span.last_ns:
        raise HTTPException(422, "the stretch ends before it begins")
    if len(excluded) >= _MOST_EXCLUSIONS:
        cause = f"the store has {_MOST_EXCLUSIONS} exclusions already; undo old ones"
        raise HTTPException(409, cause)


def _check_is_meant(daemon: Daemon, survey: Survey, span: Span) -> None:
    """Refuse a stretch that probably comes of a wrong date or time zone."""
    predictions = survey.predictions(survey.named(span.symbol))
    newest_ns: int | None = predictions[0].ts if predictions else None
    ahead_ns = span.last_ns - max(daemon.now_ns(), newest_ns or 0)
    if ahead_ns > DAY_NS:
        doubt = f"the stretch ends {duration(ahead_ns / 1e9)} from now"
        raise HTTPException(409, f"{doubt}, and nothing is learnt or scored until then; {_FORCE}")
    if newest_ns is not None and span.first_ns <= newest_ns <= span.last_ns:
        return  # that event may not be in the store yet
    window = {"start_ns": span.first_ns, "end_ns": min(span.last_ns + 1, AFTER_ALL_NS), "last": 1}
    for table in ("predictions", "journal"):
        if len(daemon.store.read(table, _SEQ, symbol=span.symbol, **window)):
            return
    newest = f" (its newest is from {utc(newest_ns)})" if newest_ns else ""
    raise HTTPException(409, f"{span.symbol} has no event in this stretch{newest}; {_FORCE}")


def _served(
    daemon: Daemon, survey: Survey, asked: list[str] | None, needs_book: bool = True
) -> tuple[str, ...]:
    """The symbols asked for, or all for None. Each must be one that some replica is to serve."""
    served = {
        symbol
        for symbol, entry in survey.entries.items()
        if daemon.reads(entry.partition)
        and (entry.events or entry.state != "no_book" or not needs_book)
    }
    for symbol in asked or ():
        if survey.named(symbol) and symbol not in served:
            cause = f"{symbol!r} is not served: it has no book, or its partition is not read"
            raise HTTPException(404, cause)
    if not served:
        raise HTTPException(409, "no symbol is served yet")
    return tuple(sorted(set(asked or served)))


def _with(members: tuple[Member, ...], member: Member, is_wanted: bool) -> tuple[Member, ...]:
    """Add the member to the tuple, or take it out."""
    others = tuple(each for each in members if each != member)
    return (*others, member) if is_wanted else others
