"""Where the store is, and how much it keeps."""

from typing import Annotated

from pydantic import BeforeValidator

from streamer.settings.fields import SettingsGroup, about, location


class StoreSettings(SettingsGroup):
    """The store that a command works on."""

    store: Annotated[str, BeforeValidator(location)] = about(
        "Where the journal, predictions and models lie: a folder, or s3://BUCKET/PREFIX.",
        "store",
        min_length=1,
    )


class RetentionSettings(SettingsGroup):
    """When stored files expire."""

    keep_days: float = about(
        "Files written longer ago expire, unless adaptation needs them.", 30, gt=0
    )
    keep_gb: float = about(
        "Past this size the oldest files expire, unless adaptation needs them.", 50, gt=0
    )
