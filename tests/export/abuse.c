/* Wrong arguments, damaged files and reloads from another thread. A sanitiser or valgrind watches.
 *
 *     abuse FILE OTHER_BASE SCRATCH ROUNDS
 */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lob.h"

static char **files;
static int rounds;
static int64_t now = 1700000000000000000;
static atomic_int reloads;

static int tick(lob *l, int symbol, lob_prediction *out) {
    double step = 0.01 * (rand() % 3), bids[] = {100 + step, 1 + rand() % 9}, asks[] = {100.01 + step, 5};
    now += 50000000;
    assert(lob_trade(l, symbol, now, asks[0], 1, LOB_BUY) == LOB_OK);
    assert(lob_signal(l, symbol, now, "other_price", bids[0]) == LOB_OK);
    return lob_update(l, symbol, now, bids, 1, asks, 1, out);
}

static void wrong_arguments(void) {
    lob_prediction p;
    double side[] = {100, 1}, above[] = {101, 1}, broken[] = {NAN, 1}, wild[80];
    char long_name[600] = {0};
    memset(long_name, 'x', 599);
    assert(!lob_open(NULL) && !lob_open("/no/such/file") && strstr(lob_error(), "/no/such/file"));
    assert(!lob_open("/") && !lob_open("/dev/null"));
    lob *l = lob_open(files[0]);
    assert(lob_update(l, 0, now, side, 1, above, 1, &p) == LOB_BAD_SYMBOL);
    assert(lob_symbol(NULL, "A") < 0 && lob_symbol(l, NULL) < 0 && lob_symbol(l, "") < 0 && lob_symbol(l, long_name) < 0);
    assert(lob_symbol(l, "A") == 0 && lob_symbol(l, "B") == 1 && lob_symbol(l, "A") == 0);
    assert(lob_update(NULL, 0, now, side, 1, above, 1, &p) == LOB_BAD_ARGUMENT);
    assert(lob_update(l, -1, now, side, 1, above, 1, &p) == LOB_BAD_SYMBOL);
    assert(lob_update(l, 2, now, side, 1, above, 1, &p) == LOB_BAD_SYMBOL);
    assert(lob_update(l, 0, 1700000000, side, 1, above, 1, &p) == LOB_BAD_TIME);
    assert(lob_update(l, 0, INT64_MAX, side, 1, above, 1, &p) == LOB_BAD_TIME);
    assert(lob_update(l, 0, now, NULL, 1, above, 1, &p) == LOB_BAD_ARGUMENT);
    assert(lob_update(l, 0, now, side, -1, above, 1, &p) == LOB_BAD_ARGUMENT);
    assert(lob_update(l, 0, now, side, 1, above, 1, NULL) == LOB_BAD_ARGUMENT);
    assert(lob_update(l, 0, now, NULL, 0, above, 1, &p) == LOB_EMPTY_SIDE);
    assert(lob_update(l, 0, now, above, 1, side, 1, &p) == LOB_CROSSED);
    assert(lob_update(l, 0, now, broken, 1, above, 1, &p) == LOB_NOT_FINITE);
    assert(lob_trade(l, 0, now, 1, 1, 2) == LOB_BAD_ARGUMENT && lob_trade(l, 0, now, 1, -1, 0) == LOB_NEGATIVE_SIZE);
    assert(lob_signal(l, 0, now, NULL, 1) == LOB_BAD_ARGUMENT && lob_signal(l, 0, now, long_name, 1) == LOB_BAD_ARGUMENT);
    assert(lob_signal(l, 0, now, "a", NAN) == LOB_NOT_FINITE && lob_signal(l, 0, now, "A_PRICE", 0) == LOB_BAD_PRICE);
    for (char name[] = "0"; *name <= '8'; ++*name)
        assert(lob_signal(l, 1, now, name, 1) == (*name < '8' ? LOB_OK : LOB_TOO_MANY_SIGNALS));
    assert(lob_gap(NULL, 0) == LOB_BAD_ARGUMENT && lob_gap(l, 9) == LOB_BAD_SYMBOL);
    assert(lob_save(l, NULL) == LOB_BAD_ARGUMENT && lob_save(l, "/no/such/folder/x") == LOB_FAILED);
    assert(lob_reload(NULL, files[0]) == LOB_BAD_ARGUMENT && lob_reload(l, "/no/such/file") == LOB_FAILED);
    assert(!strncmp(lob_reason(LOB_CROSSED), "crossed: ", 9) && *lob_reason(-1) && *lob_reason(1000));

    const double odd[] = {0, -1, 1e-300, 1e29, 1e300, NAN, INFINITY, 100, 100.01, 99.99, 5, 1e-29};
    for (int round = 0; round < 30 * rounds; round++) {
        for (int place = 0; place < 80; place++) wild[place] = odd[rand() % 12];
        now += rand() % 50 ? 1000000 : (rand() % 2000 - 900) * 10000000000;
        int code = lob_update(l, 0, now, wild, 1 + rand() % (round % 9 ? 1 : 20), wild + 40, 1, &p);
        assert(code < LOB_BAD_TIME && (code || (isfinite(p.expected_bps[0]) && p.sigma_bps[0] > 0)));
        lob_trade(l, 0, now, wild[70], wild[71], rand() % 3 - 1);
        lob_signal(l, 0, now, round % 2 ? "b" : "b_price", wild[72]);
        if (round % 4 == 0) tick(l, 0, &p);
    }
    lob_close(l);
    lob_close(NULL);
}

static uint32_t crc32_of(const unsigned char *data, size_t bytes) {
    static uint32_t table[256];
    for (uint32_t byte = table[255] ? 256 : 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
    }
    uint32_t crc = ~0u;
    while (bytes--) crc = crc >> 8 ^ table[(crc ^ *data++) & 255];
    return ~crc;
}

/* A damaged file is always refused. With its checksum made right again it may open, but reading it
 * must still stay within bounds. */
static void damaged_files(void) {
    static unsigned char whole[1 << 22], copy[1 << 22];
    FILE *file = fopen(files[0], "rb");
    size_t size = fread(whole, 1, sizeof whole, file);
    fclose(file);
    int64_t symbols_at;
    memcpy(&symbols_at, whole + 56, 8);
    lob *l = lob_open(files[0]);
    lob_prediction p;
    int symbol = lob_symbol(l, "A");
    for (int round = 0; round < 12; round++) tick(l, symbol, &p);
    for (int round = 0; round < rounds; round++) {
        size_t kept = round % 4 == 0 ? rand() % (round % 8 ? size : 5000) : size;
        memcpy(copy, whole, size);
        size_t places[] = {rand() % size, 32 + rand() % 32, rand() % 4200, symbols_at + 512 + rand() % 24};
        if (kept == size) copy[places[rand() % 4]] ^= 1 << rand() % 8;
        int is_mended = round % 3 && kept >= 4;
        uint32_t checksum = is_mended ? crc32_of(copy, kept - 4) : 0;
        if (is_mended) memcpy(copy + kept - 4, &checksum, 4);
        file = fopen(files[2], "wb");
        fwrite(copy, 1, kept, file);
        fclose(file);
        lob *other = lob_open(files[2]);
        if (other) lob_symbol(other, "A");
        lob_close(other);
        assert(is_mended || (!other && lob_reload(l, files[2]) == LOB_FAILED));
        assert(tick(l, symbol, &p) == LOB_PREDICTED);
    }
    lob_close(l);
}

static void *keep_reloading(void *l) {
    for (; reloads < rounds / 3; reloads++) assert(lob_reload(l, files[reloads / 2 % 2]) == LOB_OK);
    return NULL;
}

static void reloads_among_ticks(void) {
    lob *l = lob_open(files[0]);
    lob_prediction p;
    int symbol = lob_symbol(l, "A"), predicted = 0;
    for (int round = 0; round < 12; round++) tick(l, symbol, &p);
    pthread_t thread;
    pthread_create(&thread, NULL, keep_reloading, l);
    for (int64_t seq = p.seq; reloads < rounds / 3 || predicted < 200; predicted++) {
        assert(tick(l, symbol, &p) == LOB_PREDICTED && p.seq == ++seq);
        char name[20];
        snprintf(name, sizeof name, "new %d", reloads % 12);
        if (predicted % 50 == 0) assert(lob_symbol(l, name) > 0);
        if (predicted == 100) assert(lob_save(l, files[2]) == LOB_OK);
    }
    pthread_join(thread, NULL);
    assert(lob_reload(l, files[2]) == LOB_OK); /* which no tick takes up */
    lob_close(l);
}

int main(int argc, char **argv) {
    assert(argc == 5);
    files = argv + 1;
    rounds = atoi(argv[4]);
    wrong_arguments();
    damaged_files();
    reloads_among_ticks();
    puts("done");
}
