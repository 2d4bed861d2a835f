/* The shell around the compiled calls: files, memory and arguments. It computes no forecast.
 * image.py describes the file, and library.py writes lob_build.h. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "lob.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lob_build.h"

#define CACHE_LINE 64
#define CHECKSUM_BYTES 4
#define MOST_ROW_BYTES (1 << 26)

/* The calls of calls.py. numba passes the result's place first, and gives 0 unless it raises. */
#define COMPILED(name, ...) \
    __attribute__((visibility("hidden"))) int32_t name(int64_t *code, void **raised, const void *bundle, __VA_ARGS__)
COMPILED(lob_py_update, int64_t, int64_t, const double *, int64_t, const double *, int64_t, void *);
COMPILED(lob_py_trade, int64_t, int64_t, double, double, double);
COMPILED(lob_py_signal, int64_t, int64_t, const int64_t *, double, double);
COMPILED(lob_py_gap, int64_t);

static const char *const reasons[] = {REASONS};
_Static_assert(sizeof reasons / sizeof *reasons == LOB_FAILED + 1, "lob.h lacks a code");
_Static_assert(sizeof(lob_prediction) == PREDICTION_BYTES, "lob.h has another prediction");

/* The records of the file. */
typedef struct { char magic[16], build[16]; uint64_t events; int64_t models, markets, symbols_at; } Header;
typedef struct { int64_t shape[3], bytes, at; uint64_t holds_for; int64_t is_reloaded; } Array;
typedef struct { char id[32]; int64_t at; } Model;
typedef struct { char pattern[TEXT_BYTES]; int64_t at, edges; } Market;
typedef struct { char name[TEXT_BYTES]; int64_t model; uint64_t has_row; } Symbol;

/* A file in memory, and the arrays that are served with its models. A reload makes a new one, which
 * shares with the one before the rows that it keeps. */
typedef struct {
    struct { char *data; int64_t shape[3]; } bundle[ARRAYS]; /* as adapters/serving/bundling.py has it */
    int64_t *model_of; /* by symbol */
    char *file;
    const Header *header;
    const Array *arrays;
    const Model *models;
    const Market *markets;
    const char **stored; /* the file's symbols, by name. They are not aligned. */
    size_t stored_count;
} Serving;

struct lob {
    Serving *ticking;           /* what the ticks use; only their thread touches this */
    Serving *_Atomic waiting;   /* `offered`, until a tick takes it up */
    pthread_mutex_t lock;       /* guards all below against lob_reload; no tick takes it */
    Serving *settled, *offered; /* the last that is known to be taken up, and a newer one or NULL */
    char **names;
    int symbols, room;
};

static _Thread_local char error[1024];

static bool fail(const char *subject, const char *cause) {
    snprintf(error, sizeof error, "%.700s: %s", subject, cause);
    return false;
}

const char *lob_error(void) { return error; }

const char *lob_reason(int code) {
    return code >= 0 && code <= LOB_FAILED ? reasons[code] : "unknown";
}

/* Zeros on a cache line. Writing them now spares a tick the page faults. */
static void *zeros(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes + 1) ? NULL : memset(memory, 0, bytes);
}

static uint32_t crc32_of(uint32_t crc, const void *data, size_t bytes) {
    uint32_t table[256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
    }
    crc = ~crc;
    for (const uint8_t *at = data; bytes--; at++) crc = crc >> 8 ^ table[(crc ^ *at) & 255];
    return ~crc;
}

/* Reading a file */

static bool has_rows(const Serving *s, int array) { return !s->arrays[array].at; }

static char *row_of(const Serving *s, int array, int symbol) {
    return s->bundle[array].data + symbol * s->arrays[array].bytes;
}

static bool has_row(const Symbol *symbol, int array) { return array < 64 && symbol->has_row >> array & 1; }

/* The bytes of a stored symbol with its rows. */
static size_t stored_bytes(const Serving *s, const char *stored) {
    Symbol symbol;
    memcpy(&symbol, stored, sizeof symbol);
    size_t bytes = sizeof symbol;
    for (int array = 0; array < ARRAYS; array++) bytes += has_row(&symbol, array) * s->arrays[array].bytes;
    return bytes;
}

static int by_name(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

/* Free all but the rows that `heir` shares. */
static void release(Serving *s, const Serving *heir) {
    if (!s) return;
    for (int array = 0; s->stored_count && array < ARRAYS; array++)
        if (has_rows(s, array) && !(heir && heir->bundle[array].data == s->bundle[array].data)) free(s->bundle[array].data);
    free(s->model_of);
    free(s->stored);
    free(s->file);
    free(s);
}

/* Read the whole file, and give its size without the checksum, or 0. */
static int64_t read_file(Serving *s, const char *path) {
    struct stat status;
    Header header;
    uint32_t checksum;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "rb");
    if (!file) return fail(path, strerror(errno));
    const char *fault = NULL;
    if (fstat(descriptor, &status) || !S_ISREG(status.st_mode) || fread(&header, sizeof header, 1, file) != 1 ||
        memcmp(header.magic, MAGIC, sizeof header.magic))
        fault = "it is not a file of `streamer export` or lob_save";
    else if (memcmp(header.build, BUILD, sizeof header.build))
        fault = "it belongs to another build of the library; run `streamer export` again";
    else if (!(s->file = zeros(status.st_size)))
        fault = "there is no memory for it";
    else if (fseek(file, 0, SEEK_SET) || fread(s->file, status.st_size, 1, file) != 1)
        fault = "it cannot be read whole";
    fclose(file);
    if (fault) return fail(path, fault);
    int64_t size = status.st_size - CHECKSUM_BYTES;
    memcpy(&checksum, s->file + size, CHECKSUM_BYTES);
    return checksum == crc32_of(0, s->file, size) ? size : fail(path, "it is damaged or cut short: its checksum fails");
}

static bool lies_within(int64_t at, int64_t count, int64_t bytes, int64_t end) {
    return at >= 0 && at <= end && at % 8 == 0 && count >= 0 && count <= (end - at) / bytes;
}

/* Find the parts of the file, and check that all lie within it. */
static bool find_parts(Serving *s, int64_t size) {
    const Header *header = s->header = (const Header *)s->file;
    int64_t end = header->symbols_at;
    int64_t models_at = sizeof(Header) + ARRAYS * sizeof(Array);
    if (end > size || header->models < 1 || !lies_within(models_at, header->models, sizeof(Model), end)) return false;
    int64_t markets_at = models_at + header->models * sizeof(Model);
    if (!lies_within(markets_at, header->markets, sizeof(Market), end)) return false;
    s->arrays = (const Array *)(header + 1);
    s->models = (const Model *)(s->file + models_at);
    s->markets = (const Market *)(s->file + markets_at);

    for (const Array *array = s->arrays; array < s->arrays + ARRAYS; array++)
        if (!lies_within(array->at, array->bytes, 1, array->at ? end : MOST_ROW_BYTES)) return false;
    for (const Model *model = s->models; model < s->models + header->models; model++)
        if (!lies_within(model->at, 1, 1, end) || model->id[sizeof model->id - 1]) return false;
    for (const Market *market = s->markets; market < s->markets + header->markets; market++)
        if (!lies_within(market->at, market->edges, 8, end) || market->pattern[TEXT_BYTES - 1]) return false;
    const Array *rules = &s->arrays[RULES_ARRAY];
    if (rules->at < markets_at + header->markets * (int64_t)sizeof(Market) || rules->bytes < BASE_WEIGHTS_AT + 8) return false;
    return has_rows(s, SERVING_ARRAY) && s->arrays[SERVING_ARRAY].bytes == SERVING_BYTES;
}

static bool find_symbols(Serving *s, int64_t size) {
    const char *at = s->file + s->header->symbols_at, *end = s->file + size;
    if (!(s->stored = calloc((end - at) / sizeof(Symbol) + 1, sizeof *s->stored))) return false;
    size_t count = 0;
    for (Symbol symbol; at < end; at += stored_bytes(s, at)) {
        if ((size_t)(end - at) < sizeof symbol || (size_t)(end - at) < stored_bytes(s, at)) return false;
        memcpy(&symbol, at, sizeof symbol);
        if (symbol.name[TEXT_BYTES - 1] || symbol.model < 0 || symbol.model >= s->header->models) return false;
        s->stored[count++] = at;
    }
    qsort(s->stored, count, sizeof *s->stored, by_name);
    if (!count || *s->stored[0]) return false;
    s->stored_count = count;
    return true;
}

static void put_address(char *place, const void *address) { memcpy(place, &address, sizeof address); }

/* The file as a Serving that has no rows yet, or NULL. */
static Serving *load(const char *path) {
    Serving *s = zeros(sizeof *s);
    int64_t size = s ? read_file(s, path) : fail(path, "there is no memory for it");
    if (size && !(find_parts(s, size) && find_symbols(s, size))) size = fail(path, "it is damaged");
    if (!size) {
        release(s, NULL);
        return NULL;
    }
    for (int array = 0; array < ARRAYS; array++) {
        memcpy(s->bundle[array].shape, s->arrays[array].shape, sizeof s->bundle[array].shape);
        if (!has_rows(s, array)) s->bundle[array].data = s->file + s->arrays[array].at;
    }
    put_address(s->bundle[RULES_ARRAY].data + BASE_WEIGHTS_AT, s->file + s->models[0].at);
    return s;
}

/* The symbols' rows */

/* Give a symbol its model and hours, and the file's rows. In a reload, `kept` has rows that stay. */
static void start_symbol(Serving *s, int number, const char *name, const Serving *kept) {
    const char **found = bsearch(&name, s->stored, s->stored_count, sizeof *s->stored, by_name);
    const char *at = found ? *found : s->stored[0];
    Symbol symbol;
    memcpy(&symbol, at, sizeof symbol);
    at += sizeof symbol;
    for (int array = 0; array < ARRAYS; array++) {
        if (!has_row(&symbol, array)) continue;
        bool is_wanted = !kept || (s->arrays[array].is_reloaded && s->bundle[array].data != kept->bundle[array].data);
        if (has_rows(s, array) && is_wanted) memcpy(row_of(s, array, number), at, s->arrays[array].bytes);
        at += s->arrays[array].bytes;
    }
    s->model_of[number] = symbol.model;
    char *serving = row_of(s, SERVING_ARRAY, number);
    put_address(serving + WEIGHTS_AT, s->file + s->models[symbol.model].at);
    memset(serving + EDGE_COUNT_AT, 0, sizeof(int64_t));
    for (const Market *market = s->markets; market < s->markets + s->header->markets; market++) {
        if (fnmatch(market->pattern, name, FNM_NOESCAPE)) continue;
        put_address(serving + EDGES_AT, s->file + market->at);
        memcpy(serving + EDGE_COUNT_AT, &market->edges, sizeof(int64_t));
        break;
    }
}

/* Move `count` items to new memory with room for more. On failure they stay where they are. */
static bool grow(void *place, size_t bytes, int count, int room) {
    void *old, *larger = zeros(bytes * room);
    if (!larger) return false;
    memcpy(&old, place, sizeof old);
    if (count) memcpy(larger, old, bytes * count);
    free(old);
    put_address(place, larger);
    return true;
}

/* Make room for so many symbols, of which `count` are there. The rows of `kept` stay where they fit. */
static bool make_room(Serving *s, int count, int room, const Serving *kept) {
    bool is_made = grow(&s->model_of, sizeof *s->model_of, count, room);
    for (int array = 0; is_made && array < ARRAYS; array++) {
        if (!has_rows(s, array)) continue;
        const Array *own = &s->arrays[array], *old = kept ? &kept->arrays[array] : NULL;
        if (old && !old->at && own->holds_for && own->holds_for == old->holds_for && own->bytes == old->bytes)
            s->bundle[array].data = kept->bundle[array].data;
        else
            is_made = grow(&s->bundle[array].data, own->bytes, count, room);
        if (is_made) s->bundle[array].shape[0] = room;
    }
    return is_made;
}

/* Reloads */

/* What this tick uses. It takes up a reload if one waits, which costs one exchange of a pointer. */
static Serving *current(lob *l) {
    if (atomic_load_explicit(&l->waiting, memory_order_relaxed)) {
        Serving *newer = atomic_exchange(&l->waiting, NULL);
        if (newer) l->ticking = newer;
    }
    return l->ticking;
}

/* Under the lock: withdraw an offer that no tick has taken, or else free what it replaced. A tick
 * takes one only as it begins, so by then none uses the earlier one. */
static void settle(lob *l) {
    if (!l->offered) return;
    if (atomic_exchange(&l->waiting, NULL)) {
        release(l->offered, l->settled);
    } else {
        release(l->settled, l->offered);
        l->settled = l->offered;
    }
    l->offered = NULL;
}

/* On the ticks' thread: take the lock, with only the newest models left. */
static Serving *lock_newest(lob *l) {
    pthread_mutex_lock(&l->lock);
    current(l);
    settle(l);
    return l->settled;
}

int lob_reload(lob *l, const char *path) {
    if (!l || !path) return fail("lob_reload", "a pointer is null"), LOB_BAD_ARGUMENT;
    Serving *s = load(path);
    if (!s) return LOB_FAILED;
    pthread_mutex_lock(&l->lock);
    Serving *newest = l->offered ? l->offered : l->settled;
    bool is_ready = s->header->events == newest->header->events || fail(path, "it has another sample or pause_minutes");
    /* An offer that still waits is withdrawn only once this one is sure to replace it. */
    Serving *withdrawn = is_ready ? atomic_exchange(&l->waiting, NULL) : NULL;
    if (is_ready && !withdrawn) settle(l);
    is_ready = is_ready && (make_room(s, 0, l->room, l->settled) || fail(path, "there is no memory for it"));
    if (is_ready) {
        for (int number = 0; number < l->symbols; number++) start_symbol(s, number, l->names[number], l->settled);
        release(withdrawn, l->settled);
        l->offered = s;
        atomic_store(&l->waiting, s);
    } else {
        release(s, l->settled);
        if (withdrawn) atomic_store(&l->waiting, withdrawn);
    }
    pthread_mutex_unlock(&l->lock);
    return is_ready ? LOB_OK : LOB_FAILED;
}

/* Handles */

lob *lob_open(const char *path) {
    const char *missing = MISSING_EXTENSION;
    if (!path) return fail("lob_open", "the path is null"), NULL;
    if (missing) return fail(missing, "this processor lacks it; run `streamer export` here, or give it --cpu"), NULL;
    Serving *s = load(path);
    if (!s) return NULL;
    lob *l = zeros(sizeof *l);
    if (!l || pthread_mutex_init(&l->lock, NULL)) {
        release(s, NULL);
        free(l);
        return fail(path, "there is no memory for it"), NULL;
    }
    l->ticking = l->settled = s;
    return l;
}

void lob_close(lob *l) {
    if (!l) return;
    release(lock_newest(l), NULL);
    pthread_mutex_unlock(&l->lock);
    pthread_mutex_destroy(&l->lock);
    while (l->symbols) free(l->names[--l->symbols]);
    free(l->names);
    free(l);
}

static int number_of(const lob *l, const char *name) {
    for (int number = 0; number < l->symbols; number++)
        if (!strcmp(l->names[number], name)) return number;
    return -1;
}

int lob_symbol(lob *l, const char *name) {
    if (!l || !name) return fail("lob_symbol", "a pointer is null"), -1;
    if (!*name || strnlen(name, TEXT_BYTES) == TEXT_BYTES) return fail("lob_symbol", "the name is empty or too long"), -1;
    int number = number_of(l, name);
    if (number >= 0) return number;
    Serving *s = lock_newest(l);
    int room = l->room + l->room / 2 + 1;
    if (l->symbols == l->room && grow(&l->names, sizeof *l->names, l->symbols, room) && make_room(s, l->symbols, room, NULL))
        l->room = room;
    if (l->symbols < l->room && (l->names[l->symbols] = strdup(name))) {
        number = l->symbols++;
        start_symbol(s, number, name, NULL);
    } else {
        fail(name, "there is no memory for this symbol");
    }
    pthread_mutex_unlock(&l->lock);
    return number;
}

/* Saving */

typedef struct { FILE *file; uint32_t checksum; } Draft;

static void append(Draft *draft, const void *data, size_t bytes) {
    draft->checksum = crc32_of(draft->checksum, data, bytes);
    fwrite(data, 1, bytes, draft->file);
}

/* The file as it was read, but with the symbols that have been served as they are now. */
static bool write_state(const lob *l, const Serving *s, FILE *file) {
    Draft draft = {file, 0};
    append(&draft, s->file, s->header->symbols_at);
    for (size_t place = 0; place < s->stored_count; place++)
        if (number_of(l, s->stored[place]) < 0) append(&draft, s->stored[place], stored_bytes(s, s->stored[place]));
    for (int number = 0; number < l->symbols; number++) {
        Symbol symbol = {.model = s->model_of[number]};
        strcpy(symbol.name, l->names[number]);
        for (int array = 0; array < 64 && array < ARRAYS; array++) symbol.has_row |= (uint64_t)has_rows(s, array) << array;
        append(&draft, &symbol, sizeof symbol);
        for (int array = 0; array < ARRAYS; array++)
            if (has_row(&symbol, array)) append(&draft, row_of(s, array, number), s->arrays[array].bytes);
    }
    fwrite(&draft.checksum, 1, CHECKSUM_BYTES, file);
    return !fflush(file) && !ferror(file) && !fsync(fileno(file));
}

int lob_save(lob *l, const char *path) {
    if (!l || !path) return fail("lob_save", "a pointer is null"), LOB_BAD_ARGUMENT;
    char draft[4200];
    snprintf(draft, sizeof draft, "%.4100s.%ld-%p.draft", path, (long)getpid(), (void *)l);
    FILE *file = fopen(draft, "wb");
    if (!file) return fail(path, strerror(errno)), LOB_FAILED;
    bool is_written = write_state(l, lock_newest(l), file);
    pthread_mutex_unlock(&l->lock);
    if (fclose(file) == 0 && is_written && rename(draft, path) == 0) return LOB_OK;
    fail(path, strerror(errno));
    unlink(draft);
    return LOB_FAILED;
}

/* Ticks */

static int check(const lob *l, int symbol, int64_t ts_ns) {
    if (!l) return LOB_BAD_ARGUMENT;
    if (symbol < 0 || symbol >= l->symbols) return LOB_BAD_SYMBOL;
    return ts_ns < EARLIEST_NS || ts_ns > LATEST_NS ? LOB_BAD_TIME : LOB_OK;
}

int lob_update(lob *l, int symbol, int64_t ts_ns, const double *bids, int bid_levels, const double *asks,
               int ask_levels, lob_prediction *out) {
    int64_t code = check(l, symbol, ts_ns);
    void *raised;
    if (code) return code;
    if (!out || bid_levels < 0 || ask_levels < 0 || (bid_levels && !bids) || (ask_levels && !asks)) return LOB_BAD_ARGUMENT;
    Serving *s = current(l);
    if (lob_py_update(&code, &raised, s->bundle, symbol, ts_ns, bids, bid_levels, asks, ask_levels, out)) return LOB_FAILED;
    if (code == LOB_PREDICTED) {
        out->symbol = l->names[symbol];
        memcpy(out->model, s->models[s->model_of[symbol]].id, sizeof out->model);
    }
    return code;
}

int lob_trade(lob *l, int symbol, int64_t ts_ns, double price, double size, int side) {
    int64_t code = check(l, symbol, ts_ns);
    void *raised;
    if (code) return code;
    if (side < LOB_SELL || side > LOB_BUY) return LOB_BAD_ARGUMENT;
    return lob_py_trade(&code, &raised, current(l)->bundle, symbol, ts_ns, price, size, side) ? LOB_FAILED : code;
}

int lob_signal(lob *l, int symbol, int64_t ts_ns, const char *name, double value) {
    int64_t code = check(l, symbol, ts_ns), words[SIGNAL_NAME_BYTES / 8] = {0};
    void *raised;
    if (code) return code;
    size_t bytes = name ? strnlen(name, SIGNAL_NAME_BYTES + 1) : 0, ending = strlen(REFERENCE_ENDING);
    if (!bytes || bytes > SIGNAL_NAME_BYTES) return LOB_BAD_ARGUMENT;
    memcpy(words, name, bytes);
    bool is_reference = bytes >= ending && !strcasecmp(name + bytes - ending, REFERENCE_ENDING);
    double kind = is_reference ? REFERENCE_PRICE : PLAIN_SIGNAL;
    return lob_py_signal(&code, &raised, current(l)->bundle, symbol, ts_ns, words, value, kind) ? LOB_FAILED : code;
}

int lob_gap(lob *l, int symbol) {
    int64_t code = check(l, symbol, EARLIEST_NS);
    void *raised;
    if (code) return code;
    return lob_py_gap(&code, &raised, current(l)->bundle, symbol) ? LOB_FAILED : code;
}
