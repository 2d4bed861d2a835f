"""Where the processor's time goes while a runner works: its parts, its trainers and the broker.

It reads Linux's `/proc`. CPU time depends far less than the clock does on what else is running.
"""

import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timed_daemon import TIMED

CALLS = "client library: calls"
CLIENT = "client library: threads"
REST = "rest of the serving thread"  # for the pipeline, the whole of it
STORE = "store and other threads"
TRAINERS = "trainers"
BROKER = "broker"
PARTS = (BROKER, CLIENT, *TIMED, REST, STORE, TRAINERS)
NOT_OURS = (BROKER, CLIENT, CALLS)
SERVING = "the serving thread alone"
FAULTS = "page faults, a number"
_NAMED = {"rdk:": CLIENT, "serving": "engine"}  # how the names of their threads begin


def timed_streamer(totals):
    """The command `streamer`, which keeps the CPU time of its parts in this file."""
    totals.write_bytes(bytes(8 * len(TIMED)))
    return [sys.executable, "-m", "benchmarks.timed_daemon", totals]


class Accounts:
    """Samples of the CPU time that each part has used so far."""

    def __init__(self, pid, brokers, totals=None):
        """`totals` is the file of `timed_streamer`, if that is the runner."""
        self._runner = psutil.Process(pid)
        self._broker = _listener(int(brokers.rpartition(":")[2]))
        self._totals = totals
        self._threads = {part: {} for part in _NAMED.values()}  # by id, to outlast a thread
        self._samples = []

    def sample(self):
        """Note each part's total, and return the time."""
        process = Path(f"/proc/{self._runner.pid}")
        for thread in (process / "task").iterdir():
            with suppress(OSError):
                name = (thread / "comm").read_text()
                for part in (part for start, part in _NAMED.items() if name.startswith(start)):
                    self._threads[part][thread.name] = _thread_seconds(thread)
        used = Counter({part: sum(own.values()) for part, own in self._threads.items()})
        used[SERVING] = _thread_seconds(process)
        used[STORE] = _seconds(self._runner) - sum(used.values())
        timed = np.fromfile(self._totals, np.int64) / 1e9 if self._totals else np.zeros(len(TIMED))
        used.update(dict(zip(TIMED, timed, strict=True)))
        used[REST] = used[SERVING] - timed.sum()
        with suppress(psutil.NoSuchProcess):
            used[TRAINERS] = sum(map(_seconds, self._runner.children()))
        used[BROKER] = _seconds(self._broker) if self._broker else 0
        used[FAULTS] = int((process / "stat").read_text().split()[9])
        self._samples.append((time.time_ns(), used))
        return self._samples[-1][0]

    def between(self, first_ns, last_ns, events):
        """What each part used for an event between these times: µs, or a number of faults."""
        times = [ns for ns, _ in self._samples]
        found = {}
        for part in (*PARTS, SERVING, FAULTS):
            totals = [used[part] for _, used in self._samples]
            first, last = np.interp([first_ns, last_ns], times, totals)
            found[part] = max(last - first, 0) / events * (1 if part == FAULTS else 1e6)
        return found


def show_parts(runs):
    """A column for each runner, with the median of its rounds."""
    lines = {part: [part] for part in PARTS} | {"all": PARTS}
    lines |= {"left if ours cost nothing": NOT_OURS, SERVING: [SERVING], FAULTS: [FAULTS]}
    print(f"  {'CPU µs an event':<28}" + "".join(f"{name:>18}" for name in runs))
    for name, summed in lines.items():
        cells = []
        for runner, rounds in runs.items():
            is_unknown = runner.startswith("peer") and (name in TIMED or summed is NOT_OURS)
            cells.append("" if is_unknown else f"{median_of(rounds, summed):.2f}")
        print(f"  {name:<28}" + "".join(f"{cell:>18}" for cell in cells))


def show_limits(what, ours, against_us):
    """The best ratios that the cores allow: as it is, and if our own code cost nothing."""
    cores = psutil.cpu_count()
    now = max(median_of(ours, [SERVING]), median_of(ours, PARTS) / cores)
    free = max(median_of(ours, [CALLS]), median_of(ours, NOT_OURS) / cores)
    print(
        f"  {what}: {cores} cores that are never idle allow {against_us / now:.2f}x,"
        f" or {against_us / free:.2f}x if ours cost nothing"
    )


def median_of(rounds, parts):
    return float(np.median([sum(each.cpu[part] for part in parts) for each in rounds]))


def _seconds(process):
    return sum(process.cpu_times()[:2])


def _thread_seconds(folder):
    return int((folder / "schedstat").read_text().split()[0]) / 1e9


def _listener(port):
    """The process that listens on the port, if it is on this machine."""
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port and each.pid:
            return psutil.Process(each.pid)
    return None
