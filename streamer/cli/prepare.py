"""The commands that prepare data and models: they write a file or feed a topic."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streamer import clock
from streamer.cli.flags import (
    PATHS,
    Out,
    OutFolder,
    Paths,
    Signals,
    Speed,
    argument,
    option,
    time_ns,
)
from streamer.errors import StreamerError
from streamer.settings.fields import about
from streamer.settings.model import TrainSettings
from streamer.settings.reading import ReadingSettings
from streamer.settings.sources import ExchangeSettings, KafkaSettings
from streamer.store.guarding import check_out

if TYPE_CHECKING:
    from replay.market.books import Books

_TradesOut = Annotated[Path | None, option("Write the trades there.", "FILE", dir_okay=False)]
_Exported = Annotated[
    str | None,
    argument("[STORE]", "A store, a file of Forecaster.save, or a model. [default: packaged base]"),
]
_Symbols = Annotated[
    list[str] | None,
    typer.Option("--symbol", help="Take only this symbol. May be repeated.", metavar="NAME"),
]


def convert(
    settings: ReadingSettings, paths: Paths, out: Out, trades_out: _TradesOut = None
) -> None:
    """Write any input as a book table in Parquet, and its trades as a trade table."""
    from streamer import logs
    from streamer.sources.recording import Recording

    with logs.progress("converting") as progress:
        rows = Recording.of(paths, settings).books(progress=progress)
        written = _write_tables(rows, paths, out, trades_out)
    print(written)


def simulate(
    out: Out,
    trades_out: _TradesOut = None,
    symbols: Annotated[int, option("How many symbols.", "N", min=1, max=50_000)] = 3,
    events: Annotated[int, option("Books of each.", "N", min=1)] = 100_000,
    rate: Annotated[float, option("Books a second of each.", "N", min=1e-3)] = 100.0,
    regime_change_at: Annotated[int | None, option("It changes at book N.", "N", min=0)] = None,
    seed: Annotated[int, option("Picks the market.", "N", min=0)] = 0,
    start: Annotated[str, option("The first book's time, in UTC.", "TIME")] = "2024-01-02T09:00",
    now: Annotated[bool, typer.Option("--now", help="Begin at the present time.")] = False,
) -> None:
    """Write a simulated market as a book table in Parquet, and its trades as a trade table."""
    from replay import simulator

    market = simulator.simulate(
        [f"SIM-{number}" for number in range(1, symbols + 1)],
        events,
        seed=seed,
        start_ns=clock.now_ns() if now else time_ns("--start", start),
        rate=rate,
        regime_change_at=regime_change_at,
        batch=65_536,
        trades=bool(trades_out),
    )
    print(_write_tables(market, [], out, trades_out, "simulated "))


def _write_tables(
    rows: Iterable["Books"], read: list[Path], out: Path, trades_out: Path | None, kind: str = ""
) -> str:
    """Write the books and the trades, and give the lines that say so."""
    from replay.files.writing import write_tables

    check_out(out, read)
    if trades_out:
        check_out(trades_out, read)
        if trades_out.resolve() == out.resolve():
            raise StreamerError("--out and --trades-out name the same file")
    books, trades = write_tables(rows, out, trades_out)
    written = f"{out}: {books:,} {kind}books"
    if trades_out:
        written += f"\n{trades_out}: {trades:,} {kind}trades"
    elif trades:
        written += f"\nleft out {trades:,} trades; --trades-out FILE writes them"
    return written


class PublishSettings(ReadingSettings, ExchangeSettings, KafkaSettings):
    """Where books and trades come from, and the topics that they go to."""

    pause_minutes: float | None = about(
        "With --speed, a longer pause takes no time.", gt=0, le=10**6
    )


def publish(
    settings: PublishSettings,
    paths: Annotated[list[Path] | None, PATHS] = None,
    signals: Signals = None,
    speed: Speed = None,
    restamp: Annotated[bool, typer.Option("--restamp", help="Stamp books as they go out.")] = False,
) -> None:
    """Send recorded books and trades to a Kafka topic, or those of an exchange until Ctrl-C."""
    from replay.pacing import paced, restamped
    from streamer.sources.kafka import publish
    from streamer.sources.recording import Recording

    if bool(paths) == bool(settings.exchange):
        raise StreamerError("give files to publish, or --exchange, but not both")
    if speed and not paths:
        raise StreamerError("--speed is for files; an exchange sets its own pace")
    if signals and not paths:
        raise StreamerError("--signals is for files; send live signals to the topic yourself")
    publish.check_destination(settings)
    batches: Iterable[Books]
    if paths:
        recording = Recording.of(paths, settings, signals)
        pause_ns = int(60e9 * (settings.pause_minutes or 0)) or recording.pause_ns
        batches = paced(recording.books(), speed, pause_ns) if speed else recording.books()
    else:
        batches = _from_exchange(settings)
    if restamp:
        batches = restamped(batches)
    books, *others = publish.publish(batches, settings, bool(speed or settings.exchange))
    counts = [f"{n:,} {what}" for n, what in zip(others, ("trades", "signals"), strict=True) if n]
    print(" and ".join([f"published {books:,} books", *counts]))


def _from_exchange(settings: ExchangeSettings) -> Iterable["Books"]:
    """An unknown exchange is refused now, before Kafka is waited for."""
    from streamer import logs
    from streamer.processes import Stop
    from streamer.sources.exchange.subscription import Subscription

    subscription = Subscription(settings)

    def batches() -> Iterable["Books"]:
        is_stopped = Stop()
        with subscription:
            while not is_stopped():
                books, dropped = subscription.read(0.1)
                if dropped:
                    logs.say(f"{dropped:,} updates were dropped while Kafka was slow")
                yield books
        yield subscription.read(0)[0]

    return batches()


def train(
    settings: TrainSettings,
    paths: Paths,
    out: Out,
    days: Annotated[int | None, option("Learn from the first N days only.", "N", min=1)] = None,
) -> None:
    """Train a base on files of books and trades, or on a store's journal."""
    from streamer import launch

    base = launch.train(paths, settings, days, out)
    symbols = len({span.symbol for span in base.card.trained_on})
    print(f"{out}: {base.id}, trained on {base.card.events:,} windows of {symbols:,} symbols")


def export(
    out: OutFolder,
    source: _Exported = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Write forecaster.lob anew whenever a model changes.")
    ] = False,
    cpu: Annotated[
        str | None, option("A processor such as x86-64-v3 or znver4. [default: this one]", "NAME")
    ] = None,
    symbols: _Symbols = None,
) -> None:
    """Write the forecast as a library for C, C++ and Rust, with its header and models."""
    from streamer.export import exporting

    exporting.export(source, out, cpu, symbols or None, follow)


COMMANDS = (convert, simulate, publish, train, export)
