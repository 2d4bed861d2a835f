"""The commands that work on a store, with no daemon."""

from typing import Annotated

import typer

from streamer.cli.flags import AsJson, takes
from streamer.cli.printing import moment, show, show_json
from streamer.settings import Settings


@takes("store")
def rejects(
    settings: Settings,
    reason: Annotated[str | None, typer.Option(help="Only those refused for this reason.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the messages and books that were refused."""
    from streamer.store.rejects import newest_rejects
    from streamer.store.store import Store

    found = newest_rejects(Store.existing(settings.store), reason, limit)
    if as_json:
        return show_json(
            [
                each._asdict()
                | {"value": each.value and each.value.decode(errors="backslashreplace")}
                for each in found
            ]
        )
    rows = (
        (
            moment(each.ts),
            each.reason,
            each.topic,
            each.partition,
            each.offset,
            repr(each.detail)[1:-1],
            each.value and repr(each.value[:60])[2:-1],
        )
        for each in found
    )
    return show(
        ("refused (UTC)", "reason", "topic", "partition>", "offset>", "detail", "begins"), rows
    )


COMMANDS = (rejects,)
