"""The assigned feeds, on clients that only note what they are asked."""

from types import SimpleNamespace

from streamer.sources.kafka.assigned import AssignedFeeds
from streamer.sources.kafka.cursor import Clients
from streamer.store.state import Position

BOOKS = ("books", 0)


def test_a_quiet_partitions_offset_is_shown_again_in_case_the_group_refused_it(advance):
    commits = []
    member = SimpleNamespace(commit=commits.append)
    assigned = AssignedFeeds(None, None, Clients(member, None, None), None)
    assigned.feeds["kafka-books-0"] = SimpleNamespace(
        partition=SimpleNamespace(committer=SimpleNamespace(durable_position=Position(7))),
        books=SimpleNamespace(partition=BOOKS),
        trades=None,
    )
    counts = []
    for seconds in (0, 4, 1.1, 4, 1.1):
        advance(seconds)
        assigned.show_offsets()
        counts.append(len(commits))
    assert counts == [1, 1, 2, 2, 3]
    assert commits == [{BOOKS: 7}] * 3
