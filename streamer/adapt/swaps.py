"""Changes of a partition's models. Each is committed, with its first `seq`, before it serves."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import structlog
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import Model, merge
from adapters.recipe import MIN_EVENTS
from adapters.serving.scoreboard import GAIN
from streamer.daemon.partition import Partition
from streamer.daemon.state import Served
from streamer.store.commits import Commit
from streamer.store.requests import Request, Verdict
from streamer.store.store import Store, file_name

log = structlog.get_logger(__name__)
_LOGGED = ("symbol", "outcome", "trigger", "model", "reason", "dry_run")
KEPT_MODELS = 6  # the one that serves, and five to roll back to


class Decision(NamedTuple):
    verdict: Verdict
    model: Model | None = None  # the base or the adapter that is to serve, if that changes
    also: Sequence[Request] = ()  # other requests that it answers


def carry_out(partition: Partition, decisions: Sequence[Decision], now_ns: int) -> list[Verdict]:
    started = time.perf_counter()
    partition.flush()  # outside the lock, or a broker that is down would hold up every endpoint
    with partition.lock:
        verdicts = [_note(partition, decision, now_ns) for decision in decisions]
        copies = [
            replace(verdict, request=request.id, trigger=request.trigger)
            for verdict, decision in zip(verdicts, decisions, strict=True)
            for request in decision.also
        ]
        partition.add_housework(Commit(verdicts=[*verdicts, *copies]))
        partition.commit()
        for verdict, model, _ in decisions:
            if model is not None:
                partition.wait()
                partition.engine.swap(verdict.symbol, model if model.card.base else None)
    return _logged(verdicts, pause_ms=round(1000 * (time.perf_counter() - started), 1))


def _logged(verdicts: list[Verdict], **more: float) -> list[Verdict]:
    for verdict in verdicts:
        shown = {name: getattr(verdict, name) for name in _LOGGED}
        (log.error if verdict.outcome == "failed" else log.info)("verdict", **shown, **more)
    return verdicts


def usable(store: Store, base: Model, model: str) -> Model:
    """The stored model, if it is whole, finite and of this base."""
    if model == base.id:
        return base
    adapter = store.load(model)
    if not all(np.isfinite(weight).all() for weight in merge(base, adapter).weights.values()):
        raise ModelError(f"{model} has weights that are not finite")
    return adapter


def load_adapters(partition: Partition, store: Store, now_ns: int) -> list[Verdict]:
    """Put the committed adapters into the engine. In place of a damaged one, the base serves.

    That waits for no commit, since this may be the middle of a batch, and the next owner would decide the same.
    """
    base, damaged = partition.engine.base, []
    for symbol in sorted(partition.unloaded):
        try:
            model = usable(store, base, partition.record(symbol).models[-1].model)
            partition.engine.swap(symbol, model if model.card.base else None)
        except ModelError as error:
            request = f"damage-{file_name(partition.record(symbol).models[-1].model)}"
            reason = f"The base serves, because {error}."
            verdict = Verdict(
                request=request, symbol=symbol, trigger="damage", outcome="failed", reason=reason
            )
            damaged.append(_note(partition, Decision(verdict, base), now_ns))
            partition.engine.swap(symbol, None)
    partition.unloaded.clear()
    partition.add_housework(Commit(verdicts=damaged))
    return _logged(damaged)


def replace_base(partition: Partition, base: Model, now_ns: int) -> list[Verdict]:
    """Every symbol starts afresh on the new base, and adapts once it has events that the base has not seen."""
    request, reason = (
        f"base-{base.id}-{now_ns}",
        "The operator replaced the base, so its adapters are retired.",
    )
    decisions = []
    for symbol in sorted(partition.served):
        partition.update(
            symbol, retry_seq=partition.next_seq(symbol) + MIN_EVENTS, attempted_seq=0, regime_seq=0
        )
        verdict = Verdict(
            request=request, symbol=symbol, trigger="new_base", outcome="reverted", reason=reason
        )
        decisions.append(Decision(verdict, base))
    partition.state.base = base.id
    verdicts = carry_out(partition, decisions, now_ns)
    partition.wait()
    partition.engine.set_base(base)
    return verdicts


def _note(partition: Partition, decision: Decision, now_ns: int) -> Verdict:
    """Enter the decision in the symbol's record, and complete its verdict."""
    (verdict, model, _), symbol = decision, decision.verdict.symbol
    record, seq = partition.record(symbol), partition.next_seq(symbol)
    previous = record.models[-1]
    verdict = replace(
        verdict, previous=previous.model, model=model.id if model else previous.model,
        from_seq=seq, clock_ns=now_ns, decided_ns=time.time_ns(),
    )  # fmt: skip
    if model is not None and model.id != previous.model:
        models = _with(
            record.models,
            Served(model.id, seq, now_ns, verdict.outcome, verdict.decided_ns),
            verdict,
        )
        for retired in {old.model for old in record.models} - {kept.model for kept in models}:
            if retired.startswith("adapter"):
                partition.discard(retired)
        predicted_by = previous.model if previous.since_seq < seq else record.predicted_by
        partition.update(symbol, models=models, predicted_by=predicted_by)
        partition.engine.slots["block_counts"][partition.engine.slots.number[symbol], GAIN] = 0
    if not verdict.dry_run:
        partition.update(symbol, verdict=verdict)
    return verdict


def _with(models: tuple[Served, ...], new: Served, verdict: Verdict) -> tuple[Served, ...]:
    if verdict.trigger == "new_base":
        return (new,)
    if verdict.outcome == "rolled_back":
        return (*models[:-2], new)
    if verdict.trigger == "damage":
        models = models[:-1]
    return (*models[: -1 if models and models[-1].model == new.model else None], new)[-KEPT_MODELS:]
