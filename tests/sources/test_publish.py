"""`publish` with a trade topic, on a real broker."""

import json
import signal
import subprocess

import pyarrow.parquet as pq
import pytest

from replay.market.trade_table import trades_to_arrow
from replay.wire.decoder import Decoder
from streamer.errors import StreamerError
from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka.publish import check_destination, publish
from tests.daemons import STREAMER, streamer, wait_for
from tests.markets import assert_store_is_whole, market, saved, stored
from tests.sources.binance import Binance, capture_lines
from tests.topics import CLIENTS, Topics


def with_trade_topic(brokers, partitions):
    topics = Topics(brokers, partitions)
    topics.create(topics.trades)
    return topics


def flags(topics):
    return ["--brokers", topics.brokers, "--topic", topics.name, "--trade-topic", topics.trades]


def settings(topics, **given):
    return KafkaSettings(
        brokers=topics.brokers, topic=topics.name, trade_topic=topics.trades, **given
    )


def rows_on(topics, topic):
    """Each row of the topic as its symbol, its partition and whether it is a trade."""
    found = []
    for message in topics.read(topic):
        rows = Decoder().decode([message.value()]).books
        for number, is_trade in zip(rows.symbol_id, rows.is_trade, strict=True):
            found.append((rows.symbols[number], message.partition(), bool(is_trade)))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("message_format", ["json", "arrow", "arrow-mixed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_symbol_has_the_same_partition_of_both_topics(client, message_format, brokers):
    rows = market(tuple("ABCDE"), 60, trades=True)
    topics = with_trade_topic(brokers, 3)
    given = settings(topics, client=client, format=message_format)
    counts = publish([rows[:1], rows[1:]], given, in_real_time=True)
    books = rows_on(topics, topics.name)
    trades = rows_on(topics, topics.trades)
    assert counts == (len(books), len(trades), 0) == (300, rows.is_trade.sum(), 0)
    places = {(symbol, partition) for symbol, partition, _ in books}
    assert len(places) == 5
    assert set(books) == {(*place, False) for place in places}
    assert set(trades) == {(*place, True) for place in places}


@pytest.mark.slow
def test_run_stores_all_that_publish_wrote_to_two_topics(brokers, daemons, tmp_path):
    rows = market(("A", "D"), 200, trades=True)
    topics = with_trade_topic(brokers, 2)
    files = [saved(rows[~rows.is_trade], tmp_path / "books.parquet"), tmp_path / "trades.parquet"]
    pq.write_table(trades_to_arrow(rows[rows.is_trade]), files[1])
    printed = streamer("publish", *files, *flags(topics)).stdout
    assert printed == f"published 400 books and {rows.is_trade.sum():,} trades\n"
    daemon = daemons.start(*topics.flags(), "--trade-topic", topics.trades, "--no-adapt")
    daemon.wait_for(lambda: topics.committed() + topics.committed(topics.trades) == len(rows))
    daemon.stop()
    assert len(stored(daemons.store, "trades")) == rows.is_trade.sum()
    assert_store_is_whole(daemons.store, rows)  # so each trade kept its place among the books


@pytest.mark.slow
def test_the_trades_of_an_exchange_go_to_the_trade_topic(brokers):
    topics = with_trade_topic(brokers, 2)
    with Binance(capture_lines(600)) as binance:
        exchange = ["--exchange", "binance", "--symbols", "ETH/USDT"]
        options = ["--exchange-options", json.dumps(binance.options())]
        wanted = sum(each["e"] == "trade" for each in binance.messages)
        with subprocess.Popen(
            [*STREAMER, "publish", *exchange, *options, *flags(topics)]
        ) as sender:
            try:
                wait_for(lambda: binance.is_subscribed() and binance.snapshots == 1, 60)
                binance.play(0)
                wait_for(lambda: len(topics.read(topics.trades)) == wanted)
                wait_for(lambda: topics.read(topics.name))
            finally:
                sender.send_signal(signal.SIGINT)
    assert sender.returncode == 0
    ((symbol, partition, is_trade),) = set(rows_on(topics, topics.name))
    assert not is_trade
    assert set(rows_on(topics, topics.trades)) == {(symbol, partition, True)}


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_topics_with_unequal_partitions_are_refused_before_anything_is_sent(client, brokers):
    topics = Topics(brokers, 2)
    topics.partitions = 3
    topics.create(topics.trades)
    with pytest.raises(StreamerError, match=f"{topics.name} has 2 and {topics.trades} has 3"):
        publish([market(events=20, trades=True)], settings(topics, client=client), False)
    assert topics.read(topics.name) == topics.read(topics.trades) == []


@pytest.mark.parametrize("trade_topic", ["a,b", "trades-*", "books", "no spaces"])
def test_the_trade_topic_is_one_other_topic(trade_topic):
    given = KafkaSettings(brokers="127.0.0.1:9092", topic="books", trade_topic=trade_topic)
    with pytest.raises(StreamerError, match="wrong setting trade_topic"):
        check_destination(given)
