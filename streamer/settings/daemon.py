"""Settings that `run` and `replay` share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from streamer.settings.fields import SettingsGroup, Zone, about, location
from streamer.settings.http import ListenSettings, MonitoringSettings
from streamer.settings.model import ModelSettings
from streamer.settings.reading import ReadingSettings, ZoneSettings
from streamer.settings.sources import FeedSettings
from streamer.settings.store import RetentionSettings, StoreSettings

MAX_DAYS = 30
MAX_RANK = 64
# A store records these, beside the base, sampling and hours in its policy.
SHAPING_RESULTS = (
    *("adapt", "schedule", "schedule_timezone", "adapt_days", "rank", "seed"),
    *("cooldown_minutes", "max_symbols"),
)


def _cron(value: str) -> str:
    from streamer.schedule import NEVER, Schedule

    if Schedule(value, "UTC").after(0) == NEVER:
        raise ValueError(f"{value!r} never fires; --no-adapt turns adaptation off")
    return value


class AdaptationSettings(SettingsGroup):
    """When adapters are trained, and on what."""

    adapt: bool = about(
        "Whether symbols adapt by themselves. `streamer adapt` works either way.", True
    )
    schedule: Annotated[str, AfterValidator(_cron)] = about(
        "When all symbols adapt, as a line of cron.", "0 0 * * *"
    )
    schedule_timezone: Zone = about("The time zone of the schedule.", "UTC")
    adapt_days: int | None = about(
        "Adapters learn from this many of the latest days. By default, from as many days as it "
        "takes to get 500,000 events.",
        ge=1,
        le=MAX_DAYS,
    )
    rank: int | None = about(
        "The rank of adapters. By default 16, and 4 under the paper's preset.", ge=1, le=MAX_RANK
    )
    deadline_seconds: float = about("An adaptation fails if it takes longer than this.", 600, gt=0)
    trainers: int | None = about(
        "How many symbols are trained at once. By default one for each core, but at most 2 on a "
        "live feed and 4 in an unpaced replay.",
        ge=1,
        le=64,
    )
    trainer_gb: float = about(
        "An adaptation fails if its process takes more gigabytes of memory than this.", 1.5, gt=0
    )
    cooldown_minutes: float = about(
        "After adapting for drift, a symbol waits this long before it does so again.",
        30,
        ge=0,
        le=10**6,
    )
    rollback_hold_hours: float = about(
        "After a rollback, the symbol's model does not change by itself for this long.",
        24,
        ge=0,
        le=10**5,
    )


class DaemonSettings(
    MonitoringSettings,
    RetentionSettings,
    AdaptationSettings,
    ModelSettings,
    ZoneSettings,
    ListenSettings,
    StoreSettings,
):
    """Everything that serving needs, whatever the source."""

    base: Annotated[Path, BeforeValidator(location)] | None = about(
        "The file of the base model. By default the store's base, or for a new store the packaged"
        " one."
    )
    max_symbols: int = about(
        "The most symbols that a process serves, not counting dormant ones.",
        10_000,
        ge=1,
        le=50_000,
    )
    commit_seconds: float = about("The longest time between commits while events arrive.", 5, gt=0)


class RunSettings(DaemonSettings, FeedSettings):
    """The settings of `run`."""


class ReplaySettings(ReadingSettings, DaemonSettings):
    """The settings of `replay`."""
