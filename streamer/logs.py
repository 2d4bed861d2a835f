"""One log on standard error: for people on a terminal, JSON elsewhere."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

Bar = Callable[[int, int | None], None]  # takes the work done, and the work in all if it is known


class _Stderr:
    """Writes to the current standard error, which a progress bar replaces while it shows."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


def configure(quiet: bool = False) -> None:
    """Send our log and the libraries' warnings to standard error. `quiet` keeps warnings only."""
    shared: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if sys.stderr.isatty() else "iso"),
    ]
    renderers: list[structlog.typing.Processor] = [structlog.dev.ConsoleRenderer(sort_keys=False)]
    if not sys.stderr.isatty():
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        [*shared, formatter.wrap_for_formatter], logger_factory=structlog.stdlib.LoggerFactory()
    )
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(
        formatter(
            processors=[formatter.remove_processors_meta, *renderers], foreign_pre_chain=shared
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("streamer").setLevel(logging.WARNING if quiet else logging.INFO)
    # kafka-python logs every retry. What matters reaches us as an error.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def use_pythons_logging() -> None:
    """In a user's own program, hand our log to `logging`, unless structlog is set up there."""
    if not structlog.is_configured():
        renderer = structlog.dev.ConsoleRenderer(colors=False, sort_keys=False)
        structlog.configure([renderer], logger_factory=structlog.stdlib.LoggerFactory())


@contextmanager
def progress(what: str) -> Iterator[Bar]:
    """Show a progress bar while the block runs, if standard error is a terminal."""
    columns = (
        *Progress.get_default_columns()[:3],
        TextColumn("{task.completed:,.0f}"),
        TimeElapsedColumn(),
    )
    # The log goes through this console meanwhile, which would otherwise break its lines up.
    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def say(message: str) -> None:
    """Log a plain sentence."""
    structlog.get_logger("streamer").info(message)
