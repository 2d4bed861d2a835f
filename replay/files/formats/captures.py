"""Captures of an exchange's messages: one to a line, which may open with the time of receipt."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.feeds.exchanges import BOOK_TICKER, FORMS
from replay.feeds.forms import Form, Message, parse
from replay.feeds.gathering import COUNTED, Gathered
from replay.files.building import build
from replay.files.containers import json_rows
from replay.files.containers.json_rows import JsonTexts
from replay.files.file import File, NotBooks
from replay.files.merge import RowSource
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Label, Role, Stamps
from replay.market.books import NO_TIME, Books
from replay.market.epochs import parse_time
from replay.market.messages import FETCHED, SNAPSHOT, TRADE, UPDATE, WHOLE

_RECEIPT = rb"\d{10,19}(?:\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-][\d:]+)?"
_STAMPED = re.compile(rb'(\xef\xbb\xbf)?(\s*#.*\n)*\s*(%b)[\s,;|]+\{\s*"' % _RECEIPT)
_LOGGED = re.compile(rb'[^{",;\t]{1,100}\{\s*".*')  # a message after any other text
_TOP_LEVEL_SIDE = re.compile(rb'\s*\{[^{}]*"(bids|asks)"\s*:')
_EPOCH_IN_NAME = re.compile(r"(?<!\d)1\d{9}(\d{3}){0,3}(?!\d)")
_OPENING_LINES = 200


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

    def __init__(self, file: File, reading: Reading, first: JsonTexts) -> None:
        super().__init__(file, reading)
        self._zone = ZoneInfo(reading.options.timezone)
        self._forms: Sequence[Form] = FORMS
        self._skips_tickers = False
        self._is_counted = any(COUNTED in text for text in first.texts)
        lines = self._parsed(first, strict=False)
        sample = [(each, receipt, record) for record, receipt, found in lines for each in found]
        messages = [message for message, _, _ in sample]
        venues = {message.venue for message in messages}
        self._forms = sorted(FORMS, key=lambda form: form.venue not in venues)  # the likely first
        self.is_known = bool(messages)
        self._settle(messages)
        self._lags_ns: list[int] = []  # the time of receipt less the own, of the first messages
        self.first_rows = self._stamps(sample, first)
        options = reading.options
        # Read as a table, plain objects obey the options and may have their time in any field.
        self.may_be_table = bool(
            all(map(_TOP_LEVEL_SIDE.match, first.texts))
            or (self.first_rows.ts_ns == NO_TIME).all()
            or options.time_column
            or options.symbol_column
            or options.level_columns
        )

    def stream(self) -> RowSource:
        name = str(self.file)
        self.reading.note_lateness(self.file, self._lags_ns)
        only_trades = self.role is Role.TRADES
        return RowSource(
            name, lambda: build(self.messages(), name, self.reading), self.start_ns, only_trades
        )

    def messages(self) -> Iterator[Books]:
        ts_ns = NO_TIME
        name_of = cache(lambda venue, symbol: self.name(self._label(venue, symbol)))
        for records in self.reading.ahead(json_rows.records(self.file, self.reading.block_bytes)):
            gathered = Gathered()
            for record, receipt, messages in self._parsed(records):
                if self._is_counted:  # at the time before, since files are merged by time
                    gathered.add_count(records.texts[record], ts_ns, record)
                for message in messages:
                    ts_ns = self._time(message, receipt, records, record)
                    if self._whole_updates and message.type == UPDATE:
                        message.type = WHOLE
                    if ts_ns != NO_TIME or message.type != WHOLE:
                        gathered.add(name_of(message.venue, message.symbol), message, ts_ns, record)
            batch, spoilt = gathered.messages()
            places, batch.origin = batch.origin, None
            if spoilt and places is not None:
                place = records.place(places[spoilt[0]])
                raise self.file.error("a price or size is not finite", place)
            yield from filter(len, [batch])

    def _settle(self, messages: Sequence[Message]) -> None:
        """Learn from the first messages what the file holds."""
        updates = [message for message in messages if message.type == UPDATE]
        self._updated = {name for message in updates for name in (message.symbol, None)}
        books = [message for message in messages if message.type != TRADE]
        deeper = {each.symbol for each in books if each.channel != "bookTicker"}
        self._skips_tickers = all(each.symbol in deeper for each in books)
        self._whole_updates = self.reading.options.layout == "snapshots" and all(
            message.bids and all(level.size for level in message.bids + message.asks)
            for message in updates
        )
        openings = {
            (each.symbol, each.channel, each.type == TRADE): each.type for each in messages[::-1]
        }
        if UPDATE in openings.values() and not self._whole_updates:
            self.role = Role.UPDATES
        elif set(openings.values()) == {TRADE}:
            self.role = Role.TRADES
            self.can_join = False
        self._labels = {Label(each.venue, each.symbol) for each in messages if each.symbol}

    def _stamps(self, sample: Sequence[tuple[Message, bytes, int]], first: JsonTexts) -> Stamps:
        labels: dict[Label, int] = {}
        rows: list[tuple[int, int]] = []
        for message, receipt, record in sample:
            if message.symbol or not self._labels:
                label = self._label(message.venue, message.symbol)
                ts_ns = NO_TIME
                with suppress(ValueError):  # reading the message will raise it
                    ts_ns = self._time(message, receipt, first, record)
                    if message.ts and receipt and len(rows) < _OPENING_LINES:
                        self._lags_ns.append(parse_time(_bare(receipt), self._zone) - ts_ns)
                rows.append((labels.setdefault(label, len(labels)), ts_ns))
        label_id, times = np.array(rows, np.int64).reshape(-1, 2).T
        return Stamps(list(labels), label_id.astype(np.int32), times)

    def _parsed(
        self, records: JsonTexts, strict: bool = True
    ) -> Iterator[tuple[int, bytes, list[Message]]]:
        """Each record's number, the text before its JSON, and the known messages in that."""
        # Most lines may be of other channels, so only those that need a look get any Python.
        # Best quotes beside a deeper channel can give a book only before that has begun.
        skipped = BOOK_TICKER if self._skips_tickers else None
        marks = [re.escape(form.mark.decode()) for form in self._forms if form is not skipped]
        pattern = "|".join([*marks, COUNTED.decode(), '"bids"', r"[^}\]\s]\s*$"])
        wanted = pc.match_substring_regex(pa.array(records.texts, pa.large_binary()), pattern)
        first = range(min(bisect(records.numbers, _OPENING_LINES), len(records.texts)))
        for record in sorted({*first, *pc.indices_nonzero(wanted).to_pylist()}):
            line = records.texts[record]
            start = line.find(b"{")
            try:
                messages = parse(self._forms, line[start:])
                if strict and not messages:
                    self._pass_over(line)
            except ValueError as error:
                if strict:
                    raise self.file.error(error, records.place(record)) from None
                continue
            yield record, line[:start], messages

    def _pass_over(self, line: bytes) -> None:
        """A line of no known form is a heartbeat, a ticker or the like, unless it is damaged."""
        if not line.rstrip().endswith((b"}", b"]", b"pong")):
            raise ValueError("it is no whole message: is it cut off?")
        if b'"bids"' in line:
            self.reading.count("passed over {} books in an unknown form", 1)

    def _label(self, venue: str, symbol: str | None) -> Label:
        """A message's label. Binance's snapshots name no symbol, and get the file's only one."""
        if symbol or not self._labels:
            return Label(venue, (symbol or "").strip())
        if len(self._labels) > 1:
            raise self.file.error(
                "a snapshot names no symbol, and the capture has several; keep one to a file"
            )
        return next(iter(self._labels))

    def _time(self, message: Message, receipt: bytes, records: JsonTexts, record: int) -> int:
        """A message's own time, or else that of its receipt.

        A snapshot among updates gets NO_TIME if it has none, as their clock is the exchange's.
        """
        is_book = message.type <= FETCHED
        if is_book and message.ts is None and message.symbol in self._updated:
            return NO_TIME
        time = message.ts or _bare(receipt)
        if not time and len(records.texts) == 1:  # a poll in a file of its own
            time = match[0] if (match := _EPOCH_IN_NAME.search(self.file.stem)) else ""
        if not time and message.type in (SNAPSHOT, FETCHED):
            return NO_TIME
        try:
            return parse_time(time, self._zone)
        except ValueError as error:
            cause = f"the time is {str(time)[:40]!r}: {error}" if time else "it has no time"
            raise self.file.error(cause, records.place(record)) from None


def _bare(receipt: bytes) -> str:
    return receipt.strip(b" \t,;|").decode(errors="replace")
