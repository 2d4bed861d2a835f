"""confluent-kafka with hand-batched ONNX Runtime.

Run it as `python hand_batched.py BROKERS TOPIC OUTPUT MODEL throughput|latency`. It is spared much
of the daemon's work: it computes no features, checks nothing, and keeps no journal.
"""

import gc
import struct
import sys
import time
from collections import defaultdict
from itertools import chain

import confluent_kafka as kafka
import numpy as np
import onnxruntime
import orjson
from numpy.lib.stride_tricks import sliding_window_view

NAMES = ("down", "flat", "up")
ONNX_BATCH = 128

brokers, topic, output, model, goal = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
network = onnxruntime.InferenceSession(model, options)
common = {"bootstrap.servers": brokers, "socket.nagle.disable": True}
reading = {"group.id": output, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10}
writing = {"linger.ms": 10 if goal == "throughput" else 0, "queue.buffering.max.messages": 0}
consumer = kafka.Consumer(common | reading)
producer = kafka.Producer(common | writing)
pack_levels = struct.Struct("40f").pack
recent = defaultdict(lambda: np.zeros((9, 40), np.float32))


def fetch():
    if goal == "throughput":
        return consumer.consume(1000, 0.05)
    first = consumer.poll(0.05)  # `consume` alone would wait for a full batch
    return [] if first is None else [first, *consumer.consume(1000, 0)]


def predict(symbol, packed):
    """(events, 3) probabilities."""
    rows = np.frombuffer(b"".join(packed), np.float32).reshape(-1, 40)
    books = np.concatenate([recent[symbol], rows])
    recent[symbol] = books[-9:]
    if len(rows) == 1:
        return network.run(None, {"x": books[:, None]})[0]
    windows = sliding_window_view(books, (10, 40))[:, 0].transpose(1, 0, 2)
    parts = [windows[:, at : at + ONNX_BATCH] for at in range(0, len(rows), ONNX_BATCH)]
    return np.concatenate([network.run(None, {"x": np.ascontiguousarray(x)})[0] for x in parts])


def serve(messages):
    """Each message is packed as soon as it is parsed, so that the next reuses its memory.

    A parsed book is 3 kB of Python objects. A whole poll of them would not fit the core's own
    cache, and the pipeline's speed would then depend on who else uses the shared one.
    """
    by_symbol = defaultdict(list)
    for message in messages:
        event = orjson.loads(message.value())
        asks, bids = event["asks"], event["bids"]
        packed = pack_levels(*chain(*asks, *bids))
        by_symbol[event["symbol"]].append((event["ts"], bids[0][0], asks[0][0], packed))
    for symbol, events in by_symbol.items():
        chances = predict(symbol, [event[3] for event in events])
        calls = chances.argmax(1).tolist()
        now = time.time_ns()
        for (ts, bid, ask, _), (down, flat, up), call in zip(
            events, chances.tolist(), calls, strict=True
        ):
            prediction = {
                "symbol": symbol,
                "ts": ts,
                "bid": bid,
                "ask": ask,
                "p_down": down,
                "p_flat": flat,
                "p_up": up,
                "direction": NAMES[call],
                "emitted_ts": now,
            }
            producer.produce(output, orjson.dumps(prediction), symbol)
    producer.poll(0)


gc.disable()  # parsed JSON holds no cycles, and looking for them took a fifth of the time
consumer.subscribe([topic])
while True:
    serve(fetch())
