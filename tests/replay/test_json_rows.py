import json

import numpy as np
import pytest

from replay.wire.json_rows import Picked, encode_rows

NAMES = ["A", 'a "quoted" \\ name', "€\n", "x" * 40]


@pytest.mark.parametrize("seed", range(20))
def test_a_json_parser_reads_back_what_the_columns_hold(seed):
    random = np.random.default_rng(seed)
    rows = int(random.choice([1, 3, 17, 300, 2100]))
    sizes = 10.0 ** random.uniform(-9, random.uniform(-9, 9), rows)
    columns = {
        "name": Picked(NAMES, random.integers(len(NAMES), size=rows, dtype=np.int8)),
        "count": random.integers(-(2**63) + 1, 2**63, rows) >> random.integers(64),
        "price": random.choice(random.lognormal(0, 10, 5), rows),
        "move": (random.normal(size=rows) * sizes).astype(np.float32),
    }
    found = [json.loads(each) for each in encode_rows(columns | {"fixed": np.array([7])}, rows)]
    assert found == [
        {
            "name": NAMES[columns["name"].places[row]],
            "count": int(columns["count"][row]),
            "price": float(columns["price"][row]),
            "move": pytest.approx(float(columns["move"][row]), abs=6e-8, rel=1e-15),
            "fixed": 7,
        }
        for row in range(rows)
    ]


def test_a_number_is_the_same_alone_and_among_many():
    random = np.random.default_rng(0)
    column = (random.normal(size=3000) * 10.0 ** random.uniform(-9, 13, 3000)).astype(np.float32)
    alone = [encode_rows({"x": number}, 1)[0] for number in column[:, None]]
    together = encode_rows({"x": column}, len(column))
    assert list(map(json.loads, alone)) == list(map(json.loads, together))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_what_json_has_no_number_for_is_null(kind):
    column = np.array([np.nan, 0, np.inf, -0.5, np.nan, -np.inf], kind)
    found = [json.loads(each)["x"] for each in encode_rows({"x": column}, len(column))]
    assert found == [None, 0, None, -0.5, None, None]
    assert json.loads(encode_rows({"x": column[:1]}, 1)[0]) == {"x": None}
