"""Where the store is, and how much it keeps."""

from pathlib import Path

from streamer.settings.fields import SettingsGroup, about


class StoreSettings(SettingsGroup):
    """The store that a command works on."""

    store: Path = about("The folder for the journal, predictions and models.", Path("store"))


class RetentionSettings(SettingsGroup):
    """When stored files expire."""

    keep_days: float = about(
        "Files written longer ago expire, unless adaptation needs them.", 30, gt=0
    )
    keep_gb: float = about(
        "Past this size the oldest files expire, unless adaptation needs them.", 50, gt=0
    )
