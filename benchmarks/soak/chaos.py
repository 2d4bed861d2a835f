"""Three replicas on one folder, under kills, freezes, departures and broker restarts.

Both clients take part, and models are swapped. So that faults can come fast, the timers are short.
"""

import random
import signal
import threading
import time
from collections import Counter

from tests.broker import Broker
from tests.daemons import Daemons, streamer, wait_for
from tests.markets import assert_store_is_whole, market
from tests.topics import Topics

EVENTS = 1_200_000
FAULTS = {"kill": 100, "broker restart": 10, "freeze": 10, "departure": 10}
SYMBOLS = 12
PARTITIONS = 6
TRAINING_SECONDS = 90  # at most; a rebalance is often still under way, and ends a training
CLIENTS = ("kafka-python", "librdkafka", "librdkafka")


class Chaos:
    def __init__(self, broker, daemons):
        self.broker = broker
        self.daemons = daemons
        self.topics = Topics(broker.address, PARTITIONS, codec="zstd")
        self.random = random.Random(0)
        self.replicas = [self.start(client) for client in CLIENTS]

    def start(self, client):
        return self.daemons.start(*self.topics.flags(client, commit_seconds=0.5, session_ms=1500))

    def strike(self, fault):
        """One replica is spared most faults, so that its trainer gets to finish."""
        number = self.random.choices(range(3), (9, 9, 2))[0]
        replica = self.replicas[number].ready()
        time.sleep(self.random.uniform(0, 1.5))
        if fault == "broker restart":
            self.broker.stop(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
            self.broker.start()
        elif fault == "freeze":
            with replica.frozen():
                time.sleep(3)
        else:
            replica.kill() if fault == "kill" else replica.stop()
            self.replicas[number] = self.start(CLIENTS[number])

    def let_train(self):
        """Faults come too fast for a trainer, so now and then they wait for an adapter."""
        models = self.daemons.store / "models"
        known = set(models.iterdir())
        deadline = time.monotonic() + TRAINING_SECONDS
        while set(models.iterdir()) <= known and time.monotonic() < deadline:
            time.sleep(0.05)

    def feed(self, books, seconds):
        for start in range(0, len(books), 500):
            send = self.topics.send if start % 2000 else self.topics.send_arrow
            send(books[start : start + 500])
            time.sleep(seconds * 500 / len(books))


def run(folder):
    books = market([f"S{number}" for number in range(SYMBOLS)], EVENTS // SYMBOLS)
    faults = list(Counter(FAULTS).elements())
    with Broker(folder) as broker, Daemons(folder) as daemons:
        chaos = Chaos(broker, daemons)
        chaos.random.shuffle(faults)
        for number, fault in enumerate(faults):
            start, end = (each * len(books) // len(faults) for each in (number, number + 1))
            feeder = threading.Thread(target=chaos.feed, args=(books[start:end], 1.5))
            feeder.start()
            if number % 10 == 9:
                chaos.let_train()
            chaos.strike(fault)
            feeder.join()
        wait_for(lambda: chaos.topics.committed() == chaos.topics.sent, 600)
        for replica in chaos.replicas:
            replica.ready().stop()
        streamer("verify", daemons.store)
        print(", ".join(f"{count} {fault}s" for fault, count in FAULTS.items()))
        check_outcome(daemons, chaos.topics, books)


def check_outcome(daemons, topics, rows):
    """The store and the output topic must be those of an unbroken run with the same models."""
    assert not [each.log for each in daemons.started if "Traceback" in each.output()]
    assert not list(daemons.store.glob("rejects/**/*.parquet"))
    predictions = assert_store_is_whole(daemons.store, rows)
    repeats, unlike = topics.assert_output_has(predictions)
    swaps = len(predictions.group_by(["symbol", "model"]).aggregate([])) - len(rows.symbols)
    claims = sum(each.output().count('"claimed"') for each in daemons.started)
    trades = rows.is_trade.sum()
    print(f"{claims} claims and {swaps} swaps")
    print(f"{len(rows) - trades:,} books and {trades:,} trades, each stored once")
    print(f"{len(predictions):,} predictions, equal to an unbroken run's and all on the topic")
    print(f"{repeats:,} repeats there, of which {unlike:,} name another model")
    assert swaps, "no adapter was served"
