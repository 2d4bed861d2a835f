"""What a partition has produced since its last commit."""

import pyarrow as pa

from streamer.engine import Step, records
from streamer.store.rejects import RejectRow, rejects_table
from streamer.store.requests import Verdict

COMMIT_ROWS = 200_000  # a buffer of this size is committed without waiting for the timer
_ROW_BYTES = 400  # what an event takes in memory, roughly; rejects are weighed against it
_JOINED = 64  # so many small steps are joined into one, which costs less to keep and to write


class Buffer:
    """The steps, rejects and verdicts that the next commit will write."""

    def __init__(self) -> None:
        self.rows = 0  # events and trades, and rejects by their size
        self.verdicts: list[Verdict] = []
        self._joined: list[Step] = []
        self._small: list[Step] = []
        self._rejects: list[RejectRow] = []

    @property
    def steps(self) -> list[Step]:
        """Oldest first."""
        return self._joined + self._small

    def add(self, step: Step) -> int:
        """Keep the step, and return its number of rows."""
        rows = len(step) + len(step.trades)
        if rows:
            self.rows += rows
            self._small.append(step)
            if len(self._small) >= _JOINED or rows >= _JOINED:
                self._joined.append(Step.join(self._small))
                self._small = []
        return rows

    def reject(self, reject: RejectRow) -> int:
        """Keep the reject, and return the number of rows that it weighs."""
        rows = 1 + len(reject.value or b"") // _ROW_BYTES
        self.rows += rows
        self._rejects.append(reject)
        return rows

    def tables(self) -> dict[str, pa.Table]:
        """The store's tables."""
        tables = {"rejects": rejects_table(self._rejects)} if self._rejects else {}
        return tables | records.stored_tables(self.steps) if self.steps else tables
