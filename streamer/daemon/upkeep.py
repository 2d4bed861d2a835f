"""Until the daemon has moved to streamer.store.upkeep."""

from streamer.store import upkeep


class Upkeep(upkeep.Upkeep):
    def __init__(self, store, settings):
        super().__init__(store, settings, dict)

    def work(self, partitions):
        super().work([partition.commits for partition in partitions])
