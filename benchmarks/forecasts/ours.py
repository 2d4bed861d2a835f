"""Our answer, from the real `streamer replay` with default settings."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adapters.recipe import DEFAULT_SPEC
from adapters.spec import CLASSES
from benchmarks.forecasts.task import Answer
from streamer.engine.records import move_fields
from streamer.store.store import Store


def replay(paths, *flags):
    """The predictions that a replay of the files stores, as one table."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        command = [sys.executable, "-m", "streamer", "replay", *paths, "--store", store, *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"the replay failed:\n{done.stderr[-2000:]}")
        columns = ["symbol", "ts", "seq", "direction", "model", *move_fields(DEFAULT_SPEC)]
        return pa.concat_tables(Store.existing(store).scan("predictions", columns=columns))


def answer_for(history, predictions):
    """The predictions of a history's symbol, each placed by its time and its order in that time."""
    own = predictions.filter(pc.equal(predictions["symbol"].cast(pa.string()), history.symbol))
    seq = own["seq"].to_numpy()
    ts_ns = own["ts"].cast(pa.int64()).to_numpy()
    # A replay that trains its own base starts counting after the events that the base took.
    events = seq - seq[-1] + np.searchsorted(history.ts_ns, ts_ns[-1], "right") - 1
    assert (history.ts_ns[events] == ts_ns).all(), "the replay served other events"
    answer = Answer.blank(len(history))
    answer.calls[events] = pc.index_in(own["direction"].cast(pa.string()), pa.array(CLASSES))
    for column, horizon in enumerate(DEFAULT_SPEC.horizons):
        answer.expected_bps[events, column] = own[horizon.field].to_numpy()
        answer.sigma_bps[events, column] = own[horizon.sigma_field].to_numpy()
    answer.is_adapted[events] = pc.starts_with(own["model"].cast(pa.string()), "adapter")
    return answer
