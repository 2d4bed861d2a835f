"""Raises a store's format, after which older releases refuse to open it."""

import fcntl
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import structlog

from streamer import clock
from streamer.errors import StreamerError
from streamer.store.blobs import Blobs, Folder
from streamer.store.marker import FORMAT, MARKER, new_marker, read_marker
from streamer.store.upgrade import layout_1

if TYPE_CHECKING:
    from streamer.store.s3 import Bucket

log = structlog.get_logger(__name__)
_LOCK_SECONDS = 2.0  # a start waits so long, in case the lock's holder is upgrading the store


def readable(blobs: Blobs, location: str) -> Blobs:
    """The blobs of a store of any format, as a reader of today's format needs them."""
    if read_marker(blobs, location).format > 1:
        return blobs
    if not isinstance(blobs, Folder):
        raise StreamerError(f"{location} has format 1; bring a store to S3 with `streamer copy`")
    return layout_1.preview(blobs.path)


def upgrade_folder(path: Path, marker: BinaryIO, torn: bool) -> None:
    """Upgrade a local store in place. `marker` is its open `store.json`, which is also the lock."""
    folder = Folder(path)
    if read_marker(folder, str(path)).format < FORMAT and _lock(folder, marker):
        log.info("upgrading the store", store=str(path), format=FORMAT)
        old = read_marker(folder, str(path))
        content = layout_1.migrate(folder, torn) if old.format == 1 else new_marker(old.id)
        # In place, because the lock belongs to this very file. So few bytes are written whole.
        marker.write(content.ljust(len(folder.get(MARKER))))
        os.fsync(marker.fileno())
    layout_1.remove_leftovers(path)


def upgrade_bucket(blobs: Blobs, location: str) -> None:
    """Upgrade a store on S3. A replica of an older release stops at the first commit it meets."""
    old = read_marker(readable(blobs, location), location)
    if old.format < FORMAT:
        log.info("upgrading the store", store=location, format=FORMAT)
        cast("Bucket", blobs).replace(MARKER, new_marker(old.id))


def _lock(folder: Folder, marker: BinaryIO) -> bool:
    """Take the exclusive lock, or return False once another process has done the upgrade."""
    deadline = clock.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            is_locked = False
        old_format = read_marker(folder, str(folder.path)).format
        if old_format == FORMAT:
            return False
        if is_locked:
            return True
        if clock.monotonic() > deadline:
            raise StreamerError(
                f"the store {folder.path} has format {old_format} and is in use; stop every "
                "process of the older release and start again, or wait if a new one is upgrading it"
            )
        time.sleep(0.1)
