"""Runs `streamer replay`, and adds up the processor's time in each of its parts.

The command and its trainers are started through this module, which puts a stopwatch around a few
functions and changes nothing else. A part's time leaves out that of the parts which it calls.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

FOLDER = "LOB_BENCHMARK_PARTS"  # the variable that names the folder in which times are left
LOADING = ("numba.core.dispatcher", "Dispatcher.compile")
OF_COMMAND = {
    "loading compiled code": LOADING,
    "reading the files": ("streamer.sources.recording", "Recording.books"),
    "serving": ("streamer.daemon.partition", "Partition.serve"),
    "requests, verdicts and waiting": ("streamer.sources.replaying", "Replay._settle"),
    "commits": ("streamer.daemon.committer", "Committer._write"),
    "scores by day": ("streamer.evaluation.daily", "_days"),
}
OF_TRAINERS = {
    "loading compiled code": LOADING,
    "reading the journal": ("streamer.adapt.jobs", "latest_days"),
    "inputs and targets": ("adapters.training.samples", "Samples.of"),
    "training": ("adapters.training.adaptation", "fit_adapter"),
    "the gate": ("streamer.adapt.jobs", "adapt"),
}


class Stopwatch:
    def __init__(self, process, parts):
        self.process = process
        self.seconds = Counter()
        self._inner = Counter()  # by thread: all the time that finished parts have taken
        for part, (module, path) in parts.items():
            owner = import_module(module)
            *classes, name = path.split(".")
            owner = getattr(owner, *classes) if classes else owner
            setattr(owner, name, self._timed(part, getattr(owner, name)))
        self.seconds["starting Python, and imports"] = time.process_time()

    def _timed(self, part, function):
        def steps(iterator):
            yield from iter(self._timed(part, lambda: next(iterator, None)), None)

        def timed(*arguments, **keywords):
            thread = threading.get_ident()
            started = time.thread_time() - self._inner[thread]
            result = function(*arguments, **keywords)
            own = time.thread_time() - self._inner[thread] - started
            self._inner[thread] += own
            self.seconds[part] += own
            return steps(result) if hasattr(result, "__next__") else result

        return timed

    def save(self):
        seconds = {**self.seconds, "all else": time.process_time() - self.seconds.total()}
        named = {f"{self.process}: {part}": each for part, each in seconds.items()}
        Path(os.environ[FOLDER], f"{os.getpid()}.json").write_text(json.dumps(named))


def replay(paths, folder):
    """The wall time of a replay into a new store in the folder, and the CPU time of each part."""
    folder.mkdir()
    command = [sys.executable, "-m", __name__, "replay", *paths, "--store", folder / "store"]
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | {FOLDER: str(folder)}, capture_output=True, check=True)
    seconds = time.perf_counter() - started
    parts = Counter()
    for file in sorted(folder.glob("*.json")):
        parts.update(json.loads(file.read_text()))
    return seconds, parts


def show(seconds, parts):
    cores = os.cpu_count()
    rows = {**parts, "ours, in all": parts.total()}
    rows[f"left idle on {cores} cores"] = cores * seconds - parts.total()
    print("Seconds of the processor's time:")
    for part, each in rows.items():
        print(f"{part:<44}{each:6.2f}")


def main(connection, *arguments):
    """A trainer. It is killed at the end, so it saves its times with each answer."""
    from streamer.adapt import worker

    stopwatch = Stopwatch("trainers", OF_TRAINERS)
    send = connection.send
    connection.send = lambda message: (stopwatch.save(), send(message))
    worker.main(connection, *arguments)


def _command():
    from streamer import cli, launch, processes  # noqa: F401
    from streamer.adapt import trainer

    trainer.spawn = lambda _, *arguments: processes.spawn(__spec__.name, *arguments)
    stopwatch = Stopwatch("command", OF_COMMAND)
    code = cli.run_command()
    stopwatch.save()
    sys.stdout.flush()
    os._exit(code)  # as `cli.main` does


if __name__ == "__main__":
    _command()
