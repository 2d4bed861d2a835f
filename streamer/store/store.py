"""A store's layout, its policy, its models and the homes of its symbols."""

import fcntl
import hashlib
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adapters.errors import ModelError
from adapters.model import Model, Span
from replay.files.journal import live_files
from replay.market.hours import Market
from streamer.errors import StreamerError
from streamer.store.files import Log, decoded, make_folder, names, write_once
from streamer.store.parquet import reading

FORMAT = 1
REPLAY = "replay"  # the one partition of all replays
TABLES = ("journal", "trades", "predictions", "outcomes", "rejects")
_PARTITION = re.compile(rf"{REPLAY}|kafka-.+-\d+")


class Policy(msgspec.Struct, frozen=True):
    """What holds for every process on the store."""

    bases: tuple[str, ...]  # the last one serves
    pause_minutes: float
    sample: str
    group: str | None = None
    cluster: str | None = None
    markets: tuple[Market, ...] = ()
    paused: bool = False
    pinned: tuple[str, ...] = ()
    excluded: tuple[Span, ...] = ()  # neither trained on nor scored
    base_input: str = ""  # the replayed input whose first `base_rows` rows made the first base
    base_rows: int = 0


class Home(msgspec.Struct, frozen=True):
    """The partitions that a symbol has lived on. It lives on the last."""

    partitions: tuple[str, ...]


class Store:
    def __init__(self, location: str | Path) -> None:
        self.path = self.folder = path = Path(location)
        self.location = str(location)
        self._policy = Log(path / "policy")
        self._cached: tuple[int, Policy] | None = None

    @classmethod
    def existing(cls, path: str | Path) -> "Store":
        store = cls(path)
        store._check_format()
        if store.policy_if_any() is None:
            raise StreamerError(f"the store {path} is empty")
        return store

    @classmethod
    @contextmanager
    def serving(cls, path: str | Path, alone: bool) -> Iterator["Store"]:
        """The store, made if need be. Replicas share it with one another, and a replay with nobody."""
        path = Path(path)
        make_folder(path)
        if not (path / "store.json").exists():
            if (
                set(names(path)) - {"lost+found", "store.json"}
                and not (path / "store.json").exists()
            ):
                raise StreamerError(f"{path} is neither empty nor a store")
            write_once(path / "store.json", msgspec.json.encode({"format": FORMAT}))
        store = cls(path)
        store._check_format()
        with (path / "store.json").open("r+b") as lock:
            try:
                fcntl.flock(lock, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StreamerError(
                    f"the store {path} is in use, and a replay needs a store to itself"
                ) from None
            yield store

    def _check_format(self) -> None:
        try:
            version = msgspec.json.decode(
                (self.path / "store.json").read_bytes(), type=dict[str, int]
            )["format"]
        except (FileNotFoundError, NotADirectoryError, KeyError, msgspec.DecodeError):
            raise StreamerError(
                f"{self.path} is not a store: it has no readable store.json"
            ) from None
        if version > FORMAT:
            raise StreamerError(
                f"the store {self.path} has format {version}, which needs a newer lob-streamer"
            )

    def policy_if_any(self) -> Policy | None:
        return self.policy() if self._policy.number() else None

    def policy(self) -> Policy:
        return self._read_policy()[1]

    def begin(self, policy: Policy) -> None:
        """Give a new store its policy, unless another replica has just done so."""
        self._policy.append(1, msgspec.json.encode(policy))

    def amend(self, change: Callable[[Policy], Policy]) -> Policy:
        """Apply a change, which must be one that can be made twice."""
        while True:
            number, old = self._read_policy()
            new = change(old)
            if new == old or self._policy.append(number + 1, msgspec.json.encode(new)):
                return new

    def _read_policy(self) -> tuple[int, Policy]:
        cached = self._cached
        if cached is None or cached[0] != self._policy.number():
            number, content = self._policy.latest()
            cached = self._cached = (
                number,
                decoded(self._policy.path(number), content or b"", Policy),
            )
        return cached

    def model_path(self, model: str) -> Path:
        return self.path / "models" / f"{model}.safetensors"

    def save(self, model: Model) -> None:
        """Store the model, in place of a damaged copy if there is one."""
        path, content = self.model_path(model.id), model.to_bytes()
        if not write_once(path, content) and path.read_bytes() != content:
            path.unlink(missing_ok=True)
            write_once(path, content)

    def load(self, model: str) -> Model:
        loaded = read_model(self.model_path(model))
        if loaded.id != model:
            raise ModelError(f"{self.model_path(model)} holds another model, {loaded.id}")
        return loaded

    def home(self, symbol: str) -> tuple[int, Home]:
        log = self._home_log(symbol)
        number, content = log.latest()
        return number, Home(()) if content is None else decoded(log.path(number), content, Home)

    def move_home(self, symbol: str, number: int, home: Home) -> bool:
        """False if someone else has moved it since entry `number` was read."""
        return self._home_log(symbol).append(number + 1, msgspec.json.encode(home))

    def _home_log(self, symbol: str) -> Log:
        return Log(self.path / "symbols" / file_name(symbol))

    @property
    def id(self) -> str:
        return file_name(str((self.path / "store.json").stat().st_mtime_ns))[:16]

    def identity(self) -> str:
        return file_name(f"{self.id} {self.path.stat().st_ino}")[:16]

    def version(self) -> str:
        return repr([Log(self.path / "log" / each).number() for each in self.partitions()])

    def disk_usage(self) -> tuple[int, int] | None:
        usage = shutil.disk_usage(self.path)
        return usage.free, usage.total

    def symbols(self) -> list[str]:
        return sorted(self.count_rows("journal"))

    def count_rows(self, table: str) -> dict[str, int]:
        rows = self.read(table, pa.schema({"symbol": pa.string()}))
        return dict(Counter(rows["symbol"].to_pylist()))

    def read(self, table: str, schema: pa.Schema, **options: Any) -> pa.Table:
        pieces = list(self.scan(table, columns=schema, **options))
        return pa.concat_tables(pieces) if pieces else schema.empty_table()

    def scan(
        self,
        table: str,
        *,
        symbol: str | None = None,
        symbols: Collection[str] | None = None,
        columns: Sequence[str] | pa.Schema | None = None,
        partitions: Collection[str] | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        last: int | None = None,
    ) -> Iterator[pa.Table]:
        symbols = symbols if symbol is None else [symbol]
        for partition in sorted(partitions or self.partitions(), key=REPLAY.__ne__):
            parts = []
            for path in live_files(self.path / table / partition):
                with reading(path):
                    part = pq.ParquetFile(path).read()
                if symbols is not None:
                    part = part.filter(pc.field("symbol").isin(list(symbols)))
                if start_ns is not None:
                    part = part.filter(pc.field("ts").cast(pa.int64()) >= start_ns)
                if end_ns is not None:
                    part = part.filter(pc.field("ts").cast(pa.int64()) < end_ns)
                if isinstance(columns, pa.Schema):
                    arrays = [
                        part[each.name].cast(each.type)
                        if each.name in part.column_names
                        else pa.nulls(len(part), each.type)
                        for each in columns
                    ]
                    part = pa.table(arrays, schema=columns)
                elif columns is not None:
                    part = part.select([name for name in columns if name in part.column_names])
                parts.append(part)
            if parts and last is not None:
                parts = [pa.concat_tables(parts, promote_options="default")[-last:]]
            yield from filter(len, parts)

    def partitions(self) -> list[str]:
        return [name for name in names(self.path / "log") if _PARTITION.fullmatch(name)]


def file_name(text: str) -> str:
    """A name that is safe on any file system, whatever the text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def read_model(path: Path) -> Model:
    try:
        return Model.from_bytes(path.read_bytes())
    except (OSError, ModelError) as error:
        raise ModelError(
            f"the model {path} cannot be used: {getattr(error, 'strerror', error)}"
        ) from None


def kafka_partition(topic: str, number: int) -> str:
    """Never opens with a dot or an underscore, as a topic may: `pyarrow.dataset` would skip its files."""
    return f"kafka-{topic}-{number}"


def topic_of(partition: str) -> tuple[str, int] | None:
    if partition == REPLAY:
        return None
    topic, _, number = partition.removeprefix("kafka-").rpartition("-")
    return topic, int(number)
