import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from msgspec import structs

from adapters import scores
from adapters.errors import ModelError
from adapters.history import History
from adapters.labels import labels_of
from adapters.model import Model, Span
from adapters.serving.scoreboard import CALL, SCORED, confusion_by_slot
from adapters.spec import FLAT
from adapters.training import predict as by_torch
from replay.market.book_table import to_arrow
from replay.market.books import concat
from streamer import load_model, predict
from streamer.daemon.buffer import joined
from streamer.engine import records as tables
from tests.markets import ORDER, cut, engine, made_up_adapter, market


def run(batches, whole=None):
    whole = whole or engine()
    return joined(
        [step for books in batches if len((step := whole.process(books)[0]).marks)]
    ), whole


def table(batches, adapted="B"):
    whole = engine()
    whole.swap(adapted, made_up_adapter(whole.base, adapted))
    step, _ = run(batches, whole)
    return tables.predictions(step, whole.model_ids()).sort_by(ORDER), tables.outcomes(
        step, 10
    ).sort_by(ORDER)


@pytest.mark.parametrize("most", [1, 7, 300])
def test_batching_changes_no_bit(most):
    books = market(("A", "B", "C"), 400)
    books.ts_ns[700:] += 10**13
    assert table(cut(books, most, most)) == table([books])


def test_later_events_change_no_earlier_prediction():
    books, other = market(seed=1), market(seed=2)
    before = pa.scalar(int(books.ts_ns[590]), tables.TIME)
    one, two = table([books])[0], table([concat([books[:600], other[600:]])])[0]
    assert one.filter(pa.compute.field("ts") <= before) == two.filter(
        pa.compute.field("ts") <= before
    )
    assert one != two


def test_predictions_and_scores_are_the_trainers():
    books, base = market(("A",), 3000), load_model()
    books.ts_ns[1000:] += 10**13
    history = History("A", books.ts_ns, np.isin(np.arange(3000), (0, 1000)), books.levels)
    wanted, labels = by_torch(base, history), labels_of(history, base.spec.label)
    step, whole = run(cut(books, 0))
    full = ~np.isnan(wanted[:, 0])
    assert full.sum() == 3000 - 18 and ((step.marks[:, CALL] >= 0) == full).all()
    np.testing.assert_allclose(step.probabilities[full], wanted[full], atol=1e-5)
    naive = np.where(full, np.where(np.roll(labels, 10) < 0, FLAT, np.roll(labels, 10)), -1)
    calls = scores.calls(np.where(full[:, None], step.probabilities, np.nan), base.weights["call"])
    confusion = [scores.confusion(labels, call).tolist() for call in (calls, calls, naive)]
    assert confusion_by_slot(step.events.symbol_id, step.marks, 1)[0].tolist() == confusion
    assert whole.slots["tally"][0, :27].reshape(3, 3, 3).tolist() == confusion


def scored_seqs(whole, books):
    step, _ = run([books], whole)
    return (step.events.seq - 10)[step.marks[:, SCORED] > 0].tolist()


def test_nothing_that_a_model_trained_on_or_that_is_excluded_is_scored():
    books, packaged = market(("A",), 200), load_model()
    span = Span("A", int(books.ts_ns[50]), int(books.ts_ns[99]))
    base = Model(structs.replace(packaged.card, trained_on=(span,)), packaged.weights)
    assert scored_seqs(engine(base), books) == [*range(9, 50), *range(100, 190)]
    restamped = replace(books, ts_ns=books.ts_ns + 10**16, recorded_ns=books.ts_ns)
    assert scored_seqs(engine(base), restamped) == [*range(9, 50), *range(100, 190)]
    adapted, excluding = engine(), engine()
    adapted.swap("A", made_up_adapter(packaged, "A", last_ns=span.last_ns))
    assert scored_seqs(adapted, books) == [*range(100, 190)]
    excluding.excluded = [span, Span("B", 0, 2**62)]
    assert scored_seqs(excluding, books) == [*range(9, 50), *range(100, 190)]


def test_an_adapter_of_another_base_is_never_merged():
    packaged = load_model()
    other = Model(structs.replace(packaged.card, events=1), packaged.weights)
    with pytest.raises(ModelError, match="was trained on"):
        engine(other).swap("A", made_up_adapter(packaged, "A"))


def test_predict_gives_the_engines_predictions_of_a_table():
    books = market()
    step, whole = run([books])
    assert predict(load_model(), to_arrow(books)) == tables.predictions(step, whole.model_ids())
    assert len(predict(load_model(), to_arrow(books)[:0])) == 0


def test_serving_neither_imports_torch_nor_compiles_after_the_warm_up():
    script = """
import gc, sys
import numba.core.dispatcher
import streamer.launch, streamer.web.api
from replay.wire.decoder import Decoder, encode_arrow, encode_json
from streamer.daemon.buffer import Buffer
from streamer.daemon.warmup import warm_up
from tests.markets import engine, made_up_adapter, market

def compiled():
    return sum(len(each.signatures) for each in gc.get_objects() if type(each).__name__ == "CPUDispatcher")

books, whole, buffer = market(), engine(), Buffer()
books.levels[50, 1], books.levels[60:70, 20:] = -1, float("nan")
messages = [*encode_json(books[:500]), b"{", encode_arrow(books[500:])]
warm_up(whole.base)
before = compiled()
whole.swap("A", made_up_adapter(whole.base, "A"))
for batch in (messages[:1], messages[1:300], messages[300:]):
    buffer.add(whole.process(Decoder().decode(batch).books)[0])
buffer.tables(whole.slots.names, whole.model_ids(), 10)
assert buffer.events == 999 and compiled() == before and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
