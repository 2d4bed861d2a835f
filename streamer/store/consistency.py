"""Finding files that disagree with the commits, as in a copy that `cp -r` took of a busy store."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from streamer.errors import StreamerError
from streamer.store.blobs import at_once
from streamer.store.manifest import STATE_FOLDER, TABLES, Manifest, commit_span
from streamer.store.numbered import NumberedLog
from streamer.store.tables import Tables

_EXPLANATIONS = {
    "missing": "is missing",
    "outdated": "is missing, although a commit counts on it",
    "ahead": "is from a later commit than the store has",
    "stray": "belongs to no commit, so a direct reader of the folder may see rows twice",
}


class Mismatch(NamedTuple):
    """A blob that disagrees with its partition's latest commit."""

    kind: Literal["missing", "outdated", "ahead", "stray"]
    name: str

    def describe(self, store: Tables) -> str:
        return f"{store.blobs.where(self.name)} {_EXPLANATIONS[self.kind]}"


def find_mismatches(store: Tables) -> Iterator[Mismatch]:
    """Find the files that the commits name but the store lacks, and the reverse.

    The commits are read before and after the listing, and only what disagrees with both counts. So
    the store may be in use meanwhile.
    """
    manifests = store.manifests()
    counted_on = {pair for each in manifests for pair in each.header.documents.items()}
    for folder, number in dict(sorted(counted_on)).items():  # the highest of each
        versions = NumberedLog(store.blobs, folder)
        if versions.latest_number() < number:
            yield Mismatch("outdated", versions.name(number))
    before = _live_names(manifests)
    folders = [f"{top}/" for top in (*TABLES, STATE_FOLDER)]
    listed = {name for names in at_once(store.blobs.list, folders) for name in names}
    manifests = store.manifests()
    after = _live_names(manifests)
    numbers = {manifest.partition: manifest.number for manifest in manifests}
    for name in sorted((before & after) - listed):
        yield Mismatch("missing", name)
    for name in sorted(listed - before - after):
        span = commit_span(name)
        if span and span[1] > numbers.get(name.split("/")[1], 0) + _is_written_ahead(name):
            yield Mismatch("ahead", name)
        elif name.endswith(".parquet") and not name.rpartition("/")[2].startswith((".", "_")):
            yield Mismatch("stray", name)


def check_consistent(store: Tables) -> None:
    """Refuse to go on from commits that do not match the files: rows would be lost or doubled.

    A kill leaves at most stray files, which the next claim removes. The content of files is not
    read here: a damaged one fails whatever reads it.
    """
    for mismatch in find_mismatches(store):
        if mismatch.kind != "stray":
            raise StreamerError(
                f"the store is not whole: {mismatch.describe(store)}. Was it copied while in use? "
                "Back up with `streamer copy`. `streamer verify` lists the damage, and with "
                "--repair accepts the loss"
            )


def _is_written_ahead(name: str) -> bool:
    """Tell whether the file may exist just before its commit. One of format 1 may not."""
    return name.rpartition("/")[2].count("-") > 1  # format 1 named its files FIRST-LAST


def _live_names(manifests: list[Manifest]) -> set[str]:
    return {name for manifest in manifests for name in manifest.names()}
