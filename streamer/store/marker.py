"""`store.json`, which marks a place as a store and says which format it has."""

import msgspec

from streamer.errors import StreamerError
from streamer.store.blobs import Blobs

FORMAT = 3
MARKER = "store.json"
# All that a store of any format keeps at its top. Other names there are the user's.
OWN_NAMES = frozenset(
    {MARKER, "commits", "state", "placements", "policies", "models", "requests", "closed"}
    | {"journal", "trades", "signals", "predictions", "outcomes", "rejects", "verdicts"}
    | {"log", "policy", "symbols"}
)


class Marker(msgspec.Struct, frozen=True):
    """The content of `store.json`. Older releases can read only numbers in it."""

    format: int
    id: int = 0


def new_marker(store_id: int) -> bytes:
    """Give the marker of a store of the present format."""
    return msgspec.json.encode(Marker(FORMAT, store_id))


def read_marker(blobs: Blobs, location: str) -> Marker:
    """Read the marker, refusing a place that is no store or one that is too new."""
    try:
        marker = msgspec.json.decode(blobs.get(MARKER), type=Marker)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        lacking = f"there is no readable {blobs.where(MARKER)}"
        raise StreamerError(f"{location} is not a store: {lacking}") from None
    if marker.format > FORMAT:
        raise StreamerError(
            f"the store {location} has format {marker.format}, which needs a newer lob-streamer"
        )
    return marker
