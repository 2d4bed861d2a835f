"""The `streamer` command. Each subcommand imports what it needs when it runs, so that the quick ones are quick."""

import sys

import typer

from adapters.errors import ModelError
from replay.errors import DataError
from streamer.cli import data, demo, operate, publish, report, reproduce, serve, store, train
from streamer.cli.flags import command
from streamer.errors import StreamerError

app = typer.Typer(
    help="Forecast limit order books from Kafka or files, and re-adapt the model without a pause.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, serve, train, publish, data, store, operate, report, reproduce):
    for function in module.COMMANDS:
        app.command()(command(function))


def main() -> None:
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="streamer", standalone_mode=False)
    except (StreamerError, DataError, ModelError, OSError) as error:
        code = _fail(str(error), 1)
    except typer.Abort:
        code = 130
    except typer.TyperException as error:
        code = _fail(error.format_message(), 2)
    sys.exit(code)


def _fail(cause: str, code: int) -> int:
    print(f"error: {' '.join(cause.splitlines())}", file=sys.stderr)
    return code
