"""confluent-kafka with hand-batched ONNX Runtime: `python hand_batched.py BROKERS TOPIC OUTPUT MODEL`.

Like the Quix peer it is spared much of the work: it computes no features, checks nothing, and keeps no journal.
"""

import sys
import time
from collections import defaultdict
from itertools import chain

import confluent_kafka as kafka
import numpy as np
import onnxruntime
import orjson
from numpy.lib.stride_tricks import sliding_window_view

brokers, topic, output, model = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
network = onnxruntime.InferenceSession(model, options)
tuned = {"auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 1}
consumer = kafka.Consumer({"bootstrap.servers": brokers, "group.id": output, **tuned})
producer = kafka.Producer(
    {"bootstrap.servers": brokers, "linger.ms": 5, "queue.buffering.max.messages": 0}
)
consumer.subscribe([topic])
recent = defaultdict(lambda: np.zeros((9, 40), np.float32))
NAMES, ONNX_BATCH = ("down", "flat", "up"), 128

while True:
    by_symbol = defaultdict(list)
    for message in consumer.consume(1000, 0.05):
        event = orjson.loads(message.value())
        by_symbol[event["symbol"]].append(event)
    for symbol, events in by_symbol.items():
        levels = chain.from_iterable(event["asks"] + event["bids"] for event in events)
        rows = np.fromiter(chain.from_iterable(levels), np.float32, 40 * len(events)).reshape(
            -1, 40
        )
        tape = np.concatenate([recent[symbol], rows])
        recent[symbol], windows = (
            tape[-9:],
            sliding_window_view(tape, (10, 40))[:, 0].transpose(1, 0, 2),
        )
        parts = [
            np.ascontiguousarray(windows[:, at : at + ONNX_BATCH])
            for at in range(0, len(events), ONNX_BATCH)
        ]
        chances, now = (
            np.concatenate([network.run(None, {"x": part})[0] for part in parts]),
            time.time_ns(),
        )
        for event, (down, flat, up), call in zip(
            events, chances.tolist(), chances.argmax(1).tolist(), strict=True
        ):
            prediction = {
                "symbol": symbol, "ts": event["ts"], "bid": event["bids"][0][0], "ask": event["asks"][0][0],
                "p_down": down, "p_flat": flat, "p_up": up, "direction": NAMES[call], "emitted_ts": now,
            }  # fmt: skip
            producer.produce(output, orjson.dumps(prediction), symbol)
    producer.poll(0)
