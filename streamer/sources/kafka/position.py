"""Where reading goes on, when Kafka's log may no longer be the one that the store's offset is of."""

import structlog

from streamer.daemon.meter import Meter
from streamer.daemon.partition import Partition
from streamer.sources.kafka.client import Consumer, Fetched, Place

log = structlog.get_logger(__name__)


class Positions:
    def __init__(self, consumer: Consumer, meter: Meter) -> None:
        self._consumer, self._meter = consumer, meter

    def seek(self, place: Place, partition: Partition) -> None:
        """To the last message that was served, so that `unread` can recognise it, or else as near as Kafka allows."""
        state, (first, end) = partition.state, self._consumer.bounds(place)
        if state.next_offset > end:
            self._start_anew(place, partition, f"the partition now ends at {end}")
        elif 0 <= state.next_offset < first:
            self._go_on_from(
                first,
                place,
                partition,
                f"the partition now begins at {first}",
                first - state.next_offset,
            )
        else:
            state.next_offset = max(state.next_offset, first)
            can_check = state.record_offset == state.next_offset - 1 >= first
            self._consumer.seek(place, state.next_offset - can_check)

    def unread(self, partition: Partition, fetched: Fetched) -> Fetched | None:
        """Without the message that was served already. If another has its offset, the log is another too."""
        if fetched.offsets[0] != partition.state.record_offset:
            return fetched
        if fetched.record_ms[0] == partition.state.record_ms:
            return fetched.part(slice(1, None)) if len(fetched.offsets) > 1 else None
        self._start_anew(fetched.place, partition, "the message before it has changed")
        return None

    def _start_anew(self, place: Place, partition: Partition, sign: str) -> None:
        """From the first message that is later than all we have served."""
        _, end = self._consumer.bounds(
            place
        )  # first, or a message that came in between would be passed over
        found = self._consumer.first_after(place, partition.state.record_ms)
        cause = f"{sign}, so the topic was made anew or cut short"
        self._go_on_from(end if found is None else found, place, partition, cause, None)

    def _go_on_from(
        self, offset: int, place: Place, partition: Partition, cause: str, lost: int | None
    ) -> None:
        state = partition.state
        detail = f"offset {state.next_offset} is gone: {cause}; going on from {offset}"
        log.error("offsets lost", topic=place[0], partition=place[1], messages=lost, detail=detail)
        self._meter.lost_offsets += lost or 1
        partition.reject("offsets_lost", detail, state.next_offset, None)
        partition.engine.sequencer.lose()
        partition.decoder.lose()
        state.next_offset, state.record_offset = offset, None
        self._consumer.seek(place, offset)
