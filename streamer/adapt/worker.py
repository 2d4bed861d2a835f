"""The trainer process itself. It does the jobs from its pipe."""

import importlib
import os
from multiprocessing.connection import Connection

from streamer import logs


def main(connection: Connection, in_background: int) -> None:
    logs.configure()
    if in_background:
        os.nice(10)
    importlib.import_module("streamer.adapt.jobs")  # before the first job, which may come late

    def progress(done: int, total: int) -> None:
        connection.send(("progress", (done, total)))

    while True:
        job = connection.recv()
        try:
            connection.send(("done", job.run(progress)))
        except Exception as error:
            connection.send(("failed", str(error).partition("\n")[0] or type(error).__name__))
