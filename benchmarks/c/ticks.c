/* Times the exported library's tick beside ONNX Runtime's bare call, both from C.
 *
 *     ticks FILE OTHER_FILE BOOKS GRAPH...
 *
 * BOOKS holds BOOKS_COUNT books, each as ten bids and then ten asks. Each line printed is a name and
 * its microseconds in one round.
 */
#include <assert.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "lob.h"

enum { BOOKS_COUNT = 20000, ROUNDS = 15, TAIL_TICKS = 100000, TAIL_ROUNDS = 5 };
static double books[BOOKS_COUNT][40];
static int64_t market_ns = 1800000000000000000;
static const OrtApi *ort;
static lob *forecaster;
static int symbol;
static char **files;
static atomic_int is_reloading;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int tick(int number) {
    static lob_prediction prediction;
    const double *book = books[number % BOOKS_COUNT];
    market_ns += 10000000;
    return lob_update(forecaster, symbol, market_ns, book, 10, book + 20, 10, &prediction);
}

typedef struct { OrtSession *session; OrtIoBinding *binding; } Peer;

/* Bind a tensor of its own to each input, or to each output, so that a call allocates none. */
static void bind(Peer peer, int is_input) {
    OrtAllocator *allocator;
    size_t count;
    assert(!ort->GetAllocatorWithDefaultOptions(&allocator));
    assert(!(is_input ? ort->SessionGetInputCount : ort->SessionGetOutputCount)(peer.session, &count));
    for (size_t end = 0; end < count; end++) {
        char *name;
        OrtTypeInfo *type;
        const OrtTensorTypeAndShapeInfo *tensor;
        size_t axes, floats;
        int64_t shape[3];
        OrtValue *value;
        float *data;
        assert(!(is_input ? ort->SessionGetInputName : ort->SessionGetOutputName)(peer.session, end, allocator, &name));
        assert(!(is_input ? ort->SessionGetInputTypeInfo : ort->SessionGetOutputTypeInfo)(peer.session, end, &type));
        assert(!ort->CastTypeInfoToTensorInfo(type, &tensor) && !ort->GetDimensionsCount(tensor, &axes));
        assert(!ort->GetDimensions(tensor, shape, axes) && !ort->GetTensorShapeElementCount(tensor, &floats));
        assert(!ort->CreateTensorAsOrtValue(allocator, shape, axes, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
        assert(!ort->GetTensorMutableData(value, (void **)&data));
        while (floats--) data[floats] = rand() / (float)RAND_MAX - 0.5f;
        assert(!(is_input ? ort->BindInput : ort->BindOutput)(peer.binding, name, value));
    }
}

static Peer open_peer(OrtEnv *environment, const char *path) {
    Peer peer;
    OrtSessionOptions *options;
    assert(!ort->CreateSessionOptions(&options) && !ort->SetIntraOpNumThreads(options, 1));
    assert(!ort->SetSessionGraphOptimizationLevel(options, ORT_ENABLE_ALL));
    assert(!ort->CreateSession(environment, path, options, &peer.session));
    assert(!ort->CreateIoBinding(peer.session, &peer.binding));
    bind(peer, 1);
    bind(peer, 0);
    return peer;
}

static void *keep_reloading(void *unused) {
    for (int round = 0; is_reloading; round++) {
        assert(lob_reload(forecaster, files[round % 2]) == LOB_OK);
        usleep(100000);
    }
    return unused;
}

static int rising(const void *one, const void *other) { return *(const int *)one - *(const int *)other; }

/* Each tick by itself, at 100,000 a second. */
static void time_tail(const char *name, int reloads) {
    static int taken[TAIL_TICKS];
    pthread_t thread;
    is_reloading = reloads;
    pthread_create(&thread, NULL, keep_reloading, NULL);
    int64_t due = now_ns(), started;
    for (int number = 0; number < TAIL_TICKS; number++) {
        due += 10000;
        while ((started = now_ns()) < due) {}
        assert(tick(number) == LOB_PREDICTED);
        taken[number] = now_ns() - started;
    }
    is_reloading = 0;
    pthread_join(thread, NULL);
    qsort(taken, TAIL_TICKS, sizeof *taken, rising);
    printf("%s_median %g\n%s_p99 %g\n", name, taken[TAIL_TICKS / 2] / 1e3, name, taken[TAIL_TICKS * 99 / 100] / 1e3);
}

int main(int argc, char **argv) {
    files = argv + 1;
    assert(fread(books, sizeof books, 1, fopen(argv[3], "rb")) == 1);
    forecaster = lob_open(files[0]);
    symbol = lob_symbol(forecaster, "A");
    for (int number = 0; number < BOOKS_COUNT; number++) tick(number);
    OrtEnv *environment;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    assert(!ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "peer", &environment));
    Peer peers[argc];
    for (int graph = 4; graph < argc; graph++) peers[graph] = open_peer(environment, argv[graph]);

    for (int round = 0; round < ROUNDS; round++) {
        int64_t started = now_ns();
        for (int number = 0; number < BOOKS_COUNT; number++) assert(tick(number) == LOB_PREDICTED);
        printf("ours %g\n", (now_ns() - started) / 1e3 / BOOKS_COUNT);
        for (int graph = 4; graph < argc; graph++) {
            started = now_ns();
            for (int call = 0; call < BOOKS_COUNT / 4; call++)
                assert(!ort->RunWithBinding(peers[graph].session, NULL, peers[graph].binding));
            printf("peer_%d %g\n", graph, (now_ns() - started) / 1e3 / (BOOKS_COUNT / 4));
        }
    }
    for (int round = 0; round < TAIL_ROUNDS; round++) {
        time_tail("quiet", 0);
        time_tail("reloading", 1);
    }
}
