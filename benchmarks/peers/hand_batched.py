"""confluent-kafka with hand-batched ONNX Runtime.

Run it as `python hand_batched.py BROKERS TOPIC OUTPUT MODEL throughput|latency`. It is spared much
of the daemon's work: it computes no features, checks nothing, and keeps no journal.
"""

import gc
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
reading = {"group.id": output, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 1}
writing = {"linger.ms": 5 if goal == "throughput" else 0, "queue.buffering.max.messages": 0}
consumer = kafka.Consumer(common | reading)
producer = kafka.Producer(common | writing)
recent = defaultdict(lambda: np.zeros((9, 40), np.float32))


def fetch():
    if goal == "throughput":
        return consumer.consume(1000, 0.05)
    first = consumer.poll(0.05)  # `consume` alone would wait for a full batch
    return [] if first is None else [first, *consumer.consume(1000, 0)]


def predict(symbol, events):
    """(events, 3) probabilities."""
    levels = chain.from_iterable(event["asks"] + event["bids"] for event in events)
    rows = np.fromiter(chain.from_iterable(levels), np.float32, 40 * len(events)).reshape(-1, 40)
    books = np.concatenate([recent[symbol], rows])
    recent[symbol] = books[-9:]
    if len(events) == 1:
        return network.run(None, {"x": books[:, None]})[0]
    windows = sliding_window_view(books, (10, 40))[:, 0].transpose(1, 0, 2)
    parts = [windows[:, at : at + ONNX_BATCH] for at in range(0, len(events), ONNX_BATCH)]
    return np.concatenate([network.run(None, {"x": np.ascontiguousarray(x)})[0] for x in parts])


def serve(messages):
    by_symbol = defaultdict(list)
    for message in messages:
        event = orjson.loads(message.value())
        by_symbol[event["symbol"]].append(event)
    for symbol, events in by_symbol.items():
        chances = predict(symbol, events)
        calls = chances.argmax(1).tolist()
        now = time.time_ns()
        for event, (down, flat, up), call in zip(events, chances.tolist(), calls, strict=True):
            prediction = {
                "symbol": symbol,
                "ts": event["ts"],
                "bid": event["bids"][0][0],
                "ask": event["asks"][0][0],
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
