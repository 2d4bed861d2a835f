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
from streamer.engine.spans import LATEST_NS
from streamer.settings.daemon import MAX_DAYS, MAX_RANK
from streamer.store.policy import Policy
from streamer.store.requests import Action, Request, Requests
from streamer.web.bodies import Body, answer, parse, unknown_symbol
from streamer.web.observer import Observer
from streamer.web.sentences import duration, utc
from streamer.web.views import named_entries

_MOST_OPEN_REQUESTS = 32  # of operators
_MOST_EXCLUSIONS = 1_000
_POLICY_SECONDS = 0.5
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
    force: bool = False  # also a stretch that looks like a slip of the hand


def request_actions(observer: Observer) -> APIRouter:
    """Actions that each symbol's owner carries out, and answers with a verdict."""
    router = APIRouter()
    requests = observer.daemon.store.requests
    lock = threading.Lock()

    def submit(action: Action, symbols: tuple[str, ...], **options: Any) -> Response:
        name = f"{action}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        request = Request(name, action, "operator", symbols, observer.daemon.now_ns(), **options)
        with lock:
            submitted = _submit_once(requests, request)
        return answer({"id": submitted.id, "symbols": symbols}, 202)

    @router.post("/v1/adaptations")
    def adapt(body: Body) -> Response:
        asked = parse(body, AdaptBody)
        symbols = _served(observer, asked.symbols)
        _check_serving(observer, symbols, asked.expected_model)
        return submit(
            "adapt",
            symbols,
            days=asked.days,
            rank=asked.rank,
            dry_run=asked.dry_run,
            expected_model=asked.expected_model,
        )

    @router.post("/v1/rollbacks")
    def roll_back(body: Body) -> Response:
        asked = parse(body, RollbackBody)
        symbols = _served(observer, [asked.symbol])
        _check_serving(observer, symbols, asked.expected_model)
        _check_model_before(observer, asked)
        return submit("rollback", symbols, expected_model=asked.expected_model)

    @router.post("/v1/forget")
    def forget(body: Body) -> Response:
        symbols = parse(body, ForgetBody).symbols
        return submit("forget", _served(observer, symbols, needs_book=False))

    return router


def _submit_once(requests: Requests, request: Request) -> Request:
    """Submit the request, unless a like one is still open, which then stands for it."""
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
    requests.submit(request, wait=True)
    return request


def _check_serving(observer: Observer, symbols: Sequence[str], expected: str | None) -> None:
    """Refuse at once an action that is out of date. The owner checks a request again later."""
    if expected is None:
        return
    survey = observer.survey()
    entries = [entry for symbol in symbols for entry in named_entries(survey, symbol)]
    for status in survey.symbols(entries):
        if status.model != expected:
            cause = f"the model has changed: {status.model} serves now, not {expected}"
            raise HTTPException(409, cause)


def _check_model_before(observer: Observer, asked: RollbackBody) -> None:
    survey = observer.survey()
    (status,) = survey.symbols(named_entries(survey, asked.symbol))
    before = status.models[-2].model if len(status.models) > 1 else "no model"
    if asked.to_model not in (None, before):
        raise HTTPException(409, f"a rollback now leads to {before}, not to {asked.to_model}")


def policy_actions(observer: Observer) -> APIRouter:
    """Actions that change the store's policy, which every replica follows."""
    router = APIRouter()
    store = observer.daemon.store

    def amend(change: Callable[[Policy], Policy]) -> Response:
        policy = store.amend(change)
        _await_policy(observer.daemon, policy)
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
        was_pinned = asked.symbol in store.policy().pinned
        if not was_pinned:
            _served(observer, [asked.symbol])
        _check_serving(observer, [asked.symbol], asked.expected_model)
        pinned = set_pin(asked.symbol, asked.pinned)
        if asked.pinned and not was_pinned:
            try:  # a swap may have come while the pin was being stored
                _check_serving(observer, [asked.symbol], asked.expected_model)
            except HTTPException:
                set_pin(asked.symbol, False)
                raise
        return pinned

    @router.post("/v1/exclusions")
    def exclude(body: Body) -> Response:
        asked = parse(body, ExclusionBody, strict=False)
        span = Span(asked.symbol, asked.first_ns, asked.last_ns)
        excluded = store.policy().excluded
        if asked.excluded:
            _served(observer, [asked.symbol])
            _check_new_exclusion(span, excluded)
            if not asked.force:
                _check_is_meant(observer, span)
        elif span not in excluded:
            raise HTTPException(404, "no exclusion has this symbol and these times")
        return amend(lambda old: replace(old, excluded=_with(old.excluded, span, asked.excluded)))

    @router.post("/v1/base")
    def replace_base(body: Body, packaged: bool = False) -> Response:
        if packaged and body:
            raise HTTPException(422, "give a model file or ask for the packaged base, not both")
        bases.install(store, bases.packaged(store) if packaged else Model.from_bytes(body))
        return answer(store.policy())

    return router


def _await_policy(daemon: Daemon, policy: Policy) -> None:
    """Give the daemon a moment to take the policy up, so that the next status shows the change."""
    deadline = clock.monotonic() + _POLICY_SECONDS
    while daemon.policy != policy and clock.monotonic() < deadline:
        time.sleep(0.02)


def _check_new_exclusion(span: Span, excluded: Sequence[Span]) -> None:
    if not all(0 <= ts_ns <= LATEST_NS for ts_ns in (span.first_ns, span.last_ns)):
        raise HTTPException(422, "the times must lie from 1970 to 2261; give all of the year")
    if span.first_ns > span.last_ns:
        raise HTTPException(422, "the stretch ends before it begins")
    if len(excluded) >= _MOST_EXCLUSIONS:
        cause = f"the store has {_MOST_EXCLUSIONS} exclusions already; undo old ones"
        raise HTTPException(409, cause)


def _check_is_meant(observer: Observer, span: Span) -> None:
    """Refuse a stretch that probably comes of a wrong date or time zone."""
    survey = observer.survey()
    (status,) = survey.symbols(named_entries(survey, span.symbol))
    newest_ns: int | None = getattr(status.prediction, "ts", None)
    ahead_ns = span.last_ns - max(observer.daemon.now_ns(), newest_ns or 0)
    if ahead_ns > DAY_NS:
        doubt = f"the stretch ends {duration(ahead_ns / 1e9)} from now"
        raise HTTPException(409, f"{doubt}, and nothing is learnt or scored until then; {_FORCE}")
    if newest_ns is not None and span.first_ns <= newest_ns <= span.last_ns:
        return  # that event may not be in the store yet
    window = {"start_ns": span.first_ns, "end_ns": min(span.last_ns + 1, LATEST_NS), "last": 1}
    for table in ("predictions", "journal"):
        if len(observer.daemon.store.read(table, _SEQ, symbol=span.symbol, **window)):
            return
    newest = f" (its newest is from {utc(newest_ns)})" if newest_ns else ""
    raise HTTPException(409, f"{span.symbol} has no event in this stretch{newest}; {_FORCE}")


def _served(
    observer: Observer, asked: list[str] | None, needs_book: bool = True
) -> tuple[str, ...]:
    """The symbols asked for, or all for None. Each must be one that some replica is to serve."""
    entries = observer.survey().entries
    served = {
        symbol
        for symbol, entry in entries.items()
        if observer.daemon.reads(entry.partition)
        and (entry.events or entry.state != "no_book" or not needs_book)
    }
    for symbol in asked or ():
        if symbol not in entries:
            raise unknown_symbol(symbol)
        if symbol not in served:
            cause = f"{symbol!r} is not served: it has no book, or its partition is not read"
            raise HTTPException(404, cause)
    if not served:
        raise HTTPException(409, "no symbol is served yet")
    return tuple(sorted(set(asked or served)))


def _with(members: tuple[Member, ...], member: Member, is_wanted: bool) -> tuple[Member, ...]:
    """The members with this one at their end, or without it."""
    others = tuple(each for each in members if each != member)
    return (*others, member) if is_wanted else others
