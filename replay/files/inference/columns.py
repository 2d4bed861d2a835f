"""What a column's name says of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from replay.files.file import File
from replay.market.levels import ASK, BID

PRICE, SIZE, DISTANCE, NOTIONAL = range(4)
# In each pattern's list, a later spelling yields to an earlier one where a table has both.
SIDE_WORDS = {ASK: ("asks?|offers?|ofr|a", "sells?|sale|s|o"), BID: ("bids?|b", "buys?")}
FIELD_WORDS = {
    PRICE: ("prices?|pxs?|prc|pr|p", "rates?"),
    SIZE: (
        "sizes?|siz|szs?|s|qtys?|quantity|quantities|q|shares",
        "volumes?|vols?|v",
        "amounts?|amt",
        "depth",
    ),
    DISTANCE: ("distance",),
    NOTIONAL: ("notional",),
}
SYMBOL = (
    "symbol|sym",
    "ticker|instrument|instrumentname|pair|currencypair|tradingpair|tradingsymbol|symbolid"
    "|productid|instid|ric|marketticker",
    "instrumentid|securityid|security|stock|stockid|stockcode|tscode|windcode|contract|coin|asset"
    "|isin|secid|instrumenttoken|assetid|tokenid",
    "code|product|market|marketid|s",
)
VENUE = ("exchange|venue|publisherid", "exchangeid|exch|mic")
# The headings of Chinese futures and stock data, each word before those that it contains.
_CHINESE = {
    "最后修改毫秒": "update millisec", "最后修改时间": "update time", "业务日期": "action day",
    "交易日": "trading day", "合约代码": "symbol", "证券代码": "symbol", "股票代码": "symbol",
    "代码": "code", "交易所": "exchange", "日期": "date", "时间": "time", "毫秒": "millisec",
    "申": "", "买": "bid", "卖": "ask",
    "价格": "price", "价": "price", "数量": "size", "量": "size",
    **{numeral: str(number) for number, numeral in enumerate("一二三四五六七八九十", 1)},
}  # fmt: skip
_CHINESE_WORD = re.compile("|".join(_CHINESE))
_SHORT_NAMES = ("a", "b", "ap", "as", "bp", "bs", "av", "bv", "aq", "bq")
_NOISE = "(?:level|lvl|lv|l|best|top)?"
_SIDE = "|".join(spelling for spellings in SIDE_WORDS.values() for spelling in spellings)
_FIELD = "|".join(spelling for spellings in FIELD_WORDS.values() for spelling in spellings)
# As in BidOrderQty. A whole word must follow, since `bid_orders` is a count and no size.
_FILLER = "(?P<filler>(?:order|quote|limit|entry)(?=[a-z]{2}))?"
_ORDERS = (
    re.compile(f"{_NOISE}(?P<side>{_SIDE}){_NOISE}{_FILLER}(?P<field>{_FIELD})?{_NOISE}"),
    re.compile(f"{_NOISE}(?P<field>{_FIELD}){_NOISE}(?P<side>{_SIDE}){_NOISE}"),
)


class Slot(NamedTuple):
    """The place in a book that a column fills. A column with no number has no `level`."""

    side: int
    field: int
    level: int | None


class _Meaning(NamedTuple):
    prefix: str
    slot: Slot
    rank: int


def level_columns(names: Sequence[str], file: File, patterns: str | None) -> dict[Slot, str]:
    """The columns that hold a side's prices or sizes."""
    if patterns:
        return _by_patterns(names, file, patterns)
    groups: dict[str, dict[Slot, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if meaning := _meaning(name):
            groups[meaning.prefix][meaning.slot].append((meaning.rank, name))
    two_sided = [key for key, slots in groups.items() if len({slot.side for slot in slots}) == 2]
    whole = [key for key in two_sided if len({slot[:2] for slot in groups[key]}) >= 4]
    deep = [key for key in whole if any(slot.level is not None for slot in groups[key])]
    best = deep or whole or two_sided
    if len(best) > 1 and "" not in best:
        books = ", ".join(best[:4])
        raise file.error(f"it has a book for each of {books}; choose one with --level-columns")
    slots = groups["" if "" in best or not best else best[0]]
    return {slot: _only(sorted(rivals), file) for slot, rivals in slots.items()}


@lru_cache(4096)
def letters(name: str) -> str:
    """A column's name in English, without case and punctuation."""
    return re.sub(r"[\W_]", "", _english(name).lower())


def leaf(name: str) -> str:
    """The name of a nested field, without the objects around it."""
    return name.rpartition(".")[2]


def is_level_column(name: str) -> bool:
    return _meaning(name) is not None


def find(names: Iterable[str], patterns: Sequence[str]) -> str | None:
    """The name that fits the earliest pattern, as a whole or else by its part after a dot."""
    return _find(tuple(names), tuple(patterns))


@lru_cache(256)  # the files of one folder mostly have the same columns
def _find(names: tuple[str, ...], patterns: tuple[str, ...]) -> str | None:
    fits = [
        (rank, part, i, name)
        for i, name in enumerate(names)
        for part, word in enumerate(dict.fromkeys([letters(name), letters(leaf(name))]))
        if (rank := rank_among(word, patterns)) >= 0
    ]
    return min(fits)[-1] if fits else None


def rank_among(word: str, patterns: Sequence[str]) -> int:
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, word)), -1)


def named_columns(setting: str, sample: pa.Table, file: File, flag: str) -> list[str]:
    """The columns that a setting lists."""
    names = sample.column_names
    known = {name.lower(): name for name in names} | {name: name for name in names}
    wanted = [setting] if setting in known else [name.strip() for name in setting.split(",")]
    for name in wanted:
        if name not in known and name.lower() not in known:
            raise file.error(f"{flag} names `{name}`, and the columns are {listed(names)}")
    return [known.get(name) or known[name.lower()] for name in wanted]


def listed(names: Sequence[str]) -> str:
    more = " and more" if len(names) > 8 else ""
    return ", ".join(f"`{name[:30]}`" for name in names[:8]) + more


def _english(name: str) -> str:
    if name.isascii():
        return name
    if (first := name.partition("/")[0]).isascii() and first:  # as in "price/价格"
        return first
    return _CHINESE_WORD.sub(lambda word: f" {_CHINESE[word[0]]} ", name)


@lru_cache(2**15)
def _meaning(name: str) -> _Meaning | None:
    """The side, field and level that a column's name spells, after any prefix such as `spot_`."""
    without_unit = re.sub(r"(?<=\w) *\([a-zA-Z$€]+\)$", "", _english(name))
    words = re.findall(r"[^\W_]+", without_unit.lower())
    for skipped in range(len(words)):
        rest = " ".join(words[skipped:])
        bare = re.sub(r"[\d ]", "", rest)
        digits = [int(number) for number in re.findall(r"[0-9]{1,9}", rest)]
        match = next(filter(None, (order.fullmatch(bare) for order in _ORDERS)), None)
        # A letter or two mean a side only as a whole name, and only in their usual spellings.
        is_whole = not skipped or rest == leaf(name)
        if not match or (len(bare) < 3 and not (is_whole and (digits or bare in _SHORT_NAMES))):
            continue
        side, side_rank = _lookup(match["side"], SIDE_WORDS)
        field, field_rank = _lookup(match["field"], FIELD_WORDS) if match["field"] else (PRICE, 2)
        if len(digits) == 2 and not match["field"] and digits[1] in (PRICE, SIZE):
            field = digits.pop()  # as in bids[3][0]
        if len(digits) < 2:
            slot = Slot(side, field, digits[0] if digits else None)
            rank = 10 * side_rank + field_rank + 5 * bool(match.groupdict().get("filler"))
            return _Meaning("_".join(words[:skipped]), slot, rank)
    return None


def _lookup(word: str, spellings: Mapping[int, Sequence[str]]) -> tuple[int, int]:
    return next(
        (key, rank)
        for key, patterns in spellings.items()
        if (rank := rank_among(word, patterns)) >= 0
    )


def _only(rivals: list[tuple[int, str]], file: File) -> str:
    """The best-ranked of the columns that claim one slot. A tie is an error."""
    if len(rivals) > 1 and rivals[0][0] == rivals[1][0]:
        both = f"`{rivals[0][1]}` and `{rivals[1][1].strip()}`"
        raise file.error(f"{both} mean the same; choose with --level-columns")
    return rivals[0][1]


def _by_patterns(names: Sequence[str], file: File, patterns: str) -> dict[Slot, str]:
    slots: dict[Slot, str] = {}
    for place, pattern in enumerate(map(str.strip, patterns.split(","))):
        expression = re.escape(pattern).replace(r"\*", r"(\d+)", 1)
        # Case counts where it can, as Binance has `b` for a price and `B` for its size.
        exact = any(re.fullmatch(expression, name) for name in names)
        fits = re.compile(expression, re.NOFLAG if exact else re.IGNORECASE).fullmatch
        if not (matches := list(filter(None, map(fits, names)))):
            cause = f"no column fits `{pattern}` of --level-columns; they are {listed(names)}"
            raise file.error(cause)
        slots |= {
            Slot(place // 2, place % 2, int(match[1]) if match.groups() else None): match[0]
            for match in matches
        }
    return slots
