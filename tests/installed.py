"""Tries an installation as a user would, outside the checkout: `python -m tests.installed VENV`.

`make test-installed` runs it on an installation from a wheel, and on one from a git URL.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests import daemons
from tests.broker import Broker, free_port
from tests.daemons import Daemons, streamer

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/quote.c"
FORECASTER = """
import sys, streamer
assert streamer.__file__.startswith(sys.prefix), streamer.__file__
with streamer.Forecaster.follow("store") as forecaster:
    for n in range(10):
        p = forecaster.update("SIM-1", 2 * 10**18 + n, [(100.01, 9 + n)], [(100.02, 4)])
print(p)
"""


def check(name, output, expected):
    assert expected in output, output
    print(f"{name} works", flush=True)


def main(venv):
    daemons.STREAMER[:] = [venv / "bin/streamer"]
    demo = streamer("demo", "--store", "demo", "--listen", f"127.0.0.1:{free_port()}")
    check("the demo", demo.stdout, "with the frozen base")

    streamer("simulate", "--out", "books.parquet", "--symbols", 1, "--events", 6_000)
    check("a replay", streamer("replay", "books.parquet").stdout, "SIM-1")
    python = [venv / "bin/python", "-c", FORECASTER]
    check("a Forecaster", subprocess.check_output(python, text=True), "expected_bps_1s")

    streamer("export", "store", "--out", "lob")
    linking = ["-I", "lob", "-L", "lob", "-llob", f"-Wl,-rpath,{Path('lob').resolve()}"]
    subprocess.run(["cc", EXAMPLE, *linking, "-o", "quote"], check=True)
    check("an export", subprocess.check_output("./quote", text=True), "bps, sigma")

    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker, Daemons(folder) as runs:
        topic = ["--brokers", broker.address, "--topic", "books"]
        streamer("publish", "books.parquet", *topic)
        daemon = runs.start("run", *topic, "--no-adapt")
        daemon.wait_for_events(6_000)
        check("a run on Kafka", daemon.command("status").stdout, "SIM-1")
        daemon.stop()


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    installation = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main(installation)
