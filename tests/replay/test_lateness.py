"""Where a file has a time of receipt, reading it says how late the feed was."""

import json

import pytest

from replay.files.inputs import read

FIRST_MS = 1_700_000_000_000
TIMES_MS = range(FIRST_MS, FIRST_MS + 2_000, 100)


def table(late_ms):
    rows = [f"{ms},{(ms + late_ms) * 10**6},100.1,{ms % 7 + 1},100,5" for ms in TIMES_MS]
    return ["exchange_time,local_time,ask_px_1,ask_sz_1,bid_px_1,bid_sz_1", *rows]


def tardis_changes(late_ms):
    rows = [
        f"deribit,A,{ms}000,{ms + late_ms}000,{str(ms == FIRST_MS).lower()},{side},{ms % 7 + 1}"
        for ms in TIMES_MS
        for side in ("ask,100.1", "bid,100")
    ]
    return ["exchange,symbol,timestamp,local_timestamp,is_snapshot,side,price,amount", *rows]


def capture(late_ms):
    quote = {"e": "bookTicker", "s": "A", "b": "100", "B": "5", "a": "100.1", "A": "5"}
    return [f"{ms + late_ms} {json.dumps(quote | {'u': ms, 'E': ms})}" for ms in TIMES_MS]


def notes_on_receipt(path, lines):
    path.write_text("\n".join(lines) + "\n")
    notes = []
    assert sum(map(len, read([path], say=notes.append)))
    return [note for note in notes if "received" in note]


@pytest.mark.parametrize(
    ("lines", "name"), [(table, "A.csv"), (tardis_changes, "A.csv"), (capture, "A.txt")]
)
def test_the_median_lateness_is_noted_once(tmp_path, lines, name):
    (late,) = notes_on_receipt(tmp_path / name, lines(390))
    assert "a median of 390.0 ms after their time; add that to the --delay-ms" in late
    (early,) = notes_on_receipt(tmp_path / name, lines(-1_200))
    assert "1,200.0 ms before their time, so the two clocks disagree" in early


def test_a_time_of_receipt_that_cannot_be_read_refuses_nothing(tmp_path):
    lines = table(390)
    lines[5] = f"{TIMES_MS[4]},,100.1,1,100,5"
    assert notes_on_receipt(tmp_path / "A.csv", lines) == []
