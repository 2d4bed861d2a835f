"""Every speed benchmark in turn, or those named: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

NAMES = (
    *("serving", "serving_release", "forecaster", "export"),
    *("throughput", "throughput_symbols", "latency"),
    *("training", "nights", "nights_study"),
    *("readers", "evaluation", "page", "commands"),
)

for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
