"""The commands that work on a store, with no daemon."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from streamer.cli.flags import AsJson, Location, argument, option
from streamer.cli.printing import moment, show, show_json
from streamer.errors import StreamerError
from streamer.settings.store import StoreSettings

if TYPE_CHECKING:
    from streamer.store.store import Store
    from streamer.store.verifying import Findings

_SHOWN_BYTES = 60  # of a rejected message


def rejects(
    settings: StoreSettings,
    location: Location = None,
    reason: Annotated[str | None, option("Only those refused for this reason.", "REASON")] = None,
    limit: Annotated[int, option("How many of the newest.", "N", min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the messages and books that were refused."""
    from streamer.store.rejects import newest_rejects
    from streamer.store.store import Store, naming_the_store

    location = location or settings.store
    with naming_the_store(location):
        found = newest_rejects(Store.existing(location), reason, limit)
    if as_json:
        texts = [each.value and each.value.decode(errors="backslashreplace") for each in found]
        show_json(
            [each._asdict() | {"value": text} for each, text in zip(found, texts, strict=True)]
        )
        return
    columns = ("reason", "symbol", "topic", "partition>", "offset>", "detail")
    rows = []
    for each in found:
        beginning = each.value and repr(each.value[:_SHOWN_BYTES])[2:-1]
        cells = (getattr(each, name.removesuffix(">")) for name in columns)
        rows.append((moment(each.ts), *cells, beginning))
    show(("refused (UTC)", *columns, "begins"), rows)


def verify(
    settings: StoreSettings,
    location: Location = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Accept the loss of missing and damaged files.")
    ] = False,
) -> None:
    """Check that a store is whole, or say what is missing, doubled or damaged."""
    from streamer.store import verifying
    from streamer.store.store import Store, naming_the_store

    location = location or settings.store
    store = Store.existing(location)
    with naming_the_store(store.location):
        if repair:
            with Store.serving(location, alone=True, for_repair=True):
                # Unlike the one that serves, this store waits for faults of S3 to pass.
                store = Store.existing(location)
                verifying.repair(store, _findings(store))
                print("After the repair:")
        findings = _findings(store)
    if count := len(findings.problems):
        raise StreamerError(f"{store.location} is not whole: {count} problem{'s' * (count > 1)}")
    print(f"{store.location} is whole: {findings.files:,} files checked")


def copy(
    source: Annotated[str, argument("STORE", "A folder, or s3://BUCKET/PREFIX.")],
    destination: Annotated[str, argument("DEST", "A new folder, or s3://BUCKET/PREFIX.")],
    fork: Annotated[
        bool, typer.Option("--fork", help="Make another store with the same history and models.")
    ] = False,
) -> None:
    """Back up a store, also one that is in use, or fork it to try other settings.

    If it fails or is stopped, the same command goes on from there.
    """
    from streamer import logs
    from streamer.store.copying import copy_store
    from streamer.store.store import Store

    store = Store.existing(source)
    try:
        with logs.progress("copying") as progress:
            target = copy_store(store, destination, fork, progress)
    except OSError as error:
        cause = error.strerror or error
        raise StreamerError(
            f"the copy failed, and is no store yet: {cause}; the same command goes on from there"
        ) from None
    print(f"{'forked' if fork else 'copied'} {store.location} to {target.location}")


def _findings(store: "Store") -> "Findings":
    """Verify the store, and print each problem."""
    from streamer import logs
    from streamer.store import verifying
    from streamer.store.snapshots import stored_symbols

    with logs.progress("verifying") as progress:
        findings = verifying.verify(store, partial(stored_symbols, store), progress)
    for problem in findings.problems:
        print(problem)
    return findings
