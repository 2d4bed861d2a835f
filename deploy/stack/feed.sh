#!/bin/sh
# Publishes the files in $FEED once. Without it, publishes one simulated market after another.
set -eu
if [ -n "${FEED:-}" ]; then
    exec streamer publish "$FEED" --restamp "$@"
fi
market=$(mktemp -d)
while true; do
    # An hour each, with a change of regime halfway. A model is never scored on times that it trained on, hence --now.
    streamer simulate --out "$market/books.parquet" --trades-out "$market/trades.parquet" \
        --now --seed "$(date +%s)" --rate 50 --events 180000 --regime-change-at 90000
    streamer publish "$market" --restamp --speed 1
done
