"""Three replicas, on both clients, under kills, freezes, departures and broker restarts, while models are swapped."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

from adapters.errors import ModelError
from streamer.store.store import read_model
from tests.broker import Broker, Cluster
from tests.daemons import Daemons, wait_for
from tests.markets import assert_store_is_whole, market
from tests.topics import Topics

SYMBOLS, PARTITIONS = 12, 6
CLIENTS = ("kafka-python", "librdkafka", "librdkafka")


class Chaos:
    def __init__(self, broker, daemons):
        self.broker, self.daemons, self.topics = (
            broker,
            daemons,
            Topics(broker.address, PARTITIONS, codec="zstd"),
        )
        self.random, self.models, self.over = random.Random(0), {}, False
        self.replicas = [self.start(client) for client in CLIENTS]

    def start(self, client):
        return self.daemons.start(*self.topics.flags(client, commit_seconds=0.5, session_ms=1500))

    def keep_models(self):
        """Old adapters are pruned, and the check needs them all."""
        while not self.over:
            for path in self.daemons.store.glob("models/[!.]*"):
                with suppress(ModelError):
                    self.models[path.stem] = self.models.get(path.stem) or read_model(path)
            time.sleep(0.2)

    def strike(self, fault):
        """One replica is spared most faults, so that its trainer gets to finish."""
        number = self.random.choices(range(3), (9, 9, 2))[0]
        replica = self.replicas[number].ready()
        time.sleep(self.random.uniform(0, 1.5))
        if fault == "broker restart":
            self.broker.stop(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
            self.broker.start()
        elif fault == "broker freeze":
            with self.broker.frozen():
                time.sleep(12)
        elif fault == "freeze":
            replica.process.send_signal(signal.SIGSTOP)
            time.sleep(3)
            replica.process.send_signal(signal.SIGCONT)
        else:
            replica.kill() if fault == "kill" else replica.stop()
            self.replicas[number] = self.start(CLIENTS[number])

    def let_train(self):
        """Faults come too fast for a trainer to finish. So now and then they wait for an adapter."""
        known, deadline = len(self.models), time.monotonic() + 15
        while len(self.models) == known and time.monotonic() < deadline:
            time.sleep(0.05)

    def feed(self, books, seconds):
        for start in range(0, len(books), 500):
            send = self.topics.send if start % 2000 else self.topics.send_arrow
            send(books[start : start + 500])
            time.sleep(seconds * 500 / len(books))


def one_broker(folder):
    run(
        folder,
        Broker(folder),
        1_200_000,
        {"kill": 100, "broker restart": 10, "freeze": 10, "departure": 10},
    )


def three_brokers(folder):
    run(
        folder,
        Cluster(folder),
        240_000,
        {"kill": 6, "broker restart": 12, "broker freeze": 6, "departure": 6},
    )


def run(folder, kafka, events, counts):
    books = market([f"S{number}" for number in range(SYMBOLS)], events // SYMBOLS)
    faults = list(Counter(counts).elements())
    with kafka as broker, Daemons(folder) as daemons:
        chaos = Chaos(broker, daemons)
        chaos.random.shuffle(faults)
        threading.Thread(target=chaos.keep_models, daemon=True).start()
        for number, fault in enumerate(faults):
            part = books[
                number * len(books) // len(faults) : (number + 1) * len(books) // len(faults)
            ]
            feeder = threading.Thread(target=chaos.feed, args=(part, 1.5))
            feeder.start()
            if number % 10 == 9:
                chaos.let_train()
            chaos.strike(fault)
            feeder.join()
        wait_for(lambda: chaos.topics.committed() == chaos.topics.sent, 600)
        for replica in chaos.replicas:
            replica.ready().stop()
        time.sleep(0.5)
        chaos.over = True
        assert not [each.log for each in daemons.started if "Traceback" in each.output()]
        assert not (daemons.store / "rejects").exists()
        predictions = assert_store_is_whole(daemons.store, books, chaos.models.__getitem__)
        repeats, unlike = chaos.topics.assert_output_has(predictions)
    swaps = len(predictions.group_by(["symbol", "model"]).aggregate([])) - SYMBOLS
    claims = sum(each.output().count('"claimed"') for each in daemons.started)
    assert swaps, "no adapter was served"
    print(
        f"{', '.join(f'{count} {fault}s' for fault, count in counts.items())}; {claims} claims, {swaps} swaps"
    )
    print(
        f"{len(books):,} events once each in the journal; {len(predictions):,} predictions equal to an unbroken run's"
    )
    print(
        f"all of them on the output topic, with {repeats:,} repeats, of which {unlike:,} name another model"
    )
