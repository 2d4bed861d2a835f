"""From books and trades to predictions and scores. Nothing here does I/O."""

from adapters.serving.prepared import Prepared
from streamer.engine.engine import Engine
from streamer.engine.readings import Readings
from streamer.engine.states import States
from streamer.engine.step import Step

__all__ = ["Engine", "Prepared", "Readings", "States", "Step"]
