"""Takes up the base that the operator has chosen, once it is warm."""

from collections.abc import Sequence
from concurrent import futures
from functools import partial

import structlog

from adapters.errors import ModelError
from streamer.daemon.handover import Decide
from streamer.daemon.partition import Partition
from streamer.daemon.rebasing import Rebased, rebase
from streamer.daemon.shared import Shared
from streamer.priority import give_way

log = structlog.get_logger(__name__)


class BaseChange:
    """Warms a new base on a thread of its own, while the old one serves and all else goes on."""

    def __init__(self, shared: Shared, decide: Decide) -> None:
        self.base = shared.store.load(shared.store.policy().bases[-1])  # the one that serves
        self._wanted = self.base
        self._unusable = ""
        self._shared = shared
        self._decide = decide
        self._thread = futures.ThreadPoolExecutor(1, "warming", give_way)
        self._warming: dict[Partition, futures.Future[Rebased]] = {}

    def work(self, wanted: str, partitions: Sequence[Partition]) -> None:
        if wanted not in (self._wanted.id, self._unusable):
            try:
                self._wanted = self._shared.store.load(wanted)
            except ModelError as error:
                self._unusable = wanted
                log.error("the new base is not served", cause=str(error))
        if wanted != self._wanted.id:
            return
        outdated = [each for each in partitions if each.base.id != wanted and not each.is_repeating]
        self._warming = {each: self._warming.get(each) or self._begin(each) for each in outdated}
        for partition, warming in list(self._warming.items()):
            if warming.done() or not self._shared.in_real_time:
                del self._warming[partition]
                if (rebased := warming.result()).base.id == wanted:
                    self._decide(partition, partial(partition.replace_base, rebased), commit=True)
        if all(each.base.id == wanted for each in outdated):
            self.base = self._wanted

    def close(self) -> None:
        self._thread.shutdown()  # which is quick once the store has given up

    def _begin(self, partition: Partition) -> futures.Future[Rebased]:
        self._decide(partition, lambda: None, commit=True)  # so that the journal is up to date
        records = list(partition.view().records.values())
        return self._thread.submit(rebase, self._shared.store, self._wanted, records)
