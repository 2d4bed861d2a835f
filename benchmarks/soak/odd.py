"""Malformed and odd messages among sound ones, through Kafka."""

import json
import random
from collections import Counter

import pyarrow.compute as pc

from benchmarks.workload import benchmark_broker
from replay.market.book_table import to_arrow
from replay.wire.encoder import encode_arrow, encode_json
from streamer import load_model, predict
from tests.daemons import Daemons
from tests.markets import PROBABILITIES, assert_same_predictions, market, stored
from tests.topics import Topics

MESSAGES = 100_000
VALUES = (
    None, True, "", "x", "1e5", "NaN", "../x", "Ä€", "\0", "s" * 200, -1, 0, 1.5, 1e308, 1e-320,
    2**63, 10**30, [], {}, [[]], [[1]], [[1, 2, 3]], [["1", "2"]], [[-1, 1]], [[1, -1]],
    [[1e9, 1]], [[1e-9, 1e29]], [[None, None]], [[1, 1]] * 300, "2024-01-02T10:00:00Z",
    "2200-01-01", 1_704_200_000, 1_704_200_000_123, float("nan"), float("inf"), "snapshot",
    "update", "trade",
)  # fmt: skip


def odd_message(chance, sound, batch):
    if chance.random() < 0.5:
        event = json.loads(sound)
        for name in chance.sample(
            [*event, "type", "sequence", "recorded_ts", "book", "delta"], chance.randint(1, 2)
        ):
            if chance.random() < 0.2:
                event.pop(name, None)
            else:
                event[name] = chance.choice(VALUES)
        return json.dumps(event).encode()
    content = bytearray(batch if chance.random() < 0.2 else sound)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(content) + 1)
        content[at : at + chance.choice([0, 1, 1, 8, 10**6])] = chance.choice(
            [b"", b"[" * 50, b"9", b"-", chance.randbytes(1)]
        )
    return bytes(content) or None


def run(folder):
    chance = random.Random(0)
    sound = market(("sound-feed",), MESSAGES // 10)
    source = market(("Z",), MESSAGES, seed=1)
    batches = [encode_arrow(source[row : row + 1]) for row in range(0, MESSAGES, 100)]
    messages = [
        odd_message(chance, each, batches[row // 100])
        for row, each in enumerate(encode_json(source))
    ]
    for place, message in enumerate(encode_json(sound)):
        messages.insert(11 * place, message)
    with benchmark_broker() as brokers, Daemons(folder) as daemons:
        topics = Topics(brokers)
        daemon = daemons.start(*topics.flags("librdkafka"), "--no-adapt")
        topics.send_raw(messages)
        daemon.wait_for(lambda: topics.committed() == len(messages), 600)
        counts = Counter(daemon.get("/v1/status")["partitions"][0]["counts"])
        symbols = daemon.symbols()
        daemon.stop()
    journal, rejects, predictions = (
        stored(daemons.store, kind) for kind in ("journal", "rejects", "predictions")
    )
    dropped = Counter({name: counts[name] for name in ("repeat", "already_stored")})
    # A symbol's first book after a pause is held until the next confirms its time.
    held = len(messages) - len(journal) - len(rejects) - dropped.total()
    assert 0 <= held <= len(symbols)
    reasons = Counter(rejects["reason"].to_pylist())
    assert reasons == counts - dropped - Counter(served=counts["served"])
    for offset, value in zip(
        rejects["offset"].to_pylist(), rejects["value"].to_pylist(), strict=True
    ):
        assert value == messages[offset] or messages[offset].startswith(b"\xff\xff\xff\xff")
    assert all(pc.all(pc.is_finite(predictions[name])).as_py() for name in PROBABILITIES)
    assert_same_predictions(
        predictions.filter(pc.field("symbol") == "sound-feed"),
        predict(load_model(), to_arrow(sound)),
    )
    print(f"{MESSAGES:,} odd messages among {len(sound):,} sound ones, which are unharmed")
    print(f"{len(journal) - len(sound):,} served, {dropped.total():,} repeats, {held} held")
    print(f"{len(rejects):,} rejected and kept")
