"""Files, folders and archives as one stream of books and trades."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.errors import DataError, first_few
from replay.files.building import streams_of
from replay.files.containers import columnar, dbn, json_rows
from replay.files.containers.cells import numbers
from replay.files.containers.delimited import Delimited
from replay.files.containers.table import TableFile
from replay.files.file import File, NoRows, NotBooks, is_hidden, natural_order
from replay.files.formats import captures, fi2010, lobster
from replay.files.inference.columns import is_level_column
from replay.files.inference.infer import changes_the_books, find_stamps
from replay.files.inference.layout import Layout
from replay.files.inference.shape import Shape
from replay.files.inference.table_reader import TableReader
from replay.files.inference.trades import with_known_header
from replay.files.merge import BATCH, RowSource, merge
from replay.files.naming import name_files, symbol_of
from replay.files.options import ReadOptions
from replay.files.overlap import overlap_screen
from replay.files.placing import with_trades
from replay.files.read_state import Reading
from replay.files.reader import FileReader
from replay.files.signal_tables import with_signals
from replay.files.turning import with_sides_turned
from replay.files.twins import tell_apart
from replay.market.books import Books

StreamsAt = Callable[[Path], list[RowSource] | None]

_DEFAULTS = ReadOptions()
_BLOCK_BYTES = range(2**17, 2**22 + 1)  # the more files there are, the less is read of each at once
_DOUBLED_TRADES = "left out {} trades, as the file of their books has trades at those times too"


def read(
    paths: Sequence[Path],
    options: ReadOptions = _DEFAULTS,
    say: Callable[[str], None] = lambda note: None,
    streams_at: StreamsAt = lambda path: None,
) -> Iterator[Books]:
    """All the books and trades, merged by time and not yet checked.

    `say` hears what was taken and what was passed over. `streams_at` is asked of each path and
    folder, and gives the streams of one that the caller reads in its own way, such as a store.
    """
    inputs = listed_paths(paths)
    reading = Reading(options, say)
    chooser = _Chooser(options.symbol)
    try:
        streams = [
            replace(stream, open=partial(chooser.read, stream))
            for stream in _streams(paths, reading, streams_at)
        ]
        for books in _merged(streams, reading):
            yield from (books[start : start + BATCH] for start in range(0, len(books), BATCH))
    except OSError as error:  # of a folder, or of the temporary files
        raise DataError(f"{error.filename or inputs}: {error.strerror or error}") from error
    if not chooser.has_books:
        raise DataError(f"{inputs}: found no books{chooser.instead()}")


def read_tables(
    books: pa.Table, trades: pa.Table | None = None, signals: pa.Table | None = None
) -> Iterator[Books]:
    """The rows of tables in memory, just as if they were files with these names.

    What is done to the rows, such as turning the trades' sides, is told in a warning.
    """
    reading = Reading(_DEFAULTS, lambda note: None)
    readers = [
        TableReader(_in_memory(name, table, reading), reading)
        for name, table in (("books", books), ("trades", trades))
        if table is not None and table.num_rows
    ]
    name_files(readers, reading)
    streams = streams_of(readers, reading)
    reading.say = warnings.warn
    for reader in readers[:1]:
        _warn_of_spare_numbers(books, reader.layout)
    rows = _merged(streams, reading)
    if signals is not None and signals.num_rows:
        pieces = _columns(_in_memory("signals", signals, reading), None, _DEFAULTS, "")
        rows = with_signals(rows, pieces, "signals", warnings.warn)
    return filter(len, rows)


def read_columns(
    path: Path, wanted: Callable[[str], bool] | None, options: ReadOptions = _DEFAULTS
) -> Iterator[pa.Table]:
    """Any table's `symbol`, its time as `ts` in int64 ns, and each wanted column as float64.

    Without `wanted`, it is a table of signals. Every other column that has a name is then taken,
    and if a lone file names no symbol, `symbol` is "" so that `with_signals` chooses it.
    """
    reading = Reading(options, lambda note: None)
    members = File(path, named=True).unpacked()
    for member in members:
        by_path = symbol_of(member) if wanted or len(members) > 1 else ""
        with suppress(NoRows):
            table = _table(*_with_encoding(member, options), reading, least_width=2)
            yield from _columns(table, wanted, options, options.symbol or by_path)


def read_signals(path: Path, options: ReadOptions) -> Iterator[pa.Table]:
    """A table of signals, for `with_signals`. Hints about the books' columns do not apply to it."""
    own = ReadOptions(symbol=options.symbol, timezone=options.timezone, date=options.date)
    for piece in read_columns(path, None, own):
        names = piece["symbol"].unique().to_pylist()
        chosen = [name for name in names if _is_named(name, options.symbol or name)]
        yield piece.filter(pc.is_in(piece["symbol"], pa.array(chosen, pa.string())))


def _columns(
    table: TableFile, wanted: Callable[[str], bool] | None, options: ReadOptions, symbol: str
) -> Iterator[pa.Table]:
    """The pieces that `read_columns` gives of one table. `symbol` is that of rows without one."""
    names = list(filter(wanted, table.sample.column_names)) if wanted else []
    with table.placing_faults():
        layout = find_stamps(table, Shape(None), options, taken=names)
    names = names if wanted else [name for name in layout.spare if not _is_row_number(name)]

    def convert(chunk: pa.Table) -> pa.Table:
        labels, label_id, ts_ns = layout.stamps(chunk)
        symbols = pa.array([label.symbol or symbol for label in labels], pa.string())
        stamps = {"symbol": symbols.take(label_id), "ts": ts_ns}
        return pa.table(stamps | {name: numbers(chunk[name], name) for name in names})

    return table.read(convert, [*layout.stamp_names, *names], names)


def _in_memory(name: str, table: pa.Table, reading: Reading) -> TableFile:
    return TableFile(columnar.Columnar(File(Path(name)), table), reading)


def _is_row_number(column: str) -> bool:
    """Whether this is the name under which pandas saves a table's index."""
    return not column.strip() or column.startswith(("__index_level_", "Unnamed: "))


def _is_named(name: str, symbol: str) -> bool:
    """Whether `name` is this symbol, perhaps with a venue before it or details after it."""
    return f":{symbol}:" in f":{name}:"


def _warn_of_spare_numbers(books: pa.Table, layout: Layout) -> None:
    """Warn of columns of floats that were not read, as the user may mean them as signals."""
    spare = [name for name in layout.spare if name not in layout.names]
    numbers = [name for name in spare if pa.types.is_floating(books[name].type)]
    if numbers := [name for name in numbers if not is_level_column(name)]:
        advice = "to use a column as a signal, give it in a table of its own as `signals`"
        warnings.warn(f"did not read {first_few(numbers)}; {advice}", stacklevel=4)


def files_at(path: Path, is_left_out: Callable[[Path], bool]) -> list[Path]:
    """The files that `read` finds at a path, but for those in the folders that are left out."""
    found = _walk(path, lambda folder: [] if is_left_out(folder) else None, set(), named=True)
    return [file.path for file in found if isinstance(file, File)]


def listed_paths(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (" and the rest" if len(paths) > 3 else "")


def _merged(streams: Sequence[RowSource], reading: Reading) -> Iterator[Books]:
    """The rows of all streams in their final order. At the end it says what was left out."""
    books = [stream for stream in streams if not stream.only_trades]
    trades = [stream for stream in streams if stream.only_trades]
    opened = [partial(merge, each, overlap_screen(reading)) for each in (books, trades)]
    doubled = partial(reading.count, _DOUBLED_TRADES)
    rows = with_trades(opened[0], opened[1], doubled) if trades else opened[0]()
    yield from with_sides_turned(rows, reading) if reading.trade_tables else rows
    for sentence, count in (+reading.counts).items():
        reading.say(sentence.format(f"{count:,}"))


def _streams(paths: Sequence[Path], reading: Reading, streams_at: StreamsAt) -> list[RowSource]:
    """Find the files, choose a reader for each, and settle their symbols together."""
    found: dict[object, File | RowSource] = {}  # each once, by whatever paths it is reached
    for path in map(Path, paths):
        for item in _walk(path, streams_at, set(), named=True):
            found[item.path.resolve() if isinstance(item, File) else item.name] = item
    files = [file for item in found.values() if isinstance(item, File) for file in item.unpacked()]
    reading.block_bytes = min(max(2**24 // max(len(files), 1), _BLOCK_BYTES[0]), _BLOCK_BYTES[-1])
    reading.few_files = len(files) <= 4
    streams = [item for item in found.values() if isinstance(item, RowSource)]
    lobster_files = []  # the files of these two formats depend on each other
    fi2010_files = []
    readers = []
    refusals = []
    for file, head in (_with_encoding(file, reading.options) for file in files):
        try:
            if lobster.recognises(file):
                lobster_files.append(file)
            elif fi2010.recognises(file, head):
                fi2010_files.append(file)
            else:
                readers.append(_reader(file, head, reading))
        except DataError as error:
            may_pass = NoRows if file.named else NotBooks
            if file.may_be_data and not isinstance(error, may_pass):
                raise
            refusals.append((not file.may_be_data, error))
    if refusals and not (readers or lobster_files or fi2010_files or streams):
        raise min(refusals, key=lambda refusal: refusal[0])[1]
    for _, refusal in refusals:
        reading.say(f"passed over {refusal}")
    name_files(readers, reading)
    streams += streams_of(tell_apart(readers, reading), reading)
    streams += lobster.streams(lobster_files, reading)
    return streams + (fi2010.streams(fi2010_files, reading) if fi2010_files else [])


def _walk(
    path: Path, streams_at: StreamsAt, above: set[Path], named: bool = False
) -> Iterator[File | RowSource]:
    if (named or path.is_dir()) and (streams := streams_at(path)) is not None:
        yield from streams
    elif path.is_dir():
        if path.resolve() not in above:  # a link may lead back up
            for child in sorted(path.iterdir(), key=natural_order):
                if not is_hidden(child.name):
                    yield from _walk(child, streams_at, above | {path.resolve()})
    elif path.is_file() or (named and not path.exists()):
        yield File(path, named=named)
    elif named:
        cause = "it is a pipe or a device, which cannot be read twice; save it to a file"
        raise DataError(f"{path}: {cause}")


def _with_encoding(file: File, options: ReadOptions) -> tuple[File, bytes]:
    """The file, to be read in the given encoding if it is text, and its first bytes."""
    head = file.head()
    if not options.encoding or head.startswith(columnar.MAGIC + dbn.MAGIC):
        return file, head
    recoded = replace(file, encoding=options.encoding)
    try:
        return recoded, recoded.head()
    except DataError:
        if file.may_be_data:
            raise
        return file, head  # a README need not be in the data's encoding


def _reader(file: File, head: bytes, reading: Reading) -> FileReader:
    capture = captures.recognise(file, head, reading)
    if capture and not capture.may_be_table:
        return capture
    try:
        return TableReader(_table(file, head, reading), reading)
    except DataError:
        if capture:
            return capture
        raise


def _table(file: File, head: bytes, reading: Reading, least_width: int = 3) -> TableFile:
    if head.startswith(columnar.MAGIC):
        return TableFile(columnar.Columnar(file), reading)
    if json_rows.is_json(head):
        return TableFile(json_rows.JsonTable(file, changes_the_books), reading)
    if head.startswith(dbn.MAGIC):
        file = dbn.DbnAsCsv(file.path, file.members, file.named)
    return TableFile(with_known_header(Delimited.sniff(file, reading, least_width)), reading)


class _Chooser:
    """Keeps the rows of the chosen symbol, and notices inputs that do not go together."""

    def __init__(self, symbol: str | None) -> None:
        self.has_books = False
        self._symbol = symbol
        self._others: set[str] = set()
        self._has_trades = False
        self._stream_by_priced: dict[bool, str] = {}

    def read(self, stream: RowSource) -> Iterator[Books]:
        for books in filter(len, map(self._chosen, stream.open())):
            self._stream_by_priced.setdefault(books.priced, stream.name)
            if len(names := self._stream_by_priced) > 1:
                cause = f"normalised values do not mix with the prices of {names[True]}"
                raise DataError(f"{names[False]}: {cause}")
            self._has_trades |= books.trade is not None
            self.has_books = self.has_books or not books.is_trade.all()
            yield books

    def instead(self) -> str:
        """The end of the error for an input without books, which says what it held instead."""
        if self._has_trades:
            return ", only trades; give the file of their books too"
        if self._others:
            return f" of {self._symbol}, only of {', '.join(sorted(self._others)[:10])}"
        return ""

    def _chosen(self, books: Books) -> Books:
        if self._symbol is None:
            return books
        self._others.update(books.symbols)
        wanted = [_is_named(name, self._symbol) for name in books.symbols]
        return books if all(wanted) else books[np.array(wanted)[books.symbol_id]]
