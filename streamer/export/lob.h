/* lob-streamer's forecast, inside your own process. `streamer export` wrote this file beside the
 * library and forecaster.lob. The three belong together.
 *
 * A handle gives the predictions that Python's Forecaster gives on the same books, trades, signals
 * and models.
 *
 * Threads. One thread at a time may make all calls on a handle but lob_reload, which any other
 * thread may call meanwhile. Different handles share nothing. Before lob_close, every other call on
 * that handle must have returned.
 *
 * The hot calls are lob_update, lob_trade, lob_signal and lob_gap. They allocate nothing, make no
 * system call and never wait. The other calls may do all three.
 */
#ifndef LOB_H
#define LOB_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LOB_MAX_HORIZONS 8

/* What a call gives. lob_reason puts each in words. */
enum lob_code {
    LOB_OK = 0,
    LOB_PREDICTED = 0,
    LOB_WARMING_UP,       /* the book was taken, but a prediction needs ten events of one run */
    LOB_HELD,             /* its time jumps, so it waits for the next book to confirm that */
    LOB_REPEAT,           /* it is the last book again, with the same time */
    LOB_ALREADY_STORED,   /* only the daemon gives this */
    LOB_SAMPLED_OUT,      /* the book was taken, but the sampling makes no event of it now */
    /* From here on the row was faulty, and was dropped. */
    LOB_NOT_FINITE,       /* a number is NaN, infinite or beyond 1e30 */
    LOB_BAD_PRICE,        /* a price is zero or negative */
    LOB_NEGATIVE_SIZE,
    LOB_EMPTY_SIDE,
    LOB_UNORDERED,
    LOB_CROSSED,          /* the best bid is above the best ask */
    LOB_TIME_BACKWARDS,
    LOB_TIME_JUMP,
    LOB_TOO_MANY_SIGNALS, /* the symbol has eight signals of other names */
    LOB_BAD_TIME,         /* the time is not in nanoseconds between 1973 and 2262 */
    LOB_BAD_SYMBOL,       /* lob_symbol has not given this number */
    LOB_BAD_ARGUMENT,     /* a pointer is null, or a count, a side or a name is out of range */
    LOB_FAILED            /* lob_save or lob_reload failed, and lob_error says why */
};

enum lob_direction { LOB_DOWN = -1, LOB_FLAT = 0, LOB_UP = 1 };

/* The side that took liquidity in a trade. */
enum lob_side { LOB_SELL = -1, LOB_UNKNOWN_SIDE = 0, LOB_BUY = 1 };

/* Whether to lean on a prediction, or else the first reason not to. */
enum lob_quality {
    LOB_QUALITY_OK,
    LOB_QUALITY_ODD_BOOK,      /* the quotes are absurdly far apart, so the mid is no price */
    LOB_QUALITY_AFTER_GAP,     /* data has only just come back */
    LOB_QUALITY_WARMING_UP,    /* too few of the symbol's outcomes have been seen */
    LOB_QUALITY_TRADES_STOPPED /* books go on, but trades no longer come */
};

typedef struct lob_prediction {
    const char *symbol; /* good until lob_close */
    int64_t ts;         /* the event's time in nanoseconds since 1970; it never falls within a run */
    int64_t seq;        /* the event's place among the symbol's, from 0 */
    double bid;
    double ask;
    /* The first `horizons` of each, shortest first. A new base may bring other horizons. */
    int64_t horizon_ms[LOB_MAX_HORIZONS];
    float expected_bps[LOB_MAX_HORIZONS]; /* the mid's expected move, in basis points */
    float sigma_bps[LOB_MAX_HORIZONS];    /* the standard deviation of the move around that */
    float p_down;
    float p_flat;
    float p_up;
    int32_t direction; /* a lob_direction */
    int32_t quality;   /* a lob_quality */
    int32_t horizons;
    char model[32]; /* the id of the model that made it */
} lob_prediction;

typedef struct lob lob;

/* Opens forecaster.lob, or a file of lob_save. Gives NULL on failure, and lob_error says why. */
lob *lob_open(const char *path);

/* The symbol's number for the calls below, or -1 on failure. A new name is added. It starts from
 * what the file knows of it, and otherwise cold. Call this before the hot calls begin. */
int lob_symbol(lob *, const char *name);

/* Takes a whole book. A side is pairs of price and size, in any order, and the best ten count.
 * Gives LOB_PREDICTED and fills `out`, or gives the reason for none and leaves `out` alone.
 * Under a sampling clock, the prediction is that of the newest tick that no call has yet given, even
 * if a trade or a signal ended that tick. */
int lob_update(lob *, int symbol, int64_t ts_ns, const double *bids, int bid_levels,
               const double *asks, int ask_levels, lob_prediction *out);

/* Takes a trade, which counts from the symbol's next book on. `side` is a lob_side. */
int lob_trade(lob *, int symbol, int64_t ts_ns, double price, double size, int side);

/* Takes a value of your own signal, which counts from the symbol's next book on. `ts_ns` is when you
 * had it. A name has 1 to 64 bytes, and one that ends in "_price" is a reference price. */
int lob_signal(lob *, int symbol, int64_t ts_ns, const char *name, double value);

/* Says that books of the symbol were lost. Its next book opens a run, and what was learnt stays. */
int lob_gap(lob *, int symbol);

/* Writes the models and every symbol's state, whole or not at all. lob_open goes on from it exactly. */
int lob_save(lob *, const char *path);

/* Takes up the models in a file, from the next hot call on: new adapters, or a new base with what it
 * has learnt. The windows stay. On any failure the old models serve on. */
int lob_reload(lob *, const char *path);

void lob_close(lob *);

/* Why this thread's last lob_open, lob_symbol, lob_save or lob_reload failed. */
const char *lob_error(void);

/* A lob_code in words, such as "crossed: the best bid is above the best ask". */
const char *lob_reason(int code);

#ifdef __cplusplus
}
#endif
#endif
