"""Files that are written for the user: what they may not overwrite, and how they appear whole."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from streamer.errors import StreamerError
from streamer.store.marker import MARKER, OWN_NAMES


def check_out(out: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse to write over a file of any store, or over what the command reads.

    Links are followed, since they are other names for the same file.
    """
    if not out.absolute().parent.is_dir():
        raise StreamerError(f"{out} cannot be written: the folder {out.parent} does not exist")
    # A writer may follow a link, or replace the link itself.
    for target in (out.resolve(), out.absolute().parent.resolve() / out.name):
        for folder in target.parents:
            if (folder / MARKER).is_file() and target.relative_to(folder).parts[0] in OWN_NAMES:
                raise StreamerError(f"{out} belongs to the store {folder}; choose another name")
    for path in filter(None, inputs):
        if out.exists() and _is_read_from(out, path):
            raise StreamerError(f"{out} is both read and written; choose another name")


def write_whole(path: Path, content: bytes) -> None:
    """Write the file whole or not at all. A crash, or a reader meanwhile, finds the earlier one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise StreamerError(f"{path} cannot be written: {error.strerror}") from None


def _is_read_from(out: Path, path: Path) -> bool:
    if not path.is_dir():
        return path.exists() and out.samefile(path)
    if (path / MARKER).is_file() or out.suffix == ".safetensors":
        return False  # of a store only its own files are read, and a model is never data
    return out.resolve().is_relative_to(path.resolve())
