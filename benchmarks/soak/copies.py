"""Copies of a busy store, taken at random moments. Each must verify, and resume from Kafka whole.

Two replicas commit ten times a second, so files are being compacted all the time. Beside each
`streamer copy` goes a plain `cp -r`, which must either be whole too or refuse to open.
"""

import random
import shutil
import subprocess
import threading
import time
from functools import partial

from streamer import logs
from streamer.errors import StreamerError
from streamer.store.copying import copy_store
from streamer.store.snapshots import stored_symbols
from streamer.store.store import Store
from streamer.store.verifying import verify
from tests.broker import Broker
from tests.daemons import Daemons, wait_for
from tests.markets import assert_store_is_whole, market, random_model
from tests.topics import Topics

COPIES = 50
SYMBOLS = ("A", "B", "C", "D", "E", "F")
EVENTS = 10_000  # of each symbol
FEED_SECONDS = 1.5  # for each copy


def run(folder, copies=COPIES):
    logs.configure(quiet=True)
    rows = market(SYMBOLS, EVENTS, trades=True)
    with Broker(folder) as broker:
        topics = Topics(broker.address, 4)
        base = folder / "base.safetensors"
        base.write_bytes(random_model().to_bytes())  # untrained, so that adapters win
        flags = [*topics.flags(commit_seconds=0.1), "--base", base]
        with Daemons(folder) as daemons:
            replicas = [daemons.start(*flags) for _ in range(2)]
            for replica in replicas:
                replica.ready()
            for number in range(copies):
                part = rows[number * len(rows) // copies : (number + 1) * len(rows) // copies]
                feeder = threading.Thread(target=feed, args=(topics, part))
                feeder.start()
                time.sleep(random.uniform(0, FEED_SECONDS / 2))
                copy_store(Store.existing(daemons.store), folder / f"copy-{number}/store", False)
                plain = ["cp", "-r", daemons.store, folder / f"plain-{number}"]
                subprocess.run(plain, stderr=subprocess.DEVNULL)  # files vanish under it
                feeder.join()
            wait_for(lambda: topics.committed() == topics.sent)
            for replica in replicas:
                replica.stop()
        swaps = Store.existing(daemons.store).requests.verdicts(skip=["kept", "skipped"])
        held = [resume(folder / f"copy-{number}", flags, rows) for number in range(copies)]
    print(f"{copies} copies with {min(held):,} to {max(held):,} events, among {len(swaps)} swaps:")
    print(f"each verified, and resumed to {len(rows):,} books and trades, each stored once")
    refused = sum(is_refused(folder / f"plain-{number}") for number in range(copies))
    print(f"of {copies} taken by cp -r, {refused} refused to open and the others verified")


def feed(topics, rows):
    for start in range(0, len(rows), 50):
        topics.send(rows[start : start + 50])
        time.sleep(FEED_SECONDS * 50 / len(rows))


def resume(folder, flags, rows):
    """Serve the rest of the topic from a copy, and give the number of events that it had."""
    store = verified(folder / "store")
    held = sum(store.count_rows("journal").values())

    def has_all():
        files = [file for each in store.manifests() for file in each.files.values()]
        return sum(file.rows for file in files if file.table in ("journal", "trades")) >= len(rows)

    with Daemons(folder) as daemons:
        daemon = daemons.start(*flags, "--no-adapt").ready()
        daemon.wait_for(has_all, 300)
        daemon.stop()
    assert_store_is_whole(verified(folder / "store").folder, rows)
    shutil.rmtree(folder)
    return held


def is_refused(path):
    try:
        with Store.serving(path, alone=True):
            pass
    except StreamerError:
        return True
    verified(path)
    return False


def verified(path):
    store = Store.existing(path)
    problems = verify(store, partial(stored_symbols, store)).problems
    assert not problems, problems
    return store
