/* Ticks in a process that the kernel kills at any system call but read, write and exit, and that
 * counts its allocations. It prints how many predictions it made, and the last one's model.
 *
 *     sealed FILE OTHER_FILE
 */
#include <linux/seccomp.h>
#include <malloc.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lob.h"

int main(int argc, char **argv) {
    lob *l = argc == 3 ? lob_open(argv[1]) : NULL;
    int symbol = lob_symbol(l, "A"), predicted = 0;
    lob_prediction p;
    if (symbol < 0 || lob_reload(l, argv[2])) return 1;
    size_t allocated = mallinfo2().uordblks;
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) return 2;
    for (int tick = 0; tick < 5000; tick++) {
        int64_t ts_ns = 1700000000000000000 + tick * 300000000LL + tick / 1000 * 7200000000000;
        double step = 0.01 * (tick * tick % 7), bids[] = {100 + step, 3}, asks[] = {100.01 + step, 5};
        lob_trade(l, symbol, ts_ns - 300000000, asks[0], 1, LOB_BUY);
        lob_signal(l, symbol, ts_ns - 300000000, "alpha", step);
        if (tick == 2500) lob_gap(l, symbol);
        predicted += lob_update(l, symbol, ts_ns, bids, 1, asks, 1, &p) == LOB_PREDICTED;
    }
    char text[99];
    int bytes = snprintf(text, sizeof text, "%d %s", predicted, p.model);
    syscall(SYS_exit, write(1, text, bytes) != bytes || mallinfo2().uordblks != allocated);
}
