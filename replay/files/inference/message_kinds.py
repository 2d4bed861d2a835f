"""The columns that say whether a row is a snapshot, an update or a trade, and that number it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, cast, distinct_words, is_text, text
from replay.files.inference.columns import SYMBOL, find, leaf, letters, listed, rank_among
from replay.market.messages import FETCHED, NO_NUMBER, SNAPSHOT, TRADE, UPDATE, WHOLE, Messages

DELETE = -2  # an update that removes its level, whatever size it gives
UNKNOWN = -1
DIFFERENCES = "it is the change of a level's size; only a level's new size can be read"
FLAG_NAME = re.compile(
    "(update|event|msg|message|record|data)?(type|kind)|(update)?action|e|event|(is)?snapshot"
)
_WORDS = {
    SNAPSHOT: ["(book|depth|l2)?snap(shot)?|partial|full|image|init(ial)?|refresh|(order)?book"],
    UPDATE: ["(book|depth|l2|price)?(update|delta|diff|change)|set|incremental|insert|new"],
    DELETE: ["delete|del|remove"],
    TRADE: ["trade", "signal"],  # a signal rides as a trade
    WHOLE: [""],
}
TRUTH = {1: ["true|t|1|yes"], 0: ["false|f|0|no"]}
_IS_SNAPSHOT = {SNAPSHOT: TRUTH[1] + _WORDS[SNAPSHOT], UPDATE: TRUTH[0] + _WORDS[UPDATE]}


@dataclass(frozen=True)
class RowFlags:
    """The columns that give each row's kind of message and its sequence numbers."""

    columns: Sequence[str] = ()
    default: int = WHOLE  # of a row that has no flag
    sequence: str | None = None
    previous: str | None = None
    first: str | None = None  # an update's first number, where that is one after `previous`
    fetched: bool = False  # whether snapshots were asked for apart from the updates
    only_snapshots: bool = False  # whether the first rows have no update

    @property
    def names(self) -> list[str]:
        numbers = (self.sequence, self.previous, self.first)
        return list(dict.fromkeys([*self.columns, *filter(None, numbers)]))

    def __str__(self) -> str:
        if self.columns or self.sequence:
            return f"snapshots and updates by {listed(self.names)}"
        return "each row as a change" if self.default == UPDATE else ""

    def kinds(self, table: pa.Table) -> NDArray[Any]:
        """(rows,) each kind of message, or DELETE."""
        kinds = np.full(table.num_rows, self.default)
        for name in self.columns:
            if table[name].null_count < table.num_rows:
                said = coded(table, name, _vocabulary(name), "snapshot or update")
                settled = ((kinds == SNAPSHOT) | (kinds == DELETE)) & (kinds != self.default)
                kinds = np.where(settled | (said == WHOLE), kinds, said)
        return kinds

    def number(self, messages: Messages, table: pa.Table) -> None:
        """Give the messages, one for each row, their numbers."""
        if self.sequence is None:
            return
        header = messages.header
        header["sequence"] = _integers(table, self.sequence)
        # An update from number 0 may be stale, but never comes after a gap.
        implied = _integers(table, self.first) - 1 if self.first else 0
        previous = _integers(table, self.previous) if self.previous else NO_NUMBER
        header["previous"] = np.where(previous == NO_NUMBER, implied, previous)
        if self.fetched and (name := find(self.columns, ["updatetype"])):  # in Binance's files
            is_delta = coded(table, name, {1: ["delta"]}) == 1
            if is_delta.any():
                raise BadCell(int(is_delta.argmax()), f"the row is a `delta`, so {DIFFERENCES}")
        if self.fetched:
            header["kind"][header["kind"] == SNAPSHOT] = FETCHED


def find_flags(sample: pa.Table, names: Sequence[str]) -> RowFlags:
    """Find the columns of kinds by their words, and those of sequence numbers by their headings."""
    symbol = find(names, SYMBOL)  # which may well be SNAP
    columns = [name for name in names if name != symbol and _is_flag(sample[name], name)]
    exact = {leaf(name): name for name in names}
    update_type = find(columns, ["updatetype"])
    first = exact.get("U") or find(names, ["firstupdateid"])
    last = find(names, ["(last|final)updateid"]) or (exact.get("u") if first else None)
    if last:  # Binance's
        default = UPDATE if first else WHOLE
        is_spot = first and not update_type and _mostly_follow(sample, first, last)
        previous = find(names, ["pu"])
        return RowFlags(columns, default, last, previous, first if is_spot else None, fetched=True)
    if "seqId" in exact and "prevSeqId" in exact:  # OKX's
        return RowFlags(columns, WHOLE, exact["seqId"], exact["prevSeqId"])
    if "type" in columns and "sequence" in names and "bids" in sample.column_names:  # ours
        previous = "previous" if "previous" in names else None
        has_previous = previous and sample[previous].null_count < sample.num_rows
        if has_previous or _mostly_follow(sample, "sequence", "sequence"):
            return RowFlags(columns, WHOLE, "sequence", previous, "sequence")
    return RowFlags(columns)


def coded(
    table: pa.Table, name: str, codes: Mapping[int, Sequence[str]], wanted: str | None = None
) -> NDArray[Any]:
    """(rows,) the code whose patterns each cell fits. Any other cell is UNKNOWN, or an error."""
    words, ids = distinct_words(table[name])
    meanings: NDArray[Any] = np.array([_code(word, codes) for word in words], np.int64)[ids]
    if wanted and (unknown := meanings == UNKNOWN).any():
        row = int(unknown.argmax())
        raise BadCell(row, f"`{name}` is {words[ids[row]][:40]!r}, which does not say {wanted}")
    return meanings


def plain(word: str) -> str:
    """A cell without case and punctuation, as patterns spell it."""
    return "minus1" if word in ("-1", "-1.0") else letters(word.removesuffix(".0"))


def _code(word: str, codes: Mapping[int, Sequence[str]]) -> int:
    return next((code for code in codes if rank_among(plain(word), codes[code]) >= 0), UNKNOWN)


def _vocabulary(name: str) -> Mapping[int, Sequence[str]]:
    return _IS_SNAPSHOT if letters(leaf(name)) in ("issnapshot", "snapshot") else _WORDS


def _is_flag(column: pa.ChunkedArray, name: str) -> bool:
    """Whether a column gives each row's kind of message, judged by its heading and its words."""
    is_named = FLAG_NAME.fullmatch(letters(leaf(name)))
    if pa.types.is_nested(column.type) or not (is_named or is_text(column.type)):
        return False
    cells = column.cast(pa.string()).unique()
    if len(cells) > 8:
        return False
    said = {_code((cell or "").strip(), _vocabulary(name)) for cell in cells.to_pylist()}
    if is_named:  # one that is empty so far may yet flag a row
        is_sure = UPDATE in said and letters(leaf(name)) != "snapshot"  # which may number them
        return is_sure or UNKNOWN not in said or letters(leaf(name)) == "issnapshot"
    is_plain = any(re.search("snap|delta|diff|update", str(cell), re.I) for cell in cells)
    return is_plain and UNKNOWN not in said


def _mostly_follow(sample: pa.Table, first: str, last: str) -> bool:
    """Whether a message's first number is one after another's last, so that a skip is a gap."""
    firsts = np.setdiff1d(_integers(sample, first), [NO_NUMBER])
    return len(firsts) < 20 or bool(np.isin(firsts - 1, _integers(sample, last)).mean() > 0.5)


def _integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    column = table[name]
    if is_text(column.type):
        column = pc.replace_substring_regex(text(column), r"\.0$", "")
    whole = cast(column, pa.int64(), name, "a whole number")
    return np.asarray(pc.fill_null(whole, NO_NUMBER).to_numpy())
