"""Works out the answer to a task: at once where the rules decide it, or from a training."""

import zlib
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from adapters.errors import ModelError
from adapters.gate import Judgement
from adapters.recipe import MIN_EVENTS
from replay.market.hours import MINUTE_NS
from streamer.adapt import retries
from streamer.adapt.jobs import Adaptation
from streamer.adapt.journal import Lookback
from streamer.adapt.queue import Task
from streamer.daemon.daemon import Daemon
from streamer.daemon.decisions import Answer
from streamer.daemon.loading import load_adapter
from streamer.errors import StreamerError
from streamer.store.requests import Verdict
from streamer.store.snapshots import lookback_of
from streamer.store.state import SymbolRecord


def at_once(daemon: Daemon, task: Task) -> Answer | None:
    """The answer to a task that needs no training, such as a rollback or a refusal, or None."""
    request = task.request
    record = task.partition.record(task.symbol)
    if request.action == "forget":
        return _forget(daemon, task)
    if record is None:
        return Answer(task.verdict("skipped", "It has been forgotten, or has moved."))
    if request.expected_model not in (None, record.model):
        reason = (
            f"Nothing changed, because {record.model} serves now, not {request.expected_model}."
        )
        return _answer(daemon, task, task.verdict("failed", reason))
    if not request.dry_run and (restraint := _restraint(daemon, task, record)):
        return _answer(daemon, task, task.verdict("skipped", restraint))
    if request.action == "rollback":
        return _roll_back(daemon, task, record)
    if request.action == "withdraw":
        return _withdraw(daemon, task)

    next_seq = task.partition.stored_events(task.symbol)
    if (events := next_seq - record.first_seq) < MIN_EVENTS:
        reason = f"It has {events:,} events, and an adaptation needs {MIN_EVENTS:,}."
    elif next_seq == record.attempts.attempted_seq and not request.dry_run:
        reason = "It has no new events since the last attempt."
    else:
        return None
    return _answer(daemon, task, task.verdict("skipped", reason))


def job_for(daemon: Daemon, task: Task, record: SymbolRecord) -> Adaptation:
    """The training that the task asks for, on the events that are in the journal."""
    request = task.request
    settings = daemon.settings
    base = task.partition.base
    next_seq = task.partition.stored_events(task.symbol)
    first_seq = record.first_seq
    if request.trigger == "follow_up":
        first_seq = record.attempts.regime_seq
    elif request.trigger == "drift":
        view = task.partition.view()
        fallen = int(view.readings.fall_events[view.slot_of[task.symbol]])
        first_seq = max(next_seq - max(fallen, MIN_EVENTS), first_seq)
    days, events = lookback_of(request.days or settings.adapt_days)
    return Adaptation(
        store=daemon.store.location,
        lookback=Lookback(task.symbol, range(first_seq, next_seq), days, request.due_ns, events),
        base=base.id,
        serving=record.model,
        rank=request.rank or settings.rank,
        seed=zlib.crc32(f"{task.symbol} {next_seq} {base.id}".encode(), settings.seed),
        dry_run=request.dry_run,
    )


def after_training(
    daemon: Daemon,
    tasks: Sequence[Task],
    job: Adaptation,
    result: tuple[Judgement, str | None] | StreamerError,
    seconds: float,
) -> Answer:
    """The answer to tasks that asked for this training, given its result or its error."""
    task = tasks[0]
    try:
        if isinstance(result, StreamerError):
            raise result
        answer = _judged(daemon, task, job, *result)
    except (StreamerError, ModelError) as error:
        reason = f"Training failed, and serving goes on as it was: {error}."
        answer = Answer(task.verdict("failed", reason))
    verdict = replace(answer.verdict, seconds=round(seconds, 2))
    attempts = _answer(daemon, task, verdict, trained=job.lookback.seqs).attempts
    also = [other.request for other in tasks[1:]]
    return Answer(verdict, answer.model, answer.adapter, attempts, also)


def _judged(
    daemon: Daemon, task: Task, job: Adaptation, judgement: Judgement, adapter: str | None
) -> Answer:
    record = task.partition.record(task.symbol)
    base = task.partition.base
    verdict = task.verdict(**asdict(judgement))
    if job.dry_run or judgement.outcome not in ("swapped", "reverted"):
        return Answer(verdict)
    if record is None or (job.base, job.serving) != (base.id, record.model):
        reason = "Its model changed while the candidate was being trained."
        return Answer(task.verdict("skipped", reason))
    if restraint := _restraint(daemon, task, record):
        return Answer(task.verdict("skipped", restraint))
    model = adapter or base.id
    return Answer(verdict, model, load_adapter(daemon.store, base, model))


def _roll_back(daemon: Daemon, task: Task, record: SymbolRecord) -> Answer:
    if len(record.models) < 2:
        return _answer(
            daemon, task, task.verdict("failed", "It has no earlier model to roll back to.")
        )
    verdict = task.verdict("rolled_back", "The operator asked for the model before.")
    try:
        return _answer(daemon, task, verdict, record.models[-2].model)
    except ModelError as error:
        return _answer(daemon, task, task.verdict("failed", f"Nothing changed, because {error}."))


def _withdraw(daemon: Daemon, task: Task) -> Answer:
    view = task.partition.view()
    slot = view.slot_of[task.symbol]
    if not view.readings.worse_than_base[slot]:
        reason = "The adapter is no longer clearly worse than the base."
        return _answer(daemon, task, task.verdict("kept", reason))
    reason = f"On live outcomes {view.readings.why_worse(slot)}, so the base serves again."
    return _answer(daemon, task, task.verdict("withdrawn", reason), task.partition.base.id)


def _forget(daemon: Daemon, task: Task) -> Answer:
    daemon.store.amend(
        lambda policy: replace(
            policy, pinned=tuple(name for name in policy.pinned if name != task.symbol)
        )
    )
    reason = "Its window, scores, adapters and pin are dropped. Its stored history stays."
    return Answer(task.verdict("forgotten", reason))


def _restraint(daemon: Daemon, task: Task, record: SymbolRecord) -> str | None:
    by_operator = task.request.trigger == "operator"
    # The operator may have pinned or unpinned just before asking, since the daemon last looked.
    policy = daemon.store.policy() if by_operator else daemon.policy
    return retries.restraint(record, policy, daemon.now_ns(), by_operator)


def _answer(
    daemon: Daemon,
    task: Task,
    verdict: Verdict,
    model: str | None = None,
    trained: range | None = None,
) -> Answer:
    """Add to a verdict the model that is to serve, and when automation may next try the symbol."""
    partition = task.partition
    record = partition.record(task.symbol)
    attempts = None
    if record:
        events = partition.stored_events(task.symbol)
        hold_ns = int(daemon.settings.rollback_hold_hours * 60 * MINUTE_NS)
        now_ns = daemon.now_ns()
        attempts = retries.after(record.attempts, verdict, trained, events, now_ns, hold_ns)
    adapter = load_adapter(daemon.store, partition.base, model) if model else None
    return Answer(verdict, model, adapter, attempts)
