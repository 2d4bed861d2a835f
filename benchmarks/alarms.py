"""How soon drift is noticed, and how often it or a bad adapter is reported where there is none."""

import tempfile
from pathlib import Path

import numpy as np

from replay.simulator import simulate
from streamer import logs
from streamer.evaluation.daily import score_rows
from streamer.store.store import Store
from tests.daemons import streamer
from tests.local import local
from tests.shared_data import DATA

DAY_EVENTS = 10_000  # a simulated day is about as long as one of FI-2010
CHANGE = 25_000


def alarms(store):
    verdicts = Store(store).requests.verdicts()
    return [each for each in reversed(verdicts) if each.trigger in ("drift", "live_score")]


def simulated(store, symbols, events, **market):
    with local(store) as replay:
        for books in simulate(
            [f"S{number}" for number in range(symbols)], events, batch=10**6, trades=True, **market
        ):
            replay.serve(books)
    return store


def false_alarms(what, store):
    found = [f"{each.symbol} {each.trigger}" for each in alarms(store)]
    print(
        f"{what}: {len(found)} alarms in {sum(bool(row['symbol']) for row in score_rows(Store(store)))} symbol-days {found}  target 1 in 20",
        flush=True,
    )


def main(folder):
    logs.configure(quiet=True)
    streamer(
        "replay", DATA / "fi2010" / "books.parquet", "--base-days", 2, "--store", folder / "fi2010"
    )
    false_alarms("FI-2010 after a base of two days", folder / "fi2010")
    midnight = 1_700_006_400 * 10**9
    steady = simulated(
        folder / "steady",
        8,
        5 * DAY_EVENTS - 50,
        seed=11,
        rate=DAY_EVENTS / 86_400,
        start_ns=midnight,
    )
    false_alarms("an unchanging simulated market", steady)
    changing = simulated(folder / "changing", 8, CHANGE + 6000, seed=12, regime_change_at=CHANGE)
    delays = {}
    for verdict in alarms(changing):
        delays.setdefault(verdict.symbol, verdict.from_seq - CHANGE)
    low, middle, high = np.percentile(list(delays.values()), [0, 50, 100])
    print(
        f"a change of regime: noticed for {len(delays)} of 8 symbols, after {middle:,.0f} events ({low:,.0f} to {high:,.0f})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
