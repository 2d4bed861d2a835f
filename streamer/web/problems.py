"""What needs attention, and the sentence with which the page and `streamer status` open."""

from collections.abc import Iterator
from typing import get_args

from streamer import clock
from streamer.web.sentences import utc
from streamer.web.status import Problem, Severity, Status, SymbolState

_RECENT_REJECT_SECONDS = 300
_GONE_WARNING_SECONDS = 900
_SLOW_COMMIT_SECONDS = 15
_LOW_DISK_SHARE = 0.05
_LOW_DISK_BYTES = 5e9
_OVERDUE_HOURS = 12
_MOST_CLAUSES = 3
# By state or flag: what is said of one symbol, what of several, and what to do about it.
_OF_SYMBOLS = {
    "unserved": ("has no replica", "have no replica", "No replica owns the partition."),
    "no_book": (
        "waits for a book",
        "wait for a book",
        "Updates need a snapshot first, and trades a book under the same symbol.",
    ),
    "silent": ("is silent", "are silent", "No event has come in trading hours. See the producer."),
    "lagging": ("is lagging", "are lagging", "Predictions are over five seconds late."),
    "all_dropped": (
        "has had all its books dropped for a minute",
        "have had all their books dropped for a minute",
        "Books arrive, but are faulty or repeat served time. Each symbol shows the reason.",
    ),
    "blocked": (
        "waits for another partition",
        "wait for other partitions",
        "A symbol is moving, or is new in a backlog. The rest of its topic must be read up to it.",
    ),
    "late": (
        "has a late feed",
        "have a late feed",
        "Books keep coming over five seconds after their stamps. See the producer and clocks.",
    ),
    "worse_than_base": (
        "is served worse than by the base",
        "are served worse than by the base",
        "Adapt or roll back.",
    ),
    "adaptation_failed": (
        "has failed to adapt",
        "have failed to adapt",
        "Serving goes on. The last verdict gives the cause.",
    ),
    "clock_off": (
        "has its trades' clock off",
        "have their trades' clock off",
        "Books and trades are stamped apart, which can look like skill. Distrust the scores.",
    ),
    "trades_stopped": (
        "gets no more trades",
        "get no more trades",
        "Forecasts go on from the books alone, and are weaker.",
    ),
    "signal_stopped": (
        "has a signal that stopped",
        "have signals that stopped",
        "Forecasts go on without it. The symbol's status names it. See the signal's producer.",
    ),
}


def find_problems(status: Status) -> list[Problem]:
    """All that is amiss in the status, the gravest first."""
    checks = (_outages, _of_store, _of_replicas, _of_symbols, _of_input, _of_adaptation)
    found = [problem for check in checks for problem in check(status)]
    order = ("critical", "warning", "notice")
    return sorted(found, key=lambda problem: order.index(problem.severity))


def summarize(status: Status) -> str:
    """One sentence that says that all is well, or else what is not."""
    clauses = [problem.text for problem in status.problems if problem.severity != "notice"]
    if not clauses:
        sound = [
            _counted(status.counts[state], f"is {words}", f"are {words}")
            for state in ("live", "warming_up", "closed", "dormant")
            if status.counts[state] and (words := state.replace("_", " "))
        ]
        return f"All is well: {', '.join(sound)}."
    if len(clauses) > _MOST_CLAUSES:
        clauses[_MOST_CLAUSES:] = [f"and {len(clauses) - _MOST_CLAUSES} more"]
    first, *others = clauses
    return "; ".join([first, *(each[0].lower() + each[1:] for each in others)]) + "."


def _outages(status: Status) -> Iterator[Problem]:
    for outage in (status.feed_outage, status.store_outage):
        if outage:
            text = f"{outage.cause} since {utc(outage.since_ns)}"
            yield Problem("critical", text, outage.detail)


def _of_store(status: Status) -> Iterator[Problem]:
    # A commit also waits for Kafka to confirm its predictions, so an outage explains it already.
    is_explained = status.feed_outage or status.store_outage
    if status.commit_wait_seconds > _SLOW_COMMIT_SECONDS and not is_explained:
        detail = f"One has waited {status.commit_wait_seconds:.0f} s. Predictions go on for now."
        yield Problem("warning", "The store is not taking commits", detail)
    free, size = status.disk_free_bytes, status.disk_size_bytes
    if free is not None and size and free < min(_LOW_DISK_SHARE * size, _LOW_DISK_BYTES):
        detail = f"{free / 1e9:.1f} GB are free. Lower keep_gb or keep_days."
        yield Problem("critical", "The store's disk is nearly full", detail)


def _of_replicas(status: Status) -> Iterator[Problem]:
    for replica in status.replicas:
        if replica.state == "gone":
            text = f"Replica {replica.name} is gone since {utc(replica.heard_ns)}"
            if replica.partitions:
                yield Problem("critical", text, "No other has taken its partitions yet.")
            else:
                # It may have been restarted under a new name, so the warning must end by itself.
                is_news = clock.now_ns() - replica.heard_ns < _GONE_WARNING_SECONDS * 1e9
                severity: Severity = "warning" if is_news else "notice"
                yield Problem(severity, text, "Its partitions have been taken over.")
        elif replica.state == "disconnected" and not status.feed_outage:
            yield Problem("critical", f"Replica {replica.name} has lost the feed", "See its log.")


def _of_symbols(status: Status) -> Iterator[Problem]:
    counts = status.counts
    is_predicting = bool(counts["live"] or counts["warming_up"])
    for name, (of_one, of_several, advice) in _OF_SYMBOLS.items():
        if counts[name]:
            is_grave = name == "unserved" or not is_predicting
            text = _counted(counts[name], of_one, of_several)
            yield Problem("critical" if is_grave else "warning", text, advice)


def _of_input(status: Status) -> Iterator[Problem]:
    rejected_ns = max((partition.rejected_ns for partition in status.partitions), default=0)
    if clock.now_ns() - rejected_ns < _RECENT_REJECT_SECONDS * 1e9:
        detail = f"The newest came at {utc(rejected_ns)}. See the rejects."
        yield Problem("warning", "Messages were rejected in the last five minutes", detail)
    if not any(status.counts.values()) and not status.feed_outage:
        yield Problem("warning", "No book has arrived yet", "See the producer and the topic.")
    states = [state for state in get_args(SymbolState) if status.counts[state]]
    if states == ["dormant"] and not status.feed_outage:
        yield Problem("warning", "Every symbol is dormant", "See the producer and the topic.")


def _of_adaptation(status: Status) -> Iterator[Problem]:
    if status.oldest_request_seconds > 3600 * _OVERDUE_HOURS:
        text = f"A request has been open for over {_OVERDUE_HOURS} hours"
        yield Problem("warning", text, "Give the trainer a spare core, or add replicas.")
    if status.paused:
        yield Problem("notice", "Adaptation is paused", "No model changes by itself.")


def _counted(symbols: int, of_one: str, of_several: str) -> str:
    return f"1 symbol {of_one}" if symbols == 1 else f"{symbols:,} symbols {of_several}"
