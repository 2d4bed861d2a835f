from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.market.book_table import to_arrow
from replay.market.trade_table import trades_to_arrow
from streamer import joined_outcomes, load_model, predict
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


def one_symbol():
    rows = market(trades=True)
    rows = rows[rows.symbol_id == 0]
    return to_arrow(rows[~rows.is_trade]), trades_to_arrow(rows[rows.is_trade])


@pytest.mark.parametrize("nameless", [["trades"], ["books", "trades"]])
def test_trades_are_taken_as_trades_under_a_users_own_headings(nameless):
    books, trades = one_symbol()
    wanted = predict(base(), books, trades=trades).drop_columns("symbol")
    trades = trades.drop_columns("symbol").rename_columns({"ts": "time", "size": "qty"})
    if "books" in nameless:
        books = books.drop_columns("symbol")
    assert predict(base(), books, trades=trades).drop_columns("symbol") == wanted


def test_predict_warns_of_trades_that_belong_to_no_book():
    books, trades = one_symbol()
    trades = trades.set_column(0, "symbol", pa.array(["OTHER"] * len(trades)))
    with pytest.warns(UserWarning, match="trades but no books of OTHER"):
        predict(base(), books, trades=trades)


def test_predict_says_why_books_that_are_no_market_get_no_predictions():
    books = market(events=100)
    books.levels[:, 2] *= 2
    with pytest.warns(UserWarning, match="100% of the books are crossed"):
        assert not predict(base(), to_arrow(books))


def test_predict_names_an_argument_that_is_of_the_wrong_kind():
    books, trades = one_symbol()
    with pytest.raises(TypeError, match="give trades as trades="):
        predict(base(), books, trades)
    with pytest.raises(TypeError, match="books must be a table, not a path"):
        predict(base(), "books.parquet")


def test_joined_outcomes_takes_a_time_in_any_usual_form(tmp_path):
    books = market(events=100)
    seconds = int(datetime(2024, 3, 14, tzinfo=UTC).timestamp())
    books.ts_ns += seconds * 10**9 - np.sort(books.ts_ns)[-30]
    with local(tmp_path, adapt=False) as replay:
        replay.serve(books)
    times = [datetime(2024, 3, 14), date(2024, 3, 14), np.datetime64("2024-03-14"), "2024-03-14"]
    times += ["2024-03-13T20:00-04:00", seconds, float(seconds), np.int64(seconds * 10**9)]
    for time in times:
        assert len(joined_outcomes(tmp_path, start=time)) == 30
        assert len(joined_outcomes(tmp_path, end=time)) == 2 * 91 - 30
    with pytest.raises(ValueError, match="start cannot be 'noon'"):
        joined_outcomes(tmp_path, start="noon")
