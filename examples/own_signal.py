"""From files to a verdict on a signal of your own.

    python own_signal.py SIGNALS BOOKS...

SIGNALS is a table of `symbol`, `ts` and a column for each signal, where `ts` is when you had the
value. BOOKS are any files that `streamer replay` reads. Every line also runs in a notebook.
"""

import sys
import tempfile

import streamer

SCORE = "r2_1s"


def verdict(gain):
    """`gain` is a row of `streamer.explain`. An interval that holds zero proves nothing."""
    if gain["gain_low"] <= 0:
        return "no gain can be shown"
    if gain["a_book_late_low"] <= 0:
        return "it helps only if it is never a book late, so check that its stamps are not early"
    return "it helps"


def main(signals, *books):
    with tempfile.TemporaryDirectory() as folder:
        # 1. Serve the same books twice. Adapters are left out, so that only the signals differ.
        stores = [f"{folder}/without", f"{folder}/with"]
        streamer.replay(*books, store=stores[0], adapt=False)
        scores = streamer.replay(*books, store=stores[1], adapt=False, signals=signals)

        # 2. What do they add together?
        rows = [row for row in streamer.compare(*stores).to_pylist() if row["score"] == SCORE]
        if not rows:
            sys.exit("there are too few books to tell")
        print(f"R² at 1 s: {rows[0]['value']:.1%} without signals, {rows[1]['value']:.1%} with")

        # 3. What does each add, and would it still if it came later?
        with_signals = streamer.table(stores[1], "signals")["symbol"].unique().to_pylist()
        with_books = scores["symbol"].to_pylist()
        for symbol in with_signals:
            if symbol not in with_books:
                print(f"{symbol} has signals but no books, so check how its name is spelt")
                continue
            for gain in streamer.explain(stores[1], symbol).to_pylist():
                if gain["kind"] == "signal" and gain["horizon"] == "1s":
                    print(
                        f"{symbol} {gain['name']}: {gain['gain']:+.1%}, "
                        f"a second late {gain['a_second_late']:+.1%}: {verdict(gain)}"
                    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
