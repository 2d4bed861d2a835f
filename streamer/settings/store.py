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
    """When stored files expire. The store remembers both limits, for starts that give neither."""

    keep_days: float | None = about(
        "The store's files are deleted after this many days. 30 in a new store.", gt=0
    )
    keep_gb: float | None = about(
        "Past this many gigabytes, the store's oldest files are deleted. 50 in a new store.", gt=0
    )
