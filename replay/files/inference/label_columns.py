"""The columns that say which book a row belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, blank, distinct_words
from replay.files.file import File
from replay.files.inference.columns import SYMBOL, VENUE, find, named_columns
from replay.files.options import ReadOptions
from replay.files.reader import Label


@dataclass(frozen=True)
class LabelColumns:
    symbol: Sequence[str] = ()  # joined by ":"
    venue: str | None = None
    details: Sequence[str] = ()  # found from the data to tell books apart

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.venue]), *self.symbol, *self.details]

    def read(self, table: pa.Table) -> tuple[list[Label], NDArray[np.int32]]:
        """The distinct labels, and each row's among them."""
        combinations: list[tuple[str, ...]] = [()]
        ids: NDArray[Any] = np.zeros(table.num_rows, np.int32)
        for name in self.names:
            words, places = self._words(table, name)
            if len(combinations) == 1:
                combinations = [(*combinations[0], word) for word in words]
                ids = places
                continue
            used, ids = np.unique(ids.astype(np.int64) * len(words) + places, return_inverse=True)
            pairs = (divmod(code, len(words)) for code in used.tolist())
            combinations = [(*combinations[before], words[word]) for before, word in pairs]
        return list(map(self._label, combinations)), ids.astype(np.int32, copy=False)

    def _words(self, table: pa.Table, name: str) -> tuple[list[str], NDArray[np.int32]]:
        words, places = distinct_words(table[name])
        for number, word in enumerate(words):
            if "\ufffd" in word:
                cause = f"`{name}` is not UTF-8 text; set --encoding, such as gbk or cp1252"
            elif not word and name in self.symbol:
                cause = f"`{name}` is empty"
            else:
                continue
            if (places == number).any():
                raise BadCell(int(np.argmax(places == number)), cause)
        return words, places

    def _label(self, words: Sequence[str]) -> Label:
        venue, *rest = words if self.venue else ("", *words)
        count = len(self.symbol)
        return Label(venue, ":".join(rest[:count]), ":".join(filter(None, rest[count:])))


def find_label_columns(
    sample: pa.Table, names: Sequence[str], file: File, options: ReadOptions
) -> LabelColumns:
    """The columns that the options name, or else those with the usual headings."""
    if options.symbol_column:
        return LabelColumns(named_columns(options.symbol_column, sample, file, "--symbol-column"))
    filled = [
        name
        for name in names
        if not pa.types.is_nested(sample[name].type) and not blank(sample[name]).all()
    ]
    symbol = find(filled, SYMBOL)
    return LabelColumns([symbol] if symbol else [], find(filled, VENUE))
