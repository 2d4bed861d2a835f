"""Compaction and expiry, in a thread beside the serving loop."""

import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import structlog

from streamer import clock
from streamer.errors import Damaged, Fenced
from streamer.priority import give_way
from streamer.store.blobs import Unavailable
from streamer.store.commits import CommitLog
from streamer.store.compaction import compact
from streamer.store.expiry import Expiry, Needs
from streamer.store.manifest import Manifest
from streamer.store.store import Store
from streamer.store.tables import Replaced

log = structlog.get_logger(__name__)
_HOUR_SECONDS = 3_600.0
_COMMITS_A_COMPACTION = 4
_TRIM_SECONDS = 20.0
_EXPIRY_SHARE = 0.01  # expiry runs when this share of the age or size limit has been added
_DESERTED_SECONDS = 3 * _HOUR_SECONDS  # an owner would have expired its files well within this


class Upkeep:
    """Keeps the partitions of this process compact, and the store within its limits."""

    def __init__(self, store: Store, needs: Needs) -> None:
        self._store = store
        self._expiry = Expiry(store, needs)
        self._thread = ThreadPoolExecutor(1, "upkeep", give_way)
        self._round: Future[None] | None = None
        self._closing = False
        self._damaged: set[str] = set()
        self._compacted: dict[str, int] = {}  # each partition's commit at its last compaction
        self._sizes: dict[str, int] = {}  # each partition's bytes then
        self._grown = math.inf  # bytes since the last expiry; the first round has one
        self._expired_at = clock.monotonic()
        self._sweeps = clock.Periodic(_HOUR_SECONDS)
        self._trims = clock.Periodic(_TRIM_SECONDS)
        self._unnamed: set[str] = set()
        self._overdue: dict[str, tuple[int, float]] = {}  # others' commit, and when it was seen

    def work(self, logs: Collection[CommitLog]) -> None:
        """Start a round unless one is under way. This never waits."""
        if self._round and not self._round.done():
            return
        if self._round:
            self._round.result()  # a full disk, say, stops the daemon
        self._round = self._thread.submit(self.run, list(logs))

    def close(self) -> None:
        """Abandon a merge that is under way, and wait for the thread."""
        self._closing = True
        self._thread.shutdown()

    def run(self, logs: Sequence[CommitLog]) -> None:
        """Do whatever is due. While nothing is, this makes no request to the store."""
        for commits in logs:
            number = commits.manifest.number
            if number >= self._compacted.get(commits.partition, 0) + _COMMITS_A_COMPACTION:
                self._compacted[commits.partition] = number
                with _postponing():
                    compact(self._store, commits, self._damaged, lambda: self._closing)
                self._note_growth(commits.manifest)
        if logs and not self._closing and self._is_expiry_due():
            self._grown = 0
            self._expired_at = clock.monotonic()
            with _postponing():
                self.expire(logs)
        if self._sweeps.elapsed() and not self._closing:
            with _postponing():
                self.sweep()
        if self._trims.elapsed():
            # Commits and merges leave holes in the C heap, which would else grow for hours.
            pa.system_memory_pool().release_unused()

    def expire(self, logs: Sequence[CommitLog]) -> None:
        """Drop expired files from this process's partitions, and from those that have no owner."""
        own = {commits.partition: commits for commits in logs}
        manifests = self._store.manifests()
        expired = self._expiry.expired_files(manifests, self._store.policy())
        for manifest in manifests:
            files = [file for file in expired if file.partition == manifest.partition]
            with _postponing():
                if files and (commits := own.get(manifest.partition) or self._adopt(manifest)):
                    commits.replace_files(files)
                    size = sum(file.size for file in files)
                    log.info("files have expired", partition=manifest.partition, bytes=size)

    def sweep(self) -> None:
        """Delete the blobs that nothing names now, and that nothing named at the last sweep."""
        unnamed = self._expiry.unnamed_blobs()
        for name in unnamed & self._unnamed:
            self._store.blobs.delete(name)
        self._unnamed = unnamed - self._unnamed

    def _is_expiry_due(self) -> bool:
        policy = self._store.policy()
        period_seconds = min(_EXPIRY_SHARE * policy.keep_days * 86_400, _HOUR_SECONDS)
        has_grown = self._grown >= _EXPIRY_SHARE * policy.keep_gb * 1e9
        return has_grown or clock.monotonic() >= self._expired_at + period_seconds

    def _adopt(self, manifest: Manifest) -> CommitLog | None:
        """Give a log for a partition that was released, or whose owner seems to be gone."""
        partition = manifest.partition
        if self._overdue.get(partition, (0, 0.0))[0] != manifest.number:
            self._overdue[partition] = (manifest.number, clock.monotonic())
        is_deserted = clock.monotonic() > self._overdue[partition][1] + _DESERTED_SECONDS
        if not (manifest.header.final or is_deserted):
            return None
        last = self._store.latest(partition)
        return CommitLog(self._store, partition, last) if last.number == manifest.number else None

    def _note_growth(self, manifest: Manifest) -> None:
        size = sum(file.size for file in manifest.files.values())
        self._grown += max(size - self._sizes.get(manifest.partition, size), 0)
        self._sizes[manifest.partition] = size


@contextmanager
def _postponing() -> Iterator[None]:
    """Upkeep can always wait for a later round, and must not stop serving for these."""
    try:
        yield
    except (Fenced, Replaced):
        pass  # the partition has a new owner, who sees to it
    except (Unavailable, Damaged) as error:
        log.warning("upkeep is put off", cause=getattr(error, "strerror", str(error)))
