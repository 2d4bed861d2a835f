"""A consistent copy of a store, also of one that is in use."""

import secrets
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from adapters.errors import ModelError
from streamer.errors import StreamerError
from streamer.logs import Bar
from streamer.store.blobs import at_once, get_if_any, in_turns
from streamer.store.consistency import check_consistent
from streamer.store.locations import Location
from streamer.store.manifest import TABLES, Commit, DataFile, opening_blobs
from streamer.store.marker import MARKER, OWN_NAMES, new_marker
from streamer.store.presence import check_conditional_writes
from streamer.store.requests import CLOSED
from streamer.store.store import MODELS, Store
from streamer.store.tables import Placements, Replaced

# These two blobs lie in the target until the copy is complete.
_SOURCE = "unfinished-copy"  # the identity of the store that is being copied
_RUN = "unfinished-copy-run"  # a random name of the latest run, so that an earlier one stops


def copy_store(
    source: Store, location: Location, fork: bool, progress: Bar = lambda done, total: None
) -> Store:
    """Copy a store as it was at one moment, proving each file on the way.

    If an earlier copy to this place was cut short, its files are kept. A fork is another store with
    the same history and models. It has its own id, belongs to no consumer group yet, and does not
    take over the requests that were open.
    """
    target = Store(location)
    _check_target(source, target)
    check_consistent(source)
    run = secrets.token_hex(8).encode()
    target.blobs.put(_SOURCE, source.identity().encode())
    target.blobs.delete(_RUN)
    target.blobs.put(_RUN, run)
    copied = _keep_only_files_and_models(target)

    def before_files(done: int, total: int) -> None:
        progress(done, total)
        _check_latest_run(target, run)

    def copy_file(file: DataFile) -> None:
        with suppress(Replaced):
            target.blobs.put(file.name, source.content(file))
            copied.add(file.name)

    # Each pass takes what compaction has changed during the one before, so the passes get shorter.
    while True:
        requests = source.requests.open()
        commits, placements = _latest_commits(source)
        requests += source.requests.open()
        live = {name: file for commit in commits for name, file in commit.manifest.files.items()}
        lacking = [live[name] for name in live.keys() - copied]
        lacking.sort(key=lambda file: -file.written_ns)  # the newest are the next to be compacted
        in_turns(copy_file, lacking, before_files)
        if live.keys() <= copied:
            break
    _check_latest_run(target, run)
    at_once(target.blobs.delete, copied - live.keys())
    for commit in commits:
        for name, content in opening_blobs(commit).items():
            target.blobs.put(name, content)
    target.placements.amend(lambda _: placements)
    # The policy and the models are read after the commits, so that all that those name is there.
    policy = source.policy()
    if fork:
        shared_ns = (file.max_ns for file in live.values() if file.table == "predictions")
        policy = replace(policy, group=None, cluster=None, forked_ns=max(shared_ns, default=0))
    target.begin(policy)
    models = {*source.model_ids(), *policy.bases} - set(target.model_ids())
    at_once(partial(_copy_model, source, target), models)
    at_once(partial(_copy_blob, source, target), source.blobs.list(CLOSED))
    for request in () if fork else requests:
        target.requests.submit(request)
    _check_latest_run(target, run)
    # After all the content, so that a copy that was cut short is not taken for a store.
    target.blobs.put(MARKER, new_marker(secrets.randbits(63) if fork else int(source.id, 16)))
    target.blobs.delete(_RUN)
    target.blobs.delete(_SOURCE)
    return target


def _check_target(source: Store, target: Store) -> None:
    if source.folder and target.folder:
        is_inside = target.folder.resolve().is_relative_to(source.folder.resolve())
    else:
        is_inside = f"{target.location}/".startswith(f"{source.location}/")
    if is_inside:
        raise StreamerError(f"{target.location} lies in the store that is to be copied")
    if not target.is_vacant():
        begun_from = get_if_any(target.blobs, _SOURCE)
        if begun_from is None or get_if_any(target.blobs, MARKER) is not None:
            raise StreamerError(f"{target.location} is not empty; a copy needs a new place")
        if begun_from != source.identity().encode():
            raise StreamerError(
                f"{target.location} holds an unfinished copy of another store; "
                "delete it, or give a new place"
            )
    if target.folder is None:
        check_conditional_writes(target.blobs)


def _keep_only_files_and_models(target: Store) -> set[str]:
    """Delete the rest of what an earlier run has left, and name the tables' files that stay.

    A file or a model is written whole, and its name is never used for other content. Commits, the
    policy and requests may have changed in the source since then.
    """
    tops = {name: name.partition("/")[0] for name in target.blobs.list("")}
    outdated = OWN_NAMES - {*TABLES, MODELS.rstrip("/"), MARKER}
    at_once(target.blobs.delete, [name for name, top in tops.items() if top in outdated])
    return {name for name, top in tops.items() if top in TABLES}


def _check_latest_run(target: Store, run: bytes) -> None:
    if get_if_any(target.blobs, _RUN) != run:
        raise StreamerError(f"another `copy` has taken over at {target.location}")


def _latest_commits(source: Store) -> tuple[list[Commit], Placements]:
    """Read every partition's commit while no symbol moves, so that they agree with each other."""
    while True:
        placements = source.placements.read()
        commits = [source.latest(partition) for partition in source.partitions()]
        if source.placements.read() is placements:
            return commits, placements


def _copy_model(source: Store, target: Store, model: str) -> None:
    try:
        target.save(source.load(model))
    except ModelError:
        if model in (*source.policy().bases, *source.model_ids()):  # or else it has just expired
            raise


def _copy_blob(source: Store, target: Store, name: str) -> None:
    with suppress(FileNotFoundError):  # it has just expired
        target.blobs.put(name, source.blobs.get(name))
