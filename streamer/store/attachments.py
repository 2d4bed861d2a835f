"""Decides which symbols a commit holds, so that a quiet symbol costs it nothing."""

from collections.abc import Set
from typing import NamedTuple

from streamer.store.state import Snapshot, Symbols

_MOST_IDLE = 32  # unchanged symbols that a commit carries along rather than write an attachment
_MOST_COMMITS = 6  # for which it carries them
_MOST_ATTACHMENTS = 8


class AttachmentPlan(NamedTuple):
    """Where one commit puts the symbols' states."""

    recent: list[str]  # the symbols that go into the commit itself
    quiet: list[str]  # those that go into a new attachment, the last of `attachments`
    attachments: list[str]  # all that stay, oldest first
    dropped: list[str]


class Attachments:
    """Tracks which attachment holds each quiet symbol's newest state.

    A symbol that has stopped changing is written once more, into an attachment. When it changes
    again, the commit's own copy overrides that one. Attachments that are small or mostly overridden
    are folded into the next new one.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._recent = _names(snapshot.recent)
        self._members = {name: _names(group) for name, group in snapshot.quiet.items()}
        self._sizes = {name: len(members) for name, members in self._members.items()}
        self._carried_commits = 0
        self._number = max((int(name.rpartition("-")[2]) for name in self._members), default=0)
        newer = set(self._recent)
        for members in reversed(self._members.values()):
            members -= newer
            newer |= members

    def plan(self, changed: Set[str], evicted: Set[str]) -> AttachmentPlan:
        """Plan the next commit, given what has become of the symbols since the last one."""
        for members in self._members.values():
            members -= changed
            members -= evicted
        idle = self._recent - changed - evicted
        self._carried_commits = self._carried_commits + 1 if idle else 0
        quiet: set[str] = set()
        dropped = [name for name, members in self._members.items() if not members]
        if len(idle) > _MOST_IDLE or self._carried_commits >= _MOST_COMMITS:
            dropped = self._worth_folding()
            quiet = idle.union(*(self._members[name] for name in dropped))
            self._carried_commits = 0
        for name in dropped:
            del self._members[name], self._sizes[name]
        if quiet:
            self._number += 1
            self._members[f"quiet-{self._number}"] = quiet
            self._sizes[f"quiet-{self._number}"] = len(quiet)
        self._recent = (idle - quiet) | changed
        return AttachmentPlan(sorted(self._recent), sorted(quiet), list(self._members), dropped)

    def _worth_folding(self) -> list[str]:
        """Name the attachments that are mostly outdated, and the smaller half if there are many."""
        smallest_first = sorted(self._members, key=lambda name: len(self._members[name]))
        small = len(smallest_first) // 2 if len(smallest_first) >= _MOST_ATTACHMENTS else 0
        return [
            name
            for rank, name in enumerate(smallest_first)
            if rank < small or 2 * len(self._members[name]) < self._sizes[name]
        ]


def _names(group: Symbols | None) -> set[str]:
    return {record.name for record in group.records} if group else set()
