"""Requests and their verdicts, through which any replica can ask and a symbol's owner answers.

An open request is the blob `requests/ID`, and a finished one `closed/ID`. Verdicts are rows of the
table `verdicts`, so each is committed together with the change that it reports.
"""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import structlog
from msgspec.structs import replace

from adapters.gate import Figures
from streamer import clock
from streamer.errors import Damaged
from streamer.store.blobs import at_once
from streamer.store.manifest import DataFile
from streamer.store.numbered import read_json
from streamer.store.parquet import Selection
from streamer.store.tables import Tables, retrying

log = structlog.get_logger(__name__)
Action = Literal["adapt", "rollback", "withdraw", "forget"]
Trigger = Literal[
    "operator", "schedule", "first", "drift", "follow_up", "live_score", "new_base", "damage"
]
Outcome = Literal[
    "swapped", "kept", "reverted", "skipped", "failed", "rolled_back", "withdrawn", "forgotten"
]
RequestState = Literal["queued", "running", "done", "failed"]
OPEN = "requests/"
CLOSED = "closed/"
_RUNNING = "+running"  # ends the name of a marker beside an open request; no id has a plus
_ID = re.compile(r"\w[\w.-]{0,240}", re.ASCII)
_VERDICTS = pa.schema(
    {
        "symbol": pa.string(),
        "ts": pa.timestamp("ns", "UTC"),  # when it was decided
        "request": pa.string(),
        "outcome": pa.string(),
        "verdict": pa.string(),  # all of it, as JSON
    }
)


class Request(msgspec.Struct, frozen=True):
    """Something to be done for each of some symbols, asked by the operator or by automation."""

    id: str
    action: Action
    trigger: Trigger
    symbols: tuple[str, ...]
    due_ns: int  # by the daemon's clock
    days: int | None = None
    rank: int | None = None
    dry_run: bool = False
    expected_model: str | None = None  # the request holds only while this model serves
    made_ns: int = 0  # by the wall clock; `submit` sets it

    @property
    def order(self) -> tuple[object, ...]:
        """What is asked of each symbol. Requests that agree in this share one answer."""
        return self.action, self.days, self.rank, self.dry_run, self.expected_model


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """The answer to a request for one symbol."""

    request: str
    symbol: str
    trigger: Trigger
    outcome: Outcome
    reason: str
    dry_run: bool = False
    previous: str = ""  # the model that served until now
    model: str = ""  # the one that serves from `from_seq` on
    from_seq: int = 0
    clock_ns: int = 0  # by the daemon's clock
    decided_ns: int = 0  # by the wall clock
    seconds: float = 0.0
    trained_events: int = 0
    gate_events: int = 0
    candidate: Figures | None = None
    serving: Figures | None = None
    base: Figures | None = None
    gain: float | None = None
    standard_error: float | None = None


class Progress(msgspec.Struct, frozen=True):
    """How far a request has come."""

    id: str
    state: RequestState
    trigger: Trigger
    symbols: tuple[str, ...]
    verdicts: list[Verdict]


class _VerdictFile(NamedTuple):
    rows: pa.Table
    requests: frozenset[str]


class Requests:
    """The store's requests and verdicts.

    In a folder every call goes to the disk. On S3 a background thread calls `refresh`, and sets
    `wake`. The calls that serving makes then answer from memory and leave their writes to it.
    """

    def __init__(self, store: Tables) -> None:
        self.wake: Callable[[], None] | None = None
        self.on_write: Callable[[], None] = lambda: None
        self._store = store
        self._blobs = store.blobs
        self._stored: dict[str, Request] = {}  # open requests and their markers, by blob name
        self._unwritten: dict[str, Request | None] = {}  # None for a blob to delete
        self._answered: dict[str, set[str]] = {}  # symbols, by request
        self._files: dict[str, _VerdictFile] = {}
        self._memory = threading.Lock()  # never held during I/O
        self._io = threading.RLock()

    def submit(self, request: Request, wait: bool = False) -> None:
        """Open a request. Asking again under the same id changes nothing."""
        name = OPEN + request.id
        request = replace(request, made_ns=clock.now_ns())
        if wait:
            self._write_now(name, request)  # if that fails, nothing is left to happen later
            self.on_write()
        elif name not in self._present():
            self._write({name: request})

    def open(self) -> list[Request]:
        """List the requests that are not closed."""
        if not self.wake:
            self._read_open()
        return [each for name, each in sorted(self._present().items()) if name == OPEN + each.id]

    def age(self, request: Request) -> float:
        """Give the seconds since an open request was made."""
        return max(clock.now_ns() - request.made_ns, 0) / 1e9 if request.made_ns else 0.0

    def mark_running(self, request: Request) -> None:
        """Note that training for the request has begun."""
        if not self.is_running(request):
            self._write({OPEN + request.id + _RUNNING: replace(request, symbols=())})

    def is_running(self, request: Request) -> bool:
        """Tell whether training for the request had begun when `open` was last called."""
        return OPEN + request.id + _RUNNING in self._present()

    def unanswered(self, request: Request) -> list[str]:
        """List the request's symbols that have no committed verdict."""
        if not self.wake:
            self._read_verdicts()
        answered = self._answered.get(request.id, ())
        return [symbol for symbol in request.symbols if symbol not in answered]

    def is_answered(self, request: Request) -> bool:
        """Tell whether each of the request's symbols has a committed verdict."""
        return not self.unanswered(request)

    def close(self, request: Request) -> None:
        """Take the request off the open ones. Its progress can still be read."""
        name = OPEN + request.id
        self._write({CLOSED + request.id: request, name + _RUNNING: None, name: None})

    def note(self, verdicts: Sequence[Verdict]) -> None:
        """Learn of verdicts that this process has just committed."""
        for verdict in verdicts:
            self._answered.setdefault(verdict.request, set()).add(verdict.symbol)

    def progress(self, request_id: str) -> Progress | None:
        """Report on a request, or give None if there is none with this id."""
        if not _ID.fullmatch(request_id):
            return None
        self.refresh()
        present = self._present()
        request = present.get(OPEN + request_id)
        state: RequestState = "running" if OPEN + request_id + _RUNNING in present else "queued"
        if request is None:
            closed = CLOSED + request_id
            try:
                # Another thread may have closed it just now, and have yet to write that.
                request = present.get(closed) or read_json(self._blobs, closed, Request)
            except FileNotFoundError:
                return None
            state = "failed"  # unless it proves to be answered
        files = [file for file in self._read_verdicts() if request_id in file.requests]
        verdicts = _decoded(files, pc.field("request") == request_id)[::-1]
        if {verdict.symbol for verdict in verdicts} >= set(request.symbols):
            state = "failed" if any(each.outcome == "failed" for each in verdicts) else "done"
        elif verdicts and state == "queued":
            state = "running"
        return Progress(request.id, state, request.trigger, request.symbols, verdicts)

    def verdicts(
        self, symbol: str | None = None, limit: int | None = None, skip: Collection[str] = ()
    ) -> list[Verdict]:
        """List verdicts, newest first, without those whose outcome is in `skip`."""
        wanted = ~pc.field("outcome").isin(pa.array(list(skip), pa.string()))
        if symbol is not None:
            wanted &= pc.field("symbol") == symbol
        return _decoded(self._read_verdicts(), wanted, limit)

    def forget_expired(self) -> list[str]:
        """Forget requests whose verdicts have expired, and list the blobs of closed ones."""
        closed = self._blobs.list(CLOSED)
        known = set(self._answered)
        live = {request for file in self._read_verdicts() for request in file.requests}
        for request in known - live:
            self._answered.pop(request, None)
        return [name for name in closed if name.removeprefix(CLOSED) not in live]

    def refresh(self, with_verdicts: bool = False) -> None:
        """Write what is waiting, and read what other processes have written."""
        self.flush()
        self._read_open()
        if with_verdicts:
            self._read_verdicts()

    def follow_answers(self) -> None:
        """Read new verdicts, but only while a request waits for them."""
        if self._present():
            self._read_verdicts()

    def flush(self) -> None:
        """Write what is waiting to be written."""
        if not self._unwritten:
            return
        with self._io:
            for name, request in self._unwritten.copy().items():
                self._write_now(name, request)
                with self._memory:
                    if self._unwritten[name] is request:
                        del self._unwritten[name]
            self.on_write()

    def _present(self) -> dict[str, Request]:
        with self._memory:
            blobs = self._stored | self._unwritten
        return {name: request for name, request in blobs.items() if request}

    def _write(self, changes: dict[str, Request | None]) -> None:
        with self._memory:
            self._unwritten |= changes
        (self.wake or self.flush)()

    def _write_now(self, name: str, request: Request | None) -> None:
        with self._io:
            if request:
                self._blobs.put(name, msgspec.json.encode(request))
            else:
                self._blobs.delete(name)
            with self._memory:
                self._stored.pop(name, None)
                if request and name.startswith(OPEN):
                    self._stored[name] = request

    def _read_open(self) -> None:
        with self._io:
            stored = {}
            for name in self._blobs.list(OPEN):
                if _ID.fullmatch(name.removeprefix(OPEN).removesuffix(_RUNNING)):
                    with suppress(FileNotFoundError):  # closed since the listing
                        known = self._stored.get(name)
                        stored[name] = known or read_json(self._blobs, name, Request)
            with self._memory:
                self._stored = stored

    def _read_verdicts(self) -> list[_VerdictFile]:
        """Read the verdicts of all partitions. Each file is fetched once."""

        def read() -> dict[str, _VerdictFile]:
            live = [file for each in self._store.manifests() for file in each.files_of("verdicts")]
            known = dict(self._files)
            new = [file for file in live if file.name not in known]
            read = at_once(self._read_file, new)
            known.update(zip((file.name for file in new), read, strict=True))
            return {file.name: known[file.name] for file in live}

        files = self._files = retrying(read)
        return list(files.values())

    def _read_file(self, file: DataFile) -> _VerdictFile:
        try:
            rows = self._store.fragment(file, Selection()).read()
        except Damaged as error:  # old verdicts are not worth stopping the daemon for
            log.error(str(error))
            rows = _VERDICTS.empty_table()
        requests = rows["request"].to_pylist()
        for request, symbol in zip(requests, rows["symbol"].to_pylist(), strict=True):
            self._answered.setdefault(request, set()).add(symbol)
        return _VerdictFile(rows, frozenset(requests))


def verdicts_table(verdicts: Sequence[Verdict]) -> pa.Table:
    """Give the verdicts as rows of the store's table."""
    columns = [
        [verdict.symbol for verdict in verdicts],
        [verdict.decided_ns for verdict in verdicts],
        [verdict.request for verdict in verdicts],
        [verdict.outcome for verdict in verdicts],
        [msgspec.json.encode(verdict) for verdict in verdicts],
    ]
    return pa.table(columns, schema=_VERDICTS)


def _decoded(
    files: Sequence[_VerdictFile], wanted: pc.Expression, limit: int | None = None
) -> list[Verdict]:
    """Give the wanted verdicts, newest first."""
    rows = pa.concat_tables([_VERDICTS.empty_table(), *(file.rows for file in files)])
    rows = rows.filter(wanted)
    newest_first = pc.sort_indices(rows["ts"])[::-1][:limit]
    texts = rows["verdict"].take(newest_first).to_pylist()
    return [msgspec.json.decode(text, type=Verdict) for text in texts]
