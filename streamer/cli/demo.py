"""The real daemon on a simulated market."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from streamer.cli.flags import takes
from streamer.cli.printing import verdict_lines
from streamer.cli.serve import show_scores
from streamer.errors import StreamerError
from streamer.settings import Settings

if TYPE_CHECKING:
    from replay.market.books import Books
    from streamer.daemon.status import Observer

SYMBOLS = ("SIM-A", "SIM-B", "SIM-C")
_RATE, _SPEED = 10.0, 60.0  # events a simulated second, and simulated seconds a real one
_EVENTS, _REGIME_CHANGE = 24_000, 15_000  # of each symbol
_SCHEDULE = "*/10 * * * *"
_SHOW_SECONDS = 3.0


@takes("store", "listen", "token", "seed")
def demo(
    settings: Settings,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Go on until Ctrl-C.")
    ] = False,
) -> None:
    """Run the daemon on a simulated market. Needs nothing else."""
    print("The market is simulated: these scores say nothing about a real one.", flush=True)
    print("Starting; the first start on a machine compiles the serving code.", flush=True)
    with tempfile.TemporaryDirectory(prefix="lob-streamer-") as scratch:
        own = {
            "store": Path(scratch),
            "listen": "127.0.0.1:0",
            "schedule": _SCHEDULE,
            "cooldown_minutes": 5,
        }
        settings = settings.model_copy(
            update={name: own[name] for name in own.keys() - settings.model_fields_set}
        )
        _run(settings, None if keep_running else _EVENTS)
        print("\nScores on the simulated market")
        show_scores(settings.store, as_json=False)


def _run(settings: Settings, events: int | None) -> None:
    from replay.simulator import simulate
    from streamer import logs
    from streamer.adapt import bases
    from streamer.daemon.status import Observer
    from streamer.launch import launched
    from streamer.web.server import address

    logs.configure(quiet=True)
    with launched(settings, alone=True, in_real_time=True) as launch:
        if launch.store.partitions():
            raise StreamerError(f"the demo needs a new store, and {settings.store} has been used")
        bases.prepare(launch.store, settings, lambda: bases.given_base(settings))
        replay = launch.replay("demo", paced=True)
        assert launch.listener
        print(
            f"Status page: {address(launch.listener)}  (a simulated minute passes each second)",
            flush=True,
        )
        replay.daemon.on_verdict = lambda verdict: print(
            f"\nAdaptation ({verdict.trigger}) of {verdict_lines(msgspec.to_builtins(verdict))}",
            flush=True,
        )
        market = simulate(
            SYMBOLS,
            events,
            seed=settings.seed,
            rate=_RATE,
            regime_change_at=_REGIME_CHANGE,
            batch=512,
        )
        replay.run(_narrated(market, Observer(replay.daemon)), _SPEED, lambda rows: None)


def _narrated(batches: Iterable["Books"], observer: "Observer") -> Iterator["Books"]:
    import numpy as np

    rows, shown = 0, 0.0
    for books in batches:
        if rows <= _REGIME_CHANGE * len(SYMBOLS) < rows + len(books):
            print("\nThe simulated market changes its regime.", flush=True)
        books.origin, rows = np.arange(rows, rows + len(books)), rows + len(books)
        yield books
        if time.monotonic() > shown + _SHOW_SECONDS:
            shown = time.monotonic()
            for latest in filter(None, (each.prediction for each in observer.status().symbols[:1])):
                print(
                    f"prediction {latest.symbol} #{latest.seq:<6} {latest.bid:.2f}/{latest.ask:.2f}"
                    f"  down {latest.p_down:.2f}  flat {latest.p_flat:.2f}  up {latest.p_up:.2f}"
                    f"  -> {latest.direction:<4}  {latest.model}",
                    flush=True,
                )


COMMANDS = (demo,)
