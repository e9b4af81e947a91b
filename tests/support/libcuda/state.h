/* What the files of the stand-in driver share. ../driver.py says what it is for.
 *
 * One mutex guards all state. A call takes it with ENTER, and drops it only while it waits. The
 * objects behind handles are never freed, so that a stale handle is an error and not a crash.
 */

#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#pragma GCC visibility push(hidden)

enum { MOST_CARDS = 8, MULTIPROCESSORS = 16, DEFAULT_SHARED_BYTES = 48 << 10 };

typedef enum { DESTROYED, CARD, STREAM, EVENT, LIBRARY, KERNEL, FUNCTION, GRAPH, EXECUTABLE } Kind;

typedef struct Object {
    Kind kind;
    struct Object *older;
} Object;

/* A card, which is also its primary context. There are no other contexts. */
typedef struct CUctx_st {
    Object object;
    char name[64];
    int index, major, minor, shared_bytes;
    size_t memory_bytes, allocated_bytes, stack_bytes;
    CUresult fault;
    CUstream legacy_stream;
} Card;

typedef enum { COPY, FILL, LAUNCH, HOST_FUNCTION, RECORD, WAIT, WAIT_VALUE } Action;

/* One step of a stream or a graph. Its pointers are as `reach` gives them. */
typedef struct Work {
    Action action;
    struct Work *next;
    char *target, *source;
    size_t nbytes, width; /* The width is that of a fill's value. */
    uint32_t value;
    char *owned; /* A launch's description, or the copy of a pageable source. */
    bool cooperative;
    CUhostFn function;
    void *argument;
    CUevent event;
    CUstream stream; /* A wait lasts until this stream has finished `count` steps. */
    uint64_t count;
} Work;

/* devices.c */
extern pthread_mutex_t mutex;
extern Card cards[MOST_CARDS];
extern int card_count;
typedef enum { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT } Needs;
CUresult admit(const char *call, Needs needs);
Card *current(void);
void *new_object(Kind kind, size_t nbytes);
CUresult check_handle(const void *handle, Kind kind);
CUresult check_device(CUdevice device);
/* Logs the present call. The format gives the other members of a JSON object. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void note_as(const char *call, Card *card, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
CUresult refuse(CUresult result, const char *why, ...) __attribute__((format(printf, 2, 3)));

/* memory.c */
CUresult allocate_on_card(CUdeviceptr *address, size_t nbytes);
CUresult prepare_copy(Work *work, CUdeviceptr target, CUdeviceptr source, size_t nbytes);
CUresult prepare_fill(Work *work, CUdeviceptr target, uint32_t value, size_t width, size_t count);
/* Where the bytes at an address that the driver gave out really are. */
CUresult reach(char **bytes, CUdeviceptr address, size_t nbytes);

/* streams.c */
void start_engine(void);
CUstream new_stream(Card *card, unsigned flags, int priority);
/* Replaces a default stream's handle with that stream, and refuses one of another context. */
CUresult own_stream(CUstream *stream);
/* What the log calls a stream: its handle, or 1 for the legacy default stream. */
size_t name_of(CUstream stream);
void enqueue(CUstream stream, Work work);
CUresult finish_stream(CUstream stream);
CUresult finish_card(Card *card);

/* kernels.c */
CUresult prepare_launch(Work *work, const CUlaunchConfig *config, CUfunction function,
                        void **parameters, void **extra);

static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

#define TRY(call)                 \
    do {                          \
        CUresult failed = (call); \
        if (failed)               \
            return failed;        \
    } while (0)

#define LOCK_UNTIL_RETURN                                            \
    pthread_mutex_t *held __attribute__((cleanup(unlock))) = &mutex; \
    pthread_mutex_lock(held)

#define ENTER(needs)   \
    LOCK_UNTIL_RETURN; \
    TRY(admit(__func__, NEEDS_##needs))

#pragma GCC visibility pop
