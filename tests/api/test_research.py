import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.market.book_table import to_arrow
from replay.market.trade_table import trades_to_arrow
from streamer import load_model, predict
from streamer.engine import records
from streamer.settings import Settings
from streamer.sources.recording import Recording
from tests.engine.runs import base, run
from tests.local import local
from tests.markets import ORDER, engine, market, stored


def test_predict_gives_the_engines_predictions_of_books_and_trades():
    rows = market(trades=True)
    books = to_arrow(rows[~rows.is_trade])
    got = predict(base(), books, trades=trades_to_arrow(rows[rows.is_trade]))
    assert got.sort_by(ORDER) == records.predictions(run(engine(base()), rows)).sort_by(ORDER)
    assert predict(base(), books[:0]) == records.prediction_schema(base().spec).empty_table()


def padded_with_zeros(books):
    books.levels[:, 20:] = 0
    return to_arrow(books)


def in_milliseconds(books):
    return to_arrow(books).set_column(1, "ts", pa.array(books.ts_ns // 10**6))


def with_orders_at_one_price(books):
    books.levels[:, 4::2] = np.repeat(books.levels[:, None, 4:8:2], 9, axis=1).reshape(-1, 18)
    return to_arrow(books)


@pytest.mark.parametrize("form", [padded_with_zeros, in_milliseconds, with_orders_at_one_price])
def test_predict_gives_what_a_replay_of_the_same_table_stores(form, tmp_path):
    table = form(market(events=100))
    pq.write_table(table, tmp_path / "books.parquet")
    with local(tmp_path / "store", adapt=False) as replay:
        for books in Recording.of([tmp_path / "books.parquet"], Settings()).books():
            replay.serve(books)
    got = predict(load_model(), table).sort_by(ORDER)
    assert len(got) == 2 * 91
    assert got == stored(tmp_path / "store", "predictions")
