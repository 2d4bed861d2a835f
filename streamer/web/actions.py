"""The endpoints that change something. All go through the store, so any replica can be asked."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Response
from msgspec.structs import replace

from adapters.model import Model, Span
from streamer import clock
from streamer.adapt import bases
from streamer.daemon.daemon import Daemon
from streamer.settings.daemon import MAX_DAYS, MAX_RANK
from streamer.store.policy import Policy
from streamer.store.requests import Action, Request, Requests
from streamer.web.bodies import Body, answer, parse, unknown_symbol
from streamer.web.observer import Observer
from streamer.web.views import named_entries

_MOST_OPEN_REQUESTS = 32  # of operators
_MOST_EXCLUSIONS = 1_000
_POLICY_SECONDS = 0.5
Member = TypeVar("Member")
TimeNs = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
# An empty list is refused, since it mostly comes of a script's search that found nothing.
Symbols = Annotated[list[str], msgspec.Meta(min_length=1)]


class AdaptBody(msgspec.Struct, forbid_unknown_fields=True):
    symbols: Symbols | None = None  # None for all
    days: Annotated[int, msgspec.Meta(ge=1, le=MAX_DAYS)] | None = None
    rank: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)] | None = None
    dry_run: bool = False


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


class ExclusionBody(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    first_ns: TimeNs
    last_ns: TimeNs
    excluded: bool = True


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
        return submit("adapt", symbols, days=asked.days, rank=asked.rank, dry_run=asked.dry_run)

    @router.post("/v1/rollbacks")
    def roll_back(body: Body) -> Response:
        asked = parse(body, RollbackBody)
        symbols = _served(observer, [asked.symbol])
        _check_models(observer, asked)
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


def _check_models(observer: Observer, asked: RollbackBody) -> None:
    """Refuse at once a rollback that is out of date. The owner checks again when it acts."""
    survey = observer.survey()
    (status,) = survey.symbols(named_entries(survey, asked.symbol))
    if asked.expected_model not in (None, status.model):
        cause = f"the model has changed: {status.model} serves now, not {asked.expected_model}"
        raise HTTPException(409, cause)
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

    @router.post("/v1/pause")
    def pause(body: Body) -> Response:
        paused = parse(body, PauseBody).paused
        return amend(lambda old: replace(old, paused=paused))

    @router.post("/v1/pins")
    def pin(body: Body) -> Response:
        asked = parse(body, PinBody)
        if asked.symbol not in store.policy().pinned:
            _served(observer, [asked.symbol])
        return amend(lambda old: replace(old, pinned=_with(old.pinned, asked.symbol, asked.pinned)))

    @router.post("/v1/exclusions")
    def exclude(body: Body) -> Response:
        asked = parse(body, ExclusionBody, strict=False)
        span = Span(asked.symbol, asked.first_ns, asked.last_ns)
        excluded = store.policy().excluded
        if asked.excluded:
            _served(observer, [asked.symbol])
            _check_new_exclusion(span, excluded)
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
    if span.first_ns > span.last_ns:
        raise HTTPException(422, "the stretch ends before it begins")
    if len(excluded) >= _MOST_EXCLUSIONS:
        cause = f"the store has {_MOST_EXCLUSIONS} exclusions already; undo old ones"
        raise HTTPException(409, cause)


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
