/* The forecast in a C or C++ strategy.
 *
 *     streamer export --out lob
 *     cc quote.c -I lob -L lob -llob -Wl,-rpath,"$PWD/lob" -o quote
 *     ./quote lob/forecaster.lob SYMBOL
 */
#include <stdio.h>

#include "lob.h"

int main(int argc, char **argv) {
    lob *forecaster = lob_open(argc > 1 ? argv[1] : "lob/forecaster.lob");
    int symbol = forecaster ? lob_symbol(forecaster, argc > 2 ? argv[2] : "BTC") : -1;
    if (symbol < 0) {
        fprintf(stderr, "%s\n", lob_error());
        return 1;
    }
    for (int tick = 0; tick < 12; tick++) { /* your feed goes here */
        int64_t ts_ns = 1700000000000000000 + tick * 100000000LL;
        double bids[] = {100.01, 9.0 + tick, 100.00, 20}; /* price, size, price, size */
        double asks[] = {100.02, 4, 100.03, 15};
        lob_trade(forecaster, symbol, ts_ns, 100.02, 3, LOB_BUY);

        lob_prediction p;
        int code = lob_update(forecaster, symbol, ts_ns, bids, 2, asks, 2, &p);
        if (code != LOB_PREDICTED) {
            puts(lob_reason(code));
            continue;
        }
        printf("in %lld ms: %+.4f bps, sigma %.4f, %s\n", (long long)p.horizon_ms[1],
               p.expected_bps[1], p.sigma_bps[1], p.quality == LOB_QUALITY_OK ? "quote" : "wait");
    }
    lob_close(forecaster);
    return 0;
}
