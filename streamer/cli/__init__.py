"""The `streamer` command.

Each subcommand imports what it needs only when it runs, so that the quick ones start quickly.
"""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from adapters.errors import ModelError
from replay.errors import DataError
from streamer.cli import operate, prepare, report, reproduce, serve, store
from streamer.cli.flags import command
from streamer.errors import StreamerError

# Objects. Imports make millions and a batch tens of thousands, and hardly any of them are garbage
# that needs the collector.
_COLLECT_AFTER = 100_000
# The headings of `--help`, and the commands under each.
TASKS = {
    "Forecast": (serve.demo, serve.run, serve.replay),
    "Prepare data and models": prepare.COMMANDS,
    "Judge the forecasts": (report.report, report.explain, report.compare, reproduce.reproduce),
    "Operate a running daemon": operate.COMMANDS,
    "Look after a store": (store.verify, store.copy, store.rejects),
}


class _ByTask(TyperGroup):
    """Lists the commands under the headings of TASKS."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, functions in TASKS.items():
            names = [function.__name__ for function in functions]
            rows = [(f"{name:<9}", self.commands[name].get_short_help_str(90)) for name in names]
            with formatter.section(task):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_ByTask,
    help="Forecast how far the mid-price will move, from order books and trades.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for functions in TASKS.values():
    for function in functions:
        app.command()(command(function))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"lob-streamer {version('lob-streamer')}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command, and end the process without taking the interpreter apart.

    While a broker is silent, a Kafka client cannot be closed in time, and its threads live on. One
    that calls back into an interpreter that is gone crashes the process.
    """
    code = 1  # that of an uncaught exception

    @atexit.register  # the first to be registered runs last
    def end() -> None:
        with suppress(OSError):  # the exit code tells of that already
            print(end="", flush=True)
        os._exit(code)

    gc.set_threshold(_COLLECT_AFTER)
    code = run_command()


def run_command() -> int:
    """Returns the exit code. A mistake of the user's ends in one line, never in a traceback."""
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="streamer", standalone_mode=False)
        print(end="", flush=True)  # output that cannot be written is an error too
    except (StreamerError, DataError, ModelError, OSError) as error:
        code = _fail(str(error), 1)
    except typer.Abort:
        code = 130
    except typer.TyperException as error:
        code = _fail(error.format_message(), 2)
    return code or 0


def _fail(cause: str, code: int) -> int:
    print(f"error: {' '.join(cause.splitlines())}", file=sys.stderr)
    return code
