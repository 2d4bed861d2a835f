"""Databento's DBN, which the vendor's library turns into the vendor's CSV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from replay.files.formats.files import File, NotBooks

MAGIC = (b"DBN\x01", b"DBN\x02", b"DBN\x03")


@dataclass(frozen=True)
class DbnAsCsv(File):
    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with super().open() as stream:
            yield io.BufferedReader(_Joined(self._transcoded(stream)))

    def _transcoded(self, stream: IO[bytes]) -> Iterator[bytes]:
        try:
            import databento_dbn as dbn
        except ImportError:
            raise self.error("DBN needs the vendor's library: pip install '.[dbn]'") from None
        try:
            data = stream.read(8)
            data += stream.read(int.from_bytes(data[4:], "little"))
            metadata = dbn.Metadata.decode(data)
            if metadata.schema not in (dbn.Schema.MBP_10, None):
                raise NotBooks(f"{self}: its schema is {metadata.schema}, not mbp-10")
            text = io.BytesIO()
            transcoder = dbn.Transcoder(
                text,
                dbn.Encoding("csv"),
                dbn.Compression("none"),
                pretty_ts=False,
                schema=dbn.Schema("mbp-10"),
            )
            size = 0
            while data:
                transcoder.write(data)
                transcoder.flush()
                yield text.getvalue()
                text.truncate(text.seek(0))
                size, data = size + len(data), stream.read(2**18)
        except (dbn.DBNError, ValueError) as error:
            raise (
                error
                if isinstance(error, NotBooks)
                else self.error(f"it is cut off or damaged ({error})")
            ) from None
        if transcoder.buffer():
            raise self.error("it is cut off within a record", f"byte {size}")


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._piece.readinto(buffer)):
            self._piece = io.BytesIO(next(self._pieces, b""))
            count = self._piece.readinto(buffer)
        return count
