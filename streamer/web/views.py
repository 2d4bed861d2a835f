"""The endpoints that only read."""

import re
from collections import Counter
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response

from streamer.evaluation.recent import recent_forecasts, recent_peers, recent_scores
from streamer.store.rejects import Example, Examples
from streamer.store.requests import Request, Requests
from streamer.web.bodies import answer
from streamer.web.observer import Observer, Order
from streamer.web.status import PartitionStatus
from streamer.web.survey import Survey

_NAMED_SYMBOLS = 3  # of an open request, or of a reason for rejects
_NEAR_BYTES = 80  # shown on each side of a fault whose place is known


class OpenRequest(msgspec.Struct, kw_only=True):
    """A request that still lacks verdicts, whoever made it."""

    id: str
    action: str
    trigger: str
    state: str
    dry_run: bool
    symbols: int
    answered: int
    first_symbols: list[str]  # of those that still wait
    awaits_symbol: bool  # whether the query's `symbol` is among those that still wait
    age_seconds: float


class RejectGroup(msgspec.Struct):
    """The rejects of one reason."""

    reason: str
    count: int  # of messages and rows, since the store began
    symbols: list[str] = []  # a few of those that had it lately
    more_symbols: int = 0
    newest: dict[str, object] | None = None  # None until it is committed, and once it has expired


def add_live_views(router: APIRouter, observer: Observer) -> None:
    """Add the views of the daemon's memory, which answer whatever the store does."""

    @router.get("/v1/status")
    def status(symbol: str | None = None) -> Response:
        survey = observer.survey()
        return answer(survey.status(survey.named(symbol)))

    @router.get("/v1/predictions")
    def predictions(symbol: str | None = None) -> Response:
        survey = Survey(observer.daemon, only=[symbol] if symbol else ())
        return answer(survey.predictions(survey.named(symbol)))

    @router.get("/v1/overview")
    def overview(
        symbol: str | None = None,
        search: str = "",
        only: str | None = None,
        order: Order = "attention",
        fresh: bool = False,
    ) -> Response:
        return answer(observer.overview(symbol, search, only, order, fresh))


def add_stored_views(router: APIRouter, observer: Observer) -> None:
    """Add the views that read the store."""
    store = observer.daemon.store
    requests = store.requests
    examples = Examples(store)

    def known(symbol: str) -> str:
        if symbol not in observer.survey(fresh=False).entries:
            observer.survey().named(symbol)
        return symbol

    @router.get("/v1/policy")
    def policy() -> Response:
        return answer(store.policy())

    @router.get("/v1/forecasts")
    def forecasts(symbol: str, horizon: str) -> Response:
        horizons = {each.name: each for each in observer.daemon.base.spec.horizons}
        if horizon not in horizons:
            raise HTTPException(404, f"the base's horizons are: {', '.join(horizons) or 'none'}")
        return answer(recent_forecasts(store, known(symbol), horizons[horizon]))

    @router.get("/v1/scores")
    def scores(symbol: str) -> Response:
        return answer(recent_scores(store, known(symbol)))

    @router.get("/v1/peers")
    def peers(symbol: str) -> Response:
        return answer(recent_peers(store, known(symbol)))

    @router.get("/v1/verdicts")
    def verdicts(
        symbol: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        skipped: bool = True,
    ) -> Response:
        return answer(requests.verdicts(symbol, limit, skip=() if skipped else ("skipped",)))

    @router.get("/v1/rejects")
    def rejects() -> Response:
        return answer(_grouped(observer.survey(fresh=False).partitions(), examples))

    @router.get("/v1/requests")
    def open_requests(symbol: str | None = None) -> Response:
        described = [_describe(requests, request, symbol) for request in requests.open()]
        waiting = [each for each in described if each.answered < each.symbols]
        return answer(sorted(waiting, key=lambda request: -request.age_seconds))

    @router.get("/v1/adaptations/{id}")
    @router.get("/v1/rollbacks/{id}")
    @router.get("/v1/forget/{id}")
    def progress(id: str) -> Response:
        found = requests.progress(id)
        if found is None:
            raise HTTPException(404, "no request has this id")
        return answer(found)


def _describe(requests: Requests, request: Request, symbol: str | None) -> OpenRequest:
    waiting = requests.unanswered(request)
    return OpenRequest(
        id=request.id,
        action=request.action,
        trigger=request.trigger,
        state="running" if requests.is_running(request) else "queued",
        dry_run=request.dry_run,
        symbols=len(request.symbols),
        answered=len(request.symbols) - len(waiting),
        first_symbols=waiting[:_NAMED_SYMBOLS],
        awaits_symbol=symbol in waiting,
        age_seconds=requests.age(request),
    )


def _grouped(partitions: list[PartitionStatus], examples: Examples) -> list[RejectGroup]:
    """Every reason with its whole count and its newest reject. The most frequent come first."""
    counts = sum((Counter(partition.rejects) for partition in partitions), Counter[str]())
    found = [examples.find(each.name, each.rejects) for each in partitions if each.rejects]
    return [
        _group(reason, count, [each[reason] for each in found if reason in each])
        for reason, count in counts.most_common()
    ]


def _group(reason: str, count: int, examples: list[Example]) -> RejectGroup:
    if not examples:
        return RejectGroup(reason, count)
    newest = max((each.newest for each in examples), key=lambda reject: reject.ts)
    symbols = sorted({symbol for each in examples for symbol in each.symbols})
    value = newest.value or b""
    near = b""
    if place := re.search(r"\(byte (\d+)\)", newest.detail):  # as the JSON parser gives it
        near = value[max(int(place[1]) - _NEAR_BYTES, 0) : int(place[1]) + _NEAR_BYTES]
    texts = {"value": _text(value), "near_fault": _text(near)}
    named = symbols[:_NAMED_SYMBOLS]
    return RejectGroup(reason, count, named, len(symbols) - len(named), newest._asdict() | texts)


def _text(content: bytes) -> str:
    return content.decode(errors="backslashreplace")
