"""How files and messages are read."""

from streamer.settings.fields import SettingsGroup, Zone, about


class SymbolSettings(SettingsGroup):
    """The one symbol that a command is limited to."""

    symbol: str | None = about("Read only this symbol, or name that of a file which has none.")


class ZoneSettings(SettingsGroup):
    """The zone of times that are written without one."""

    timezone: Zone = about("The zone of times in files and messages that give none.", "UTC")


class ReadingSettings(ZoneSettings, SymbolSettings):
    """Hints for files that do not explain themselves."""

    time_column: str | None = about("The column that holds the time, where a table has several.")
    time_unit: str | None = about(
        "The unit of numeric times (s, ms, us, ns or excel), where their size does not tell."
    )
    time_format: str | None = about(
        "The strptime pattern of written times, where day and month could be swapped."
    )
    date: str | None = about("The day, as YYYY-MM-DD, of a table that has only times of day.")
    symbol_column: str | None = about(
        "The column that holds the symbol, or several, such as exchange,symbol."
    )
    level_columns: str | None = about(
        "Ask price, ask size, bid price and bid size columns, with * for the level."
    )
    layout: str | None = about("What a table with a row per level holds: snapshots or updates.")
    decimal: str | None = about("The decimal mark of a table, where its numbers do not tell.")
