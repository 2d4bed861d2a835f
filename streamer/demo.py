"""The real daemon on a simulated market, with a few lines that tell what is happening."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replay.market.books import Books
from replay.simulator import simulate
from streamer import logs
from streamer.adapt import bases
from streamer.errors import StreamerError
from streamer.launch import launched
from streamer.settings.daemon import DaemonSettings
from streamer.store.requests import Verdict
from streamer.web.observer import Observer
from streamer.web.server import address
from streamer.web.status import SymbolStatus

SYMBOLS = ("SIM-A", "SIM-B", "SIM-C")  # the story follows the first; the status page has all
_RATE = 10.0  # books of each symbol in a simulated second
_SPEED = 60.0  # simulated seconds in a real one
_EVENTS = 27_000  # of each symbol
_REGIME_CHANGE = 9_000
_HORIZON = "1s"
_SECONDS_A_LINE = 4.0
_ENOUGH_LABELS = 1_500  # fewer give scores too noisy to tell
_WHY = {
    "first": "The symbol is new to the base",
    "follow_up": "More events have come",
    "schedule": "The schedule fired",
    "drift": "The live score has fallen",
    "operator": "The operator asked",
}


def run(given: Mapping[str, Any], endless: bool) -> None:
    """Run the demo. The settings that the user has `given` replace the demo's own."""
    logs.configure(quiet=True)
    with tempfile.TemporaryDirectory(prefix="lob-streamer-") as scratch:
        own = {
            "store": scratch,
            "listen": "127.0.0.1:0",
            "schedule": "*/15 * * * *",
            "cooldown_minutes": 5,
        }
        _serve(DaemonSettings(**{**own, **given}), None if endless else _EVENTS)


def _serve(settings: DaemonSettings, events: int | None) -> None:
    with launched(settings, alone=True, in_real_time=True) as launch:
        if launch.store.partitions():
            raise StreamerError(f"the demo needs a new store, and {settings.store} has been used")
        bases.prepare(launch.store, settings, lambda: bases.given_base(settings))
        replay = launch.replay("demo", paced=True)
        assert launch.listener
        _say(f"A minute of it passes each second. Status page: {address(launch.listener)}\n")
        story = _Story(Observer(replay.daemon))
        replay.daemon.on_verdict = story.tell_verdict
        market = simulate(
            SYMBOLS,
            events,
            seed=settings.seed,
            rate=_RATE,
            regime_change_at=_REGIME_CHANGE,
            batch=512,
            trades=True,
        )
        replay.run(story.told(market), _SPEED, lambda rows: None)
        story.tell_gain()


class _Story:
    """Prints what happens to the first symbol, and at the end what adapting gained."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._next_line = 0.0
        self._scored: dict[str, SymbolStatus] = {}  # each symbol's last status with enough labels

    def told(self, batches: Iterable[Books]) -> Iterator[Books]:
        """The batches with their rows numbered, as a replay needs. The story goes on between."""
        rows = 0
        books = 0
        for batch in batches:
            batch.origin = np.arange(rows, rows + len(batch))
            rows += len(batch)
            books_before = books
            books += int((~batch.is_trade).sum())
            if books_before <= _REGIME_CHANGE * len(SYMBOLS) < books:
                _say("\nThe market changes its regime: what the model has learnt no longer holds.")
            yield batch
            if time.monotonic() >= self._next_line:
                self._tell_forecast()

    def tell_verdict(self, verdict: Verdict) -> None:
        if verdict.symbol != SYMBOLS[0]:
            return
        if verdict.outcome == "swapped":
            why = _WHY.get(verdict.trigger, verdict.trigger)
            _say(
                f"{why}, so a new adapter learnt from {verdict.trained_events:,} events.\n"
                f"It won on {verdict.gate_events:,} later ones, and now serves."
            )
        elif verdict.outcome in ("withdrawn", "reverted"):
            _say("The adapter has become worse than the base, so the base serves again.")
        elif verdict.outcome == "failed":
            _say(verdict.reason)

    def tell_gain(self) -> None:
        self._look()
        _say("\nWhat adapting gained, on the latest events, which no model had trained on.")
        _say("R² is the share of the next second's move that the forecast explains.")
        for symbol, status in sorted(self._scored.items()):
            served = status.moves[_HORIZON]["served"].r2
            base = status.moves[_HORIZON]["base"].r2
            _say(f"  {symbol}  R² {served:.1%} as served, {base:.1%} with the frozen base")

    def _tell_forecast(self) -> None:
        first: Any = next((status.prediction for status in self._look()), None)
        if first is None:
            return
        self._next_line = time.monotonic() + _SECONDS_A_LINE
        _say(
            f"  {first.symbol} {first.bid:.2f} / {first.ask:.2f}   expected move "
            f"{first.expected_bps_1s:+.2f} bp in 1 s, {first.expected_bps_5s:+.2f} bp in 5 s"
        )

    def _look(self) -> list[SymbolStatus]:
        statuses = self._observer.status().symbols
        for status in statuses:
            scores = status.moves.get(_HORIZON, {}).values()
            is_known = scores and all(score.r2 is not None for score in scores)
            if is_known and status.recent_labels >= _ENOUGH_LABELS:
                self._scored[status.symbol] = status
        return statuses


def _say(line: str) -> None:
    print(line, flush=True)
