"""How files and messages are read. The fields are declared in `replay.files.options`."""

from replay.files.options import ReadOptions, SymbolOption, ZoneOption
from streamer.settings.fields import SettingsGroup


class SymbolSettings(SymbolOption, SettingsGroup):
    """The one symbol that a command is limited to."""


class ZoneSettings(ZoneOption, SettingsGroup):
    """The zone of times that are written without one."""


class ReadingSettings(ZoneSettings, SymbolSettings, ReadOptions):
    """Hints for files that do not explain themselves."""
