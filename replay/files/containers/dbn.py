"""Databento's DBN, which the vendor's library turns into the vendor's CSV."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from replay.files.file import File, NotBooks, Pieces

MAGIC = (b"DBN\x01", b"DBN\x02", b"DBN\x03")
_SCHEMAS = re.compile(r"mbo|c?mbp-10?|t?c?bbo(-1[sm])?|trades")


@dataclass(frozen=True)
class DbnAsCsv(File):
    """A DBN file that reads as its CSV export."""

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with super().open() as stream:
            yield io.BufferedReader(Pieces(self._transcoded(stream)))

    def _transcoded(self, stream: IO[bytes]) -> Iterator[bytes]:
        try:
            import databento_dbn as dbn
        except ImportError:
            raise self.error("DBN needs the vendor's library: pip install databento-dbn") from None
        try:
            data = stream.read(8)
            data += stream.read(int.from_bytes(data[4:], "little"))
            # A recording of a live session names no schema, and may mix several.
            schema = dbn.Schema(str(dbn.Metadata.decode(data).schema or "mbp-10"))
            if not _SCHEMAS.fullmatch(str(schema)):
                raise self.no_books(f"its schema is {schema}, which has no books or trades")
            text = io.BytesIO()
            transcoder = dbn.Transcoder(
                text, dbn.Encoding("csv"), dbn.Compression("none"), pretty_ts=False, schema=schema
            )
            size = 0
            while data:
                transcoder.write(data)
                transcoder.flush()
                yield text.getvalue()
                text.truncate(text.seek(0))
                size += len(data)
                data = stream.read(2**18)
        except NotBooks:
            raise
        except (dbn.DBNError, ValueError) as error:
            raise self.error(f"it is cut off or damaged ({error})") from None
        if transcoder.buffer():
            raise self.error("it is cut off within a record", f"byte {size}")
