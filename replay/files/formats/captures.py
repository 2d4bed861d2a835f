"""Captures of an exchange's messages: one to a line, which may open with the time of receipt."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.errors import DataError
from replay.feeds import FORMS, Message, forms
from replay.files.building import build
from replay.files.containers import json_rows
from replay.files.containers.json_rows import Records
from replay.files.file import File, NotBooks
from replay.files.merge import Stream
from replay.files.read_state import Reading
from replay.files.reader import FileReader, FirstRows, Label, Role
from replay.market.books import NO_TIME, Books
from replay.market.epochs import parse_time
from replay.market.levels import pack_levels, unpack_changes
from replay.market.messages import FETCHED, NO_NUMBER, SNAPSHOT, TRADE, UPDATE, WHOLE, Messages

_RECEIPT = rb"\d{10,19}(?:\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-][\d:]+)?"
_STAMPED = re.compile(rb'(\xef\xbb\xbf)?(\s*#.*\n)*\s*(%b)[\s,;|]+\{\s*"' % _RECEIPT)
_LOGGED = re.compile(rb'[^{",;\t]{1,100}\{\s*".*')  # a message after any other text
_TOP_LEVEL_SIDE = re.compile(rb'\s*\{[^{}]*"(bids|asks)"\s*:')
_EPOCH_IN_NAME = re.compile(r"(?<!\d)1\d{9}(\d{3}){0,3}(?!\d)")
_KINDS = {None: WHOLE, forms.SNAPSHOT: SNAPSHOT, forms.UPDATE: UPDATE, forms.TRADE: TRADE}


def recognise(file: File, head: bytes, reading: Reading) -> "Capture | None":
    """The file as a capture, if its first messages are of a known exchange."""
    stamped = _STAMPED.match(head)
    is_json = json_rows.is_json(head)
    if stamped or is_json:
        capture = Capture(file, reading, json_rows.first_records(file))
        if capture.is_known:
            return capture
    lines = [] if is_json else head.splitlines()[:20]
    if stamped or 2 * sum(1 for line in lines if _LOGGED.match(line)) > len(lines):
        venues = ", ".join(sorted({form.venue for form in FORMS} - {""}))
        raise NotBooks(
            f"{file}: it is a raw capture of an unsupported feed, or with other text than a time "
            f"before each message; those of {venues} are read, with one message to a line"
        )
    return None


class Capture(FileReader):
    """Reads the messages of the forms in `replay.feeds`, and passes over all others."""

    def __init__(self, file: File, reading: Reading, first: Records) -> None:
        super().__init__(file, reading)
        self._zone = ZoneInfo(reading.options.timezone)
        self._forms: Sequence[forms.Form] = FORMS
        self._whole_updates = self._has_updates = False
        sample = list(self._parsed(first, strict=False))
        messages = [message for message, _, _ in sample]
        venues = {message.venue for message in messages}
        self._forms = [form for form in FORMS if form.venue in venues]
        self.is_known = bool(messages)
        self._settle(messages)
        self._first = self._first_rows(sample, first)
        options = reading.options
        # Read as a table, plain objects obey the options and may have their time in any field.
        self.may_be_table = bool(
            all(map(_TOP_LEVEL_SIDE.match, first.texts))
            or (self._first.ts_ns == NO_TIME).all()
            or options.time_column
            or options.symbol_column
            or options.level_columns
        )

    def first_rows(self) -> FirstRows:
        return self._first

    def stream(self) -> Stream:
        name = str(self.file)
        only_trades = self.role is Role.TRADES
        return Stream(
            name, lambda: build(self.messages(), name, self.reading), self.start_ns, only_trades
        )

    def messages(self) -> Iterator[Books]:
        channels = dict(self._channels)
        kinds = _KINDS | {forms.UPDATE: WHOLE} if self._whole_updates else _KINDS
        for records in self.reading.ahead(json_rows.records(self.file, self.reading.block_bytes)):
            labels: dict[tuple[str, str | None], int] = {}
            rows: list[int] = []  # the seven columns of each message, end to end
            trades = []
            packed = bytearray()
            end = 0
            for message, receipt, record in self._parsed(records):
                is_trade = message.type == forms.TRADE
                subject = (message.venue, message.symbol, is_trade)
                if channels.setdefault(subject, message.channel) != message.channel:
                    self.reading.count("passed over {} messages of a second channel", 1)
                    continue
                if is_trade:
                    trades.append((message.price, message.size, message.side))
                else:
                    packed += pack_levels((message.asks, message.bids))
                    end += len(message.asks) + len(message.bids)
                rows += (
                    labels.setdefault(subject[:2], len(labels)),
                    self._time(message, receipt, records, record),
                    FETCHED if message.fetched else kinds[message.type],
                    end,
                    NO_NUMBER if message.previous is None else message.previous,
                    NO_NUMBER if message.sequence is None else message.sequence,
                    record,
                )
            if rows:
                named = [self._label(*label) for label in labels]
                yield self._as_messages(
                    named,
                    np.fromiter(rows, np.int64).reshape(-1, 7).T.copy(),
                    packed,
                    trades,
                    records,
                )

    def _settle(self, messages: Sequence[Message]) -> None:
        """Learn from the first messages what the file holds."""
        by_channel = defaultdict(list)
        for message in messages:
            by_channel[_subject(message), message.channel].append(message)
        # Two channels of one symbol would be one book twice, so the richest alone is read.
        ranked = sorted(by_channel, key=lambda channel: _richness(by_channel[channel]))
        self._channels = dict(ranked)
        taken = [each for channel in self._channels.items() for each in by_channel[channel]]
        updates = [message for message in taken if message.type == forms.UPDATE]
        self._has_updates = bool(updates)
        self._whole_updates = self.reading.options.layout == "snapshots" and all(
            message.bids and all(level.size for level in message.bids + message.asks)
            for message in updates
        )
        openings = [by_channel[channel][0].type for channel in self._channels.items()]
        if forms.UPDATE in openings and not self._whole_updates:
            self.role = Role.UPDATES
        elif set(openings) == {forms.TRADE}:
            self.role = Role.TRADES
            self.can_join = False
        self._labels = {Label(each.venue, each.symbol) for each in messages if each.symbol}

    def _first_rows(
        self, sample: Sequence[tuple[Message, bytes, int]], first: Records
    ) -> FirstRows:
        labels: dict[Label, int] = {}
        rows = []
        for message, receipt, record in sample:
            if message.symbol or not self._labels:
                label = self._label(message.venue, message.symbol)
                ts_ns = NO_TIME
                with suppress(DataError):  # reading the message will raise it
                    ts_ns = self._time(message, receipt, first, record)
                rows.append((labels.setdefault(label, len(labels)), ts_ns))
        label_id, times = np.array(rows, np.int64).reshape(-1, 2).T
        return FirstRows(list(labels), label_id.astype(np.int32), times)

    def _parsed(
        self, records: Records, strict: bool = True
    ) -> Iterator[tuple[Message, bytes, int]]:
        """Each known message, with the text before it and the number of its record."""
        # Most lines may be of other channels, so only those that need a look get any Python.
        marks = [re.escape(form.mark.decode()) for form in self._forms]
        pattern = "|".join([*marks, '"bids"', r"[^}\]\s]\s*$"])
        wanted = pc.match_substring_regex(pa.array(records.texts, pa.large_binary()), pattern)
        for record in pc.indices_nonzero(wanted).to_pylist():
            line = records.texts[record]
            start = line.find(b"{")
            try:
                messages = forms.parse_with(self._forms, line[start:])
                if messages is None and strict:
                    self._pass_over(line)
            except ValueError as error:
                if strict:
                    raise self.file.error(error, records.place(record)) from None
                continue
            for message in messages or ():
                yield message, line[:start], record

    def _pass_over(self, line: bytes) -> None:
        """A line of no known form is a heartbeat, a ticker or the like, unless it is damaged."""
        if not line.rstrip().endswith((b"}", b"]", b"pong")):
            raise ValueError("it is no whole message: is it cut off?")
        if b'"bids"' in line:
            self.reading.count("passed over {} books in a form that is not their exchange's", 1)

    def _label(self, venue: str, symbol: str | None) -> Label:
        """Binance's spot snapshots name no symbol, so they are of the file's only one."""
        if symbol or not self._labels:
            return Label(venue, (symbol or "").strip())
        if len(self._labels) > 1:
            raise self.file.error(
                "a snapshot names no symbol, and the capture has several; keep one to a file"
            )
        return next(iter(self._labels))

    def _time(self, message: Message, receipt: bytes, records: Records, record: int) -> int:
        """NO_TIME for a snapshot that only starts the book: its own clock is not the updates'."""
        is_snapshot = message.type == forms.SNAPSHOT
        if is_snapshot and self._has_updates and (message.fetched or message.ts is None):
            return NO_TIME
        time = message.ts or receipt.strip(b" \t,;|").decode(errors="replace")
        if (
            not time
            and (match := _EPOCH_IN_NAME.search(self.file.stem))
            and len(records.texts) == 1
        ):
            time = match[0]
        if not time and is_snapshot:
            return NO_TIME
        try:
            return parse_time(time, self._zone)
        except ValueError as error:
            cause = f"the time is {str(time)[:40]!r}: {error}" if time else "it has no time"
            raise self.file.error(cause, records.place(record)) from None

    def _as_messages(
        self,
        labels: Sequence[Label],
        columns: NDArray[np.int64],
        packed: bytearray,
        trades: Sequence[tuple[float | None, ...]],
        records: Records,
    ) -> Messages:
        label_id, ts_ns, kind, ends, previous, sequence, record = columns
        changes = np.empty((ends[-1], 3))
        if not unpack_changes(bytes(packed), changes):
            level = np.isfinite(changes).all(axis=1).argmin()
            place = records.place(record[np.searchsorted(ends, level, "right")])
            raise self.file.error("a price or size is not finite", place)
        rows = self.named(labels, label_id.astype(np.int32), ts_ns)
        messages = Messages.of(rows, kind, ends, changes)
        messages.header["previous"] = previous
        messages.header["sequence"] = sequence
        if trades:
            messages.trade = np.full((len(messages), 3), np.nan)
            messages.trade[kind == TRADE] = trades
        return messages


def _subject(message: Message) -> tuple[str, str | None, bool]:
    return message.venue, message.symbol, message.type == forms.TRADE


def _richness(messages: Sequence[Message]) -> tuple[bool, int, int]:
    """Updates keep a whole book. Otherwise the deeper or busier channel has more."""
    has_updates = any(message.type == forms.UPDATE for message in messages)
    return has_updates, max(len(message.bids) for message in messages), len(messages)
