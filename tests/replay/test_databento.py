"""What Databento's records say beside their levels."""

from tests.replay.recordings import names, summarised, table_of, write_table

NS = 1_710_421_200 * 10**9
HEADER = (
    "ts_recv ts_event rtype publisher_id action side price size flags symbol "
    "bid_px_00 bid_sz_00 ask_px_00 ask_sz_00"
)


def test_a_consolidated_book_is_not_split_by_the_venue_of_each_trade(tmp_path):
    records = [("A", 30), ("T", 22), ("A", 30), ("T", 26)]
    rows = [
        (NS + i, NS, 177, venue, action, "B", 10.5, 2, 128, "A", 9.5, 1 + i, 10.5, 1, 20, 21)
        for i, (action, venue) in enumerate(records)
    ]
    path = write_table(tmp_path / "cmbp.csv", table_of(rows, f"{HEADER} bid_pb_00 ask_pb_00"))
    assert names(summarised(path)[0]) == ["A"] * 6


def test_records_after_a_gap_in_the_vendors_feed_are_counted(tmp_path):
    rows = [
        (NS + i, NS, 1, 1, "A", "B", 9.5, 2, flags, "A", 9.5, 1 + i, 10.5, 1)
        for i, flags in enumerate([128, 132, 4, 128])
    ]
    _, notes = summarised(write_table(tmp_path / "mbp.csv", table_of(rows, HEADER)))
    assert sum("flags 2 records as F_MAYBE_BAD_BOOK" in note for note in notes) == 1
