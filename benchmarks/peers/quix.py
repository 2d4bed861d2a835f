"""Quix Streams with ONNX Runtime: `python quix.py BROKERS TOPIC OUTPUT MODEL`.

Its windows stay in a dict, which is much faster than Quix's own state store, though a restart loses them.
"""

import sys
import time
from collections import defaultdict
from itertools import chain

import numpy as np
import onnxruntime
from quixstreams import Application

brokers, topic, output, model = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
network = onnxruntime.InferenceSession(model, options)
windows = defaultdict(lambda: np.zeros((1, 10, 40), np.float32))
NAMES = ("down", "flat", "up")


def predict(event):
    window = windows[event["symbol"]]
    window[0, :9] = window[0, 1:]
    window[0, 9] = list(chain.from_iterable(event["asks"] + event["bids"]))
    down, flat, up = chances = network.run(None, {"x": window})[0][0].tolist()
    return {
        "symbol": event["symbol"], "ts": event["ts"], "bid": event["bids"][0][0], "ask": event["asks"][0][0],
        "p_down": down, "p_flat": flat, "p_up": up, "direction": NAMES[chances.index(max(chances))],
        "emitted_ts": time.time_ns(),
    }  # fmt: skip


app = Application(
    brokers,
    consumer_group=output,
    auto_offset_reset="earliest",
    consumer_extra_config={"fetch.queue.backoff.ms": 1},
    producer_extra_config={"linger.ms": 5},
    loglevel="ERROR",
)
app.dataframe(app.topic(topic)).apply(predict).to_topic(app.topic(output))
app.run()
