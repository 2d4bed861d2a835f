"""Lining up the rows of one table with those of another."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from streamer.evaluation.rows import RowStream, in_pieces

SCHEMA = pa.schema({"seq": pa.int64()})
SEQS = st.sets(st.integers(0, 40)).map(sorted)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(SEQS, SEQS, st.integers(1, 9), st.integers(1, 9))
def test_each_key_gets_its_row_or_a_null_however_both_are_cut(stored, wanted, piece_rows, step):
    whole = pa.table({"seq": stored}, SCHEMA)
    stream = RowStream(in_pieces([whole[:3], whole[3:]], piece_rows), SCHEMA, "seq")
    found = []
    for start, end in pairwise([*range(0, len(wanted), step), len(wanted)]):
        found += stream.at(np.array(wanted[start:end]))["seq"].to_pylist()
    assert found == [seq if seq in stored else None for seq in wanted]


def test_rows_before_the_first_key_are_not_held():
    """The journal outlives the predictions where adaptation needs it."""
    held_bytes = []

    def pieces():
        for start in range(0, 10**6, 10**4):
            held_bytes.append(pa.total_allocated_bytes())
            yield pa.table(
                {"seq": pa.array(np.arange(10**4, dtype=np.int32) + start).cast("int64")}
            )

    assert RowStream(pieces(), SCHEMA, "seq").at(np.array([999_999]))["seq"].to_pylist() == [
        999_999
    ]
    assert max(held_bytes) - held_bytes[0] < 3 * 8 * 10**4
