"""Requests and their verdicts, through which any replica can ask and a symbol's owner answers.

An open request is the blob `requests/ID`, and a finished one `closed/ID`. Verdicts are rows of the
table `verdicts`, so each is committed together with the change that it reports.
"""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import structlog
from msgspec.structs import replace

from adapters.gate import Figures
from streamer import clock
from streamer.errors import Damaged
from streamer.store.blobs import Unavailable
from streamer.store.manifest import DataFile
from streamer.store.numbered import read_json
from streamer.store.parquet import Selection
from streamer.store.tables import FileCache, Tables, retrying

log = structlog.get_logger(__name__)
Action = Literal["adapt", "rollback", "withdraw", "forget"]
Trigger = Literal[
    "operator", "schedule", "first", "drift", "follow_up", "live_score", "new_base", "damage"
]
Outcome = Literal[
    "swapped", "kept", "reverted", "skipped", "failed", "rolled_back", "withdrawn", "forgotten"
]
RequestState = Literal["queued", "running", "done", "failed"]
_Patiently = Callable[[Callable[[], None]], None]  # repeats a write until S3 answers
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

    In a folder every call reads the disk. On S3 a thread calls `refresh` whenever another process
    announces a change. It sets `is_followed`, and the frequent calls then answer from memory.
    """

    def __init__(self, store: Tables, announce: Callable[[], None], patiently: _Patiently) -> None:
        self.is_followed = False
        self._store = store
        self._blobs = store.blobs
        self._announce = announce
        self._patiently = patiently
        self._open: dict[str, Request] = {}  # open requests and their markers, by blob name
        self._answered: dict[str, set[str]] = {}  # symbols, by request
        self._files = FileCache(self._read_file)
        self._io = threading.Lock()  # or a listing under way could undo a write in `_open`

    def submit(self, request: Request, patient: bool = True) -> None:
        """Open a request. Asking again under the same id changes nothing.

        While S3 is away, a `patient` call waits for it, and any other raises Unavailable.
        """
        if OPEN + request.id not in self._open:
            made = replace(request, made_ns=clock.now_ns())
            write = partial(self._write, {OPEN + request.id: made})
            if patient:
                self._patiently(write)
            else:
                write()

    def open(self) -> list[Request]:
        """List the requests that are not closed."""
        if not self.is_followed:
            self.refresh()
        return [each for name, each in sorted(self._open.items()) if name == OPEN + each.id]

    def age(self, request: Request) -> float:
        """Give the seconds since an open request was made."""
        return max(clock.now_ns() - request.made_ns, 0) / 1e9 if request.made_ns else 0.0

    def mark_running(self, request: Request) -> None:
        """Note that training for the request has begun. Training does not wait for S3 to say so."""
        if not self.is_running(request):
            with suppress(Unavailable):
                self._write({OPEN + request.id + _RUNNING: replace(request, symbols=())})

    def is_running(self, request: Request) -> bool:
        """Tell whether training for the request had begun when `open` was last called."""
        return OPEN + request.id + _RUNNING in self._open

    def unanswered(self, request: Request) -> list[str]:
        """List the request's symbols that have no committed verdict."""
        if not self.is_followed:
            self.read_verdicts()
        answered = self._answered.get(request.id, ())
        return [symbol for symbol in request.symbols if symbol not in answered]

    def is_answered(self, request: Request) -> bool:
        """Tell whether each of the request's symbols has a committed verdict."""
        return not self.unanswered(request)

    def close(self, request: Request) -> None:
        """Take the request off the open ones. Its progress can still be read."""
        name = OPEN + request.id
        changes = {CLOSED + request.id: request, name + _RUNNING: None, name: None}
        self._patiently(partial(self._write, changes))

    def note(self, verdicts: Sequence[Verdict]) -> None:
        """Learn of verdicts that this process has just committed."""
        for verdict in verdicts:
            self._answered.setdefault(verdict.request, set()).add(verdict.symbol)

    def progress(self, request_id: str) -> Progress | None:
        """Report on a request, or give None if there is none with this id."""
        if not _ID.fullmatch(request_id):
            return None
        self.refresh()
        present = self._open
        request = present.get(OPEN + request_id)
        state: RequestState = "running" if OPEN + request_id + _RUNNING in present else "queued"
        if request is None:
            try:
                request = read_json(self._blobs, CLOSED + request_id, Request)
            except FileNotFoundError:
                return None
            state = "failed"  # unless it proves to be answered
        files = [file for file in self.read_verdicts() if request_id in file.requests]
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
        return _decoded(self.read_verdicts(), wanted, limit)

    def forget_expired(self) -> list[str]:
        """Forget requests whose verdicts have expired, and list the blobs of closed ones."""
        closed = self._blobs.list(CLOSED)
        known = set(self._answered)
        live = {request for file in self.read_verdicts() for request in file.requests}
        for request in known - live:
            self._answered.pop(request, None)
        return [name for name in closed if name.removeprefix(CLOSED) not in live]

    def refresh(self) -> None:
        """Read which requests are open, since other processes make and close them too."""
        with self._io:
            found = {}
            for name in self._blobs.list(OPEN):
                if _ID.fullmatch(name.removeprefix(OPEN).removesuffix(_RUNNING)):
                    with suppress(FileNotFoundError):  # closed since the listing
                        found[name] = self._open.get(name) or read_json(self._blobs, name, Request)
            self._open = found

    def read_verdicts(self) -> list[_VerdictFile]:
        """Read the verdicts of all partitions. Each file is fetched once."""
        return retrying(lambda: self._files.get_all(self._store.live_files("verdicts")))

    def _write(self, changes: dict[str, Request | None]) -> None:
        """Write these blobs in their order. None deletes one."""
        with self._io:
            for name, request in changes.items():
                if request:
                    self._blobs.put(name, msgspec.json.encode(request))
                else:
                    self._blobs.delete(name)
            blobs = (self._open | changes).items()
            self._open = {name: each for name, each in blobs if each and name.startswith(OPEN)}
        self._announce()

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
