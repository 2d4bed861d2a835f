"""The latency benchmark at 20,000 events a second."""

from benchmarks.latency import main

if __name__ == "__main__":
    main(20_000)
