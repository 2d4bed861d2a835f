"""What the store no longer keeps: old files, and the models and requests that nothing names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyarrow.compute as pc

from streamer import clock
from streamer.errors import Damaged
from streamer.store.blobs import DRAFT_SUFFIX
from streamer.store.manifest import INPUT_TABLES, TABLES, DataFile, Manifest
from streamer.store.parquet import Selection
from streamer.store.policy import Policy
from streamer.store.store import MODELS, Store, model_name
from streamer.store.tables import FileCache, Replaced, retrying

_DAY_NS = 86_400 * 10**9
_DORMANT_NS = 30 * _DAY_NS  # a symbol this far behind the others needs no history


class SymbolNeeds(NamedTuple):
    """What a symbol's latest committed state counts on finding in the store."""

    next_seq: int
    needed_seq: int  # adaptation reads the journal from here on
    last_ns: int
    models: tuple[str, ...]


Needs = Callable[[], Mapping[str, SymbolNeeds]]


class Expiry:
    """Chooses which files and blobs to delete. `Upkeep` deletes them."""

    def __init__(self, store: Store, needs: Needs) -> None:
        self._store = store
        self._needs = needs
        self._last_write = (0, 0.0)  # the newest time of writing, and when we first saw it
        self._last_seqs = FileCache(self._read_last_seqs)
        self._models = FileCache(self._read_models)

    def expired_files(self, manifests: Sequence[Manifest], policy: Policy) -> list[DataFile]:
        """List the files that are too old, or the oldest of a store that is too large.

        The books and trades that adaptation needs stay, whatever their age.
        """
        files = sorted(_dated(manifests), key=lambda dated: dated[0])
        total = sum(file.size for _, file in files)
        needed = cache(self._needed_seqs)
        self._last_seqs.keep_only(file for _, file in files)
        expired = []
        keep_ns = int(policy.keep_days * _DAY_NS)
        ages = self._ages([written_ns for written_ns, _ in files], min(_DAY_NS, keep_ns // 2))
        for age_ns, (_, file) in zip(ages, files, strict=True):
            if total <= policy.keep_gb * 1e9 and age_ns <= keep_ns:
                break
            if file.table in INPUT_TABLES:
                seqs = self._last_seqs.get(file)
                if any(seq >= needed().get(symbol, seq + 1) for symbol, seq in seqs.items()):
                    continue
            expired.append(file)
            total -= file.size
        return expired

    def unnamed_blobs(self) -> set[str]:
        """List adapters that no state or prediction names, old requests and abandoned drafts.

        A trainer stores its adapter before the commit that names it. So the caller deletes only
        what two calls have listed, a good while apart.
        """
        stored = self._store.blobs.list(MODELS)
        adapters = {name for name in stored if name.startswith(f"{MODELS}adapter-")}
        adapters -= {model_name(each) for needs in self._needs().values() for each in needs.models}
        if adapters:
            named = retrying(lambda: self._models.get_all(self._store.live_files("predictions")))
            adapters -= set(map(model_name, set[str]().union(*named)))
        drafts = {name for name in stored if name.endswith(DRAFT_SUFFIX)}
        return adapters | drafts | set(self._store.requests.forget_expired())

    def _ages(self, written_ns: Sequence[int], longest_ns: int) -> list[int]:
        """Give each file's age, from their times of writing in ascending order.

        The wall clock may have jumped, and that looks the same as a long stop. So a stretch without
        any write counts as `longest_ns` at most, unless this process has lived through it.
        """
        if not written_ns:
            return []
        if self._last_write[0] != written_ns[-1]:
            self._last_write = (written_ns[-1], clock.monotonic())
        times = [*written_ns, clock.now_ns()]
        gaps = [min(later - earlier, longest_ns) for earlier, later in pairwise(times)]
        gaps[-1] = max(gaps[-1], int(1e9 * (clock.monotonic() - self._last_write[1])))
        return list(accumulate(reversed(gaps)))[::-1]

    def _needed_seqs(self) -> dict[str, int]:
        """Give the first `seq` that adaptation needs, for each symbol that is not long dormant."""
        needs = self._needs()
        newest_ns = min(max((each.last_ns for each in needs.values()), default=0), clock.now_ns())
        return {
            symbol: each.needed_seq
            for symbol, each in needs.items()
            if each.last_ns > newest_ns - _DORMANT_NS
        }

    def _read_last_seqs(self, file: DataFile) -> dict[str, int]:
        """Give the highest `seq` of each symbol in the file."""
        with suppress(Damaged, Replaced):  # then it is of no use to adaptation
            rows = self._store.fragment(file, Selection()).read(["seq"])
            last = rows.group_by("symbol", use_threads=False).aggregate([("seq", "max")])
            return dict(zip(last["symbol"].to_pylist(), last["seq_max"].to_pylist(), strict=True))
        return {}

    def _read_models(self, file: DataFile) -> frozenset[str]:
        """Give the models that a file of predictions names."""
        with suppress(Damaged):  # then its predictions cannot be read either
            rows = self._store.fragment(file, Selection()).read(["model"])
            return frozenset(pc.unique(rows["model"]).to_pylist())
        return frozenset()


def _dated(manifests: Sequence[Manifest]) -> Iterator[tuple[int, DataFile]]:
    """Give each file its time of writing, but no later than that of the files after it.

    A clock that was ahead for a while would otherwise keep its files young for ever.
    """
    for manifest in manifests:
        for table in TABLES:
            written_ns = clock.now_ns()
            dated = []
            for file in reversed(manifest.files_of(table)):
                written_ns = min(written_ns, file.written_ns)
                dated.append((written_ns, file))
            yield from reversed(dated)
