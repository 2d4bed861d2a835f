"""Every speed benchmark in turn, or those named: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

for name in sys.argv[1:] or ("serving", "throughput", "latency", "training", "readers", "commands"):
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
