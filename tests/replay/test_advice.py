"""A refusal advises a flag only where that helps, and following the advice gives the books."""

import re
from pathlib import Path

import pytest

import replay.files
from replay.errors import DataError
from tests.replay.recordings import summarised, tops

S = 1_710_421_200  # 2024-03-14 13:00 UTC
LEVELS = "bid,bid_size,ask,ask_size"
BOOK = ["9x1 / 10x2"]
OTHER_BOOK = "9,1,10,2"


def timed(heading, *times):
    return "\n".join([f"{heading},{LEVELS}", *(f"{time},{OTHER_BOOK}" for time in times)])


# A file, a part of its refusal, the advised setting, and the books that this gives.
HELPED = [
    (timed("time", "13:00:00"), "nothing gives their date", {"date": "2024-03-14"}, BOOK),
    (timed("date,time", "20240314,46800"), "no time since 1970", {"time_unit": "s"}, BOOK),
    (timed("date,time", "20240314,130000"), "since 1970", {"time_format": "%H%M%S"}, BOOK),
    (timed("time", "45365.541666667"), "or excel", {"time_unit": "excel"}, BOOK),
    (timed("time", "074/2024 13:00"), "not a date", {"time_format": "%j/%Y %H:%M"}, BOOK),
    (timed("time", "14 03 2024 13h00"), "not a time", {"time_format": "%d %m %Y %Hh%M"}, BOOK),
    (timed("time", "01/02/2024 13:00"), "the month first", {"time_format": "%d/%m/%Y"}, BOOK),
    (timed("row_id", S), "if `row_id` does", {"time_column": "row_id"}, BOOK),
    (timed("date", "2024-03-14"), "if a day has one book", {"time_column": "date"}, BOOK),
    (f'ts,{LEVELS}\n{S},"9,000",1,"10,000",2', "decimals or thousands", {"decimal": ","}, BOOK),
    (timed("ts,symbol", f"{S},螺").encode("gbk"), "not UTF-8", {"encoding": "gbk"}, BOOK),
    (timed("ts", S).encode("utf-16"), "UTF-16", {"encoding": "utf-16"}, BOOK),
    (f"时间,买价,买量,卖价,卖量\n{S},9,1,10,2".encode("gbk"), "header", {"encoding": "gbk"}, BOOK),
    (f"ts,w,x,y,z\n{S},9,1,10,2", "other names", {"level_columns": "y,z,w,x"}, BOOK),
    (f'ts,x,y\n{S},"[[9, 1]]","[[10, 2]]"', "other names", {"level_columns": "y,y,x,x"}, BOOK),
    (f"ts,bid,x,ask,y\n{S},9,1,10,2", "the ask size", {"level_columns": "ask,y,bid,x"}, BOOK),
    (
        f"ts,{LEVELS},bid_qty\n{S},9,1,10,2,7",
        "mean the same",
        {"level_columns": "ask,ask_size,bid,bid_size"},
        BOOK,
    ),
    (
        f"ts,x_bid,x_bid_sz,x_ask,x_ask_sz,y_bid,y_bid_sz,y_ask,y_ask_sz\n{S},9,1,10,2,5,5,6,6",
        "a book for each of x, y",
        {"level_columns": "x_ask,x_ask_sz,x_bid,x_bid_sz"},
        BOOK,
    ),
    (f"ts,side,price,size\n{S},bid,9,1\n{S},ask,10,2", "may be", {"layout": "snapshots"}, BOOK),
    (f"ts,type,price,qty\n{S},1,10,2\n{S},2,9,1", "may be", {"layout": "snapshots"}, BOOK),
    (f"ts,type,price,qty\n{S},0,9,1\n{S},1,10,2", "may be", {"layout": "updates"}, BOOK),
    (
        f"ts,{LEVELS}\n{S},9,1,10,2\n{S + 1},9,0,10,3",
        "its rows are diffs",
        {"layout": "updates"},
        ["9x1 / 10x2", "- / 10x3"],
    ),
    (
        f"ts,{LEVELS}\n{S},9,1,,\n{S + 1},,,10,2\n{S + 2},9,1,,",
        "sides that come and go",
        {"layout": "snapshots"},
        ["9x1 / -", "- / 10x2", "9x1 / -"],
    ),
    (
        f"ts,{LEVELS}\n{S},11,1,10,2\n{S + 1},11,1,10,2\n{S + 2},9,1,10,2",
        "are crossed",
        {"check_market": False},
        ["11x1 / 10x2"] * 2 + BOOK,
    ),
]
# A file that no flag can help, and a part of its refusal.
HOPELESS = [
    (f"ts,bid,ask\n{S},9,10", "no column holds the ask size"),
    (f"ts,open,high,low,close,volume\n{S},9,11,8,10,5", "found no bids and asks"),
    (f"ts,rate,index\n{S},0.01,9", "found no bids and asks"),
    (f"ts,type,price,qty\n{S},x,9,1\n{S},y,9,1\n{S},z,9,1", "found no bids and asks"),
    (f"{LEVELS}\n9,1,10,2", "no column holds the time"),
    (timed("ts", S, S, "noon"), "'noon', not a time"),
    (timed("ts", "1.71042E+12"), "a spreadsheet has rounded the times"),
    (f"ts,{LEVELS}" + f"\n{S},-2,1,-1,2" * 3, "prices must be above zero"),
    (f"TradeTime,TradePrice,TradeQty\n{S},9,1", "only trades"),
    (f"[[{S},9,1],[{S},9,1]]", "no column names"),
]


def refusal(tmp_path, content):
    path = tmp_path / "A.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError) as raised:
        summarised(path)
    return path, str(raised.value)


def flag(setting):
    return "--" + setting.replace("_", "-").replace("check", "no-check")


@pytest.mark.parametrize(("content", "cause", "options", "books"), HELPED, ids=range(len(HELPED)))
def test_following_the_advice_gives_the_books(tmp_path, content, cause, options, books):
    path, message = refusal(tmp_path, content)
    assert cause in message
    assert all(flag(setting) in message for setting in options)
    assert tops(summarised(path, **options)[0]) == books


@pytest.mark.parametrize(("content", "cause"), HOPELESS, ids=range(len(HOPELESS)))
def test_no_flag_is_advised_where_none_would_help(tmp_path, content, cause):
    _, message = refusal(tmp_path, content)
    assert cause in message
    assert " --" not in message


def test_every_flag_that_a_reader_advises_is_followed_here():
    source = "".join(path.read_text() for path in Path(replay.files.__file__).parent.rglob("*.py"))
    advised = set(re.findall(r"(?:set|with) (--[a-z-]+)", source))
    assert advised == {flag(setting) for _, _, options, _ in HELPED for setting in options}
