"""A consistent copy of a store, also of one that is in use."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from adapters.errors import ModelError
from streamer.errors import StreamerError
from streamer.store.locations import Location
from streamer.store.manifest import Commit, opening_blobs
from streamer.store.marker import MARKER, new_marker
from streamer.store.parquet import read_whole
from streamer.store.presence import check_conditional_writes
from streamer.store.requests import CLOSED
from streamer.store.store import Store
from streamer.store.tables import Placements, Replaced
from streamer.store.tears import refuse_torn_copy

Progress = Callable[[int, int], None]  # files done, files in all


def copy_store(
    source: Store, location: Location, fork: bool, progress: Progress = lambda done, total: None
) -> Store:
    """Copy a store as it was at one moment, proving each file on the way.

    A fork is another store with the same history and models. It has its own id, belongs to no
    consumer group yet, and does not take over the requests that were open.
    """
    target = Store(location)
    _check_target(source, target)
    refuse_torn_copy(source)
    copied: set[str] = set()
    is_complete = False
    # Each pass takes what compaction has changed during the one before, so the passes get shorter.
    while not is_complete:
        requests = source.requests.open()
        commits, placements = _latest_commits(source)
        requests += source.requests.open()
        is_complete = _copy_files(source, target, commits, copied, progress)
    for name in copied - {name for commit in commits for name in commit.manifest.files}:
        target.blobs.delete(name)
    for commit in commits:
        for name, content in opening_blobs(commit).items():
            target.blobs.put(name, content)
    target.placements.amend(lambda _: placements)
    # The policy and the models are read after the commits, so that all that those name is there.
    policy = source.policy()
    target.begin(replace(policy, group=None, cluster=None) if fork else policy)
    for model in sorted({*source.model_ids(), *policy.bases}):
        try:
            target.save(source.load(model))
        except ModelError:
            if model in (*policy.bases, *source.model_ids()):  # or else it has just expired
                raise
    for name in source.blobs.list(CLOSED):
        with suppress(FileNotFoundError):
            target.blobs.put(name, source.blobs.get(name))
    for request in () if fork else requests:
        target.requests.submit(request, wait=True)
    # Last of all, so that a copy that was cut short is not taken for a store.
    target.blobs.put(MARKER, new_marker(secrets.randbits(63) if fork else int(source.id, 16)))
    return target


def _check_target(source: Store, target: Store) -> None:
    if source.folder and target.folder:
        is_inside = target.folder.resolve().is_relative_to(source.folder.resolve())
    else:
        is_inside = f"{target.location}/".startswith(f"{source.location}/")
    if is_inside:
        raise StreamerError(f"{target.location} lies in the store that is to be copied")
    if not target.is_vacant():
        raise StreamerError(f"{target.location} is not empty; a copy needs a new place")
    if target.folder is None:
        check_conditional_writes(target.blobs)


def _latest_commits(source: Store) -> tuple[list[Commit], Placements]:
    """Read every partition's commit while no symbol moves, so that they agree with each other."""
    while True:
        placements = source.placements.read()
        commits = [source.latest(partition) for partition in source.partitions()]
        if source.placements.read() is placements:
            return commits, placements


def _copy_files(
    source: Store, target: Store, commits: Sequence[Commit], copied: set[str], progress: Progress
) -> bool:
    """Copy the files that `copied` lacks, and tell whether all were still there."""
    files = [file for commit in commits for file in commit.manifest.files.values()]
    lacking = [file for file in files if file.name not in copied]
    is_complete = True
    # The newest first, since they are the next to be compacted.
    for done, file in enumerate(sorted(lacking, key=lambda file: -file.written_ns)):
        progress(len(files) - len(lacking) + done, len(files))
        try:
            content = read_whole(source.blobs, file)
        except FileNotFoundError:
            if not isinstance(cause := source.why_missing(file), Replaced):
                raise cause from None
            is_complete = False
            continue
        target.blobs.put(file.name, content)
        copied.add(file.name)
    return is_complete
