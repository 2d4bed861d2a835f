"""Where a store lies: in a folder, or at s3://BUCKET/PREFIX."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from streamer.errors import StreamerError
from streamer.store.blobs import Blobs, Folder

Location = str | os.PathLike[str]
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9]+):/+(.*)", re.DOTALL)  # Path folds "//" into "/"


def is_remote(location: Location) -> bool:
    """Tell whether the location is an address and no folder."""
    return _SCHEME.fullmatch(os.fspath(location)) is not None


def normalised(location: Location) -> str:
    """Spell the location in one way, whether it came as text or through a Path."""
    match = _SCHEME.fullmatch(os.fspath(location))
    if match is None:
        return str(Path(location))
    if match[1].lower() != "s3":
        raise StreamerError(f"a store is a folder or s3://BUCKET/PREFIX, not {match[1]}://")
    return "s3://" + "/".join(filter(None, match[2].split("/")))


def open_blobs(location: Location, patient: bool = True) -> Blobs:
    """Give the blobs at the location, without reading or writing any.

    Patient blobs wait half a minute for a fault of S3 to pass. A caller that has other work
    meanwhile, such as the daemon, wants to hear of the fault at once.
    """
    if not is_remote(location):
        return Folder(Path(location))
    address = normalised(location)
    if find_spec("boto3") is None:
        raise StreamerError("a store on S3 needs a library: pip install boto3")
    from streamer.store.s3 import Bucket

    return Bucket.at(address, patient)
