"""Which experiments to run, and how thoroughly.

The command line imports this module, so it imports nothing slow.
"""

import re
from dataclasses import dataclass
from typing import Literal, Self

from streamer.errors import StreamerError
from streamer.settings.daemon import MAX_RANK

PARTS = ("setup1", "setup2", "online", "ranks", "confusion", "win-rate", "trading")
SEEDS = 5  # as in the paper
RANKS = "1-20"  # as in the paper
QUICK_SEEDS = 1
QUICK_RANKS = "1,4"
QUICK_BUDGET = 200


@dataclass(frozen=True)
class Choices:
    """The flags of `streamer reproduce`, checked and with their defaults filled in."""

    parts: tuple[str, ...]
    labels: Literal["published", "forward"]
    seeds: int
    ranks: tuple[int, ...]
    budget: int | None

    @classmethod
    def of(
        cls,
        quick: bool,
        only: list[str],
        labels: str,
        seeds: int | None,
        ranks: str | None,
        budget: int | None,
    ) -> Self:
        """The choices that the flags make. `quick` changes only the defaults."""
        if labels not in ("published", "forward"):
            raise StreamerError(f"--labels is {labels!r}, not published or forward")
        return cls(
            _parts(only),
            "published" if labels == "published" else "forward",
            seeds or (QUICK_SEEDS if quick else SEEDS),
            _ranks(ranks or (QUICK_RANKS if quick else RANKS)),
            budget or (QUICK_BUDGET if quick else None),
        )


def _parts(only: list[str]) -> tuple[str, ...]:
    asked = [part.strip() for text in only for part in text.split(",")] or PARTS
    if unknown := [part for part in asked if part not in PARTS]:
        raise StreamerError(f"--only is {unknown[0]!r}, not one of {', '.join(PARTS)}")
    return tuple(part for part in PARTS if part in asked)


def _ranks(text: str) -> tuple[int, ...]:
    ranks: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip())
        first = int(match[1]) if match else 0
        last = int(match[2] or first) if match else 0
        if not 1 <= first <= last <= MAX_RANK:
            raise StreamerError(
                f"--ranks is {text!r}, not ranks from 1 to {MAX_RANK} such as 1,4,16 or 1-20"
            )
        ranks.update(range(first, last + 1))
    return tuple(sorted(ranks))
