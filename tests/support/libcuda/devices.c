/* Starting the driver, its log, its cards and their contexts. */

#include "state.h"

#include <dlfcn.h>
#include <stdarg.h>

enum { DRIVER_VERSION = 13000, MOST_PUSHES = 64 };

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Card cards[MOST_CARDS];
int card_count;

static bool started, forked;
static Object *newest_object;
static FILE *log_file;
static char *log_text;
static size_t log_size;

static __thread const char *present_call;
static __thread Card *pushed[MOST_PUSHES];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;

Card *current(void) { return depth ? pushed[depth - 1] : NULL; }

static void write_entry(const char *call, Card *card, const char *format, va_list arguments) {
    if (!log_file)
        log_file = open_memstream(&log_text, &log_size);
    fprintf(log_file, "{\"call\": \"%s\", \"card\": %d, ", call, card ? card->index : -1);
    vfprintf(log_file, format, arguments);
    fputs("}\n", log_file);
}

void note_as(const char *call, Card *card, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_entry(call, card, format, arguments);
    va_end(arguments);
}

void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_entry(present_call, current(), format, arguments);
    va_end(arguments);
}

CUresult refuse(CUresult result, const char *why, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, why);
    vsnprintf(text, sizeof text, why, arguments);
    va_end(arguments);
    note("\"refused\": %d, \"why\": \"%s\"", result, text);
    return result;
}

/* Copies as much of the log from `start` on as fits, and returns how much that was. */
size_t stand_in_read_log(size_t start, char *target, size_t room) {
    LOCK_UNTIL_RETURN;
    if (!log_file)
        return 0;
    fflush(log_file);
    size_t nbytes = log_size - start < room ? log_size - start : room;
    memcpy(target, log_text + start, nbytes);
    return nbytes;
}

static char refused_calls[64];
static CUresult their_error;

/* Calls whose names begin like this fail with this error, until it is set to CUDA_SUCCESS. */
CUresult stand_in_refuse(const char *calls, CUresult error) {
    LOCK_UNTIL_RETURN;
    snprintf(refused_calls, sizeof refused_calls, "%s", calls);
    their_error = error;
    return CUDA_SUCCESS;
}

CUresult admit(const char *call, Needs needs) {
    present_call = call;
    if (their_error && !strncmp(call, refused_calls, strlen(refused_calls)))
        return refuse(their_error, "the test said so");
    if (needs != NEEDS_NOTHING && (!started || forked))
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs != NEEDS_CONTEXT)
        return CUDA_SUCCESS;
    if (!current())
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    return current()->fault;
}

void *new_object(Kind kind, size_t nbytes) {
    Object *object = calloc(1, nbytes);
    *object = (Object){kind, newest_object}; /* The list tells a leak checker that it is kept. */
    return newest_object = object;
}

CUresult check_handle(const void *handle, Kind kind) {
    if (handle && ((const Object *)handle)->kind == kind)
        return CUDA_SUCCESS;
    return refuse(CUDA_ERROR_INVALID_HANDLE, "%p is destroyed, or of another kind", handle);
}

CUresult check_device(CUdevice device) {
    if (device >= 0 && device < card_count)
        return CUDA_SUCCESS;
    return refuse(CUDA_ERROR_INVALID_DEVICE, "there is no card %d", device);
}

/* ../driver.py generates a caller of this for each function of cuda.h that these files lack. */
CUresult stand_in_lacks(const char *call) {
    LOCK_UNTIL_RETURN;
    present_call = call;
    return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks this call");
}

static CUresult unknown_call(void) { return stand_in_lacks("a call that is not in cuda.h"); }

/* Only CUDA's runtime library wants these private tables. numba tries to start it, and does without
 * if it cannot, so this is not logged as a refusal. */
CUresult cuGetExportTable(const void **table, const CUuuid *which) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* The next three are later versions of calls, with more arguments than the first had. */
static CUresult contexts_of(CUstream stream, CUcontext *context, void **green_context) {
    if (green_context)
        *green_context = NULL;
    return cuStreamGetCtx(stream, context);
}

static CUresult device_of(CUdevice *device, CUcontext context) {
    LOCK_UNTIL_RETURN;
    TRY(admit("cuCtxGetDevice", context ? NEEDS_INIT : NEEDS_CONTEXT));
    *device = (context ?: current())->index;
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUcontext context) {
    LOCK_UNTIL_RETURN;
    TRY(admit("cuCtxSynchronize", context ? NEEDS_INIT : NEEDS_CONTEXT));
    note("\"stream\": null");
    return finish_card(context ?: current());
}

/* NVIDIA's libraries find every other function through this, by its name without a version. */
CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *found = dlsym(self, second) ?: dlsym(self, name) ?: (void *)unknown_call;
    dlclose(self);
    if (version >= 12050 && !strcmp(name, "cuStreamGetCtx"))
        *found = contexts_of;
    if (version >= 13000 && !strcmp(name, "cuCtxGetDevice"))
        *found = device_of;
    if (version >= 13000 && !strcmp(name, "cuCtxSynchronize"))
        *found = synchronize;
    if (status)
        *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

static void before_fork(void) { pthread_mutex_lock(&mutex); }

static void in_parent(void) { pthread_mutex_unlock(&mutex); }

static void in_child(void) {
    forked = true;
    pthread_mutex_unlock(&mutex);
}

static void read_cards(const char *text) {
    for (int used; card_count < MOST_CARDS; card_count++, text += used) {
        Card *card = &cards[card_count];
        if (sscanf(text, "%63[^,],%d.%d,%d,%zu;%n", card->name, &card->major, &card->minor,
                   &card->shared_bytes, &card->memory_bytes, &used) != 5)
            return;
        card->object.kind = CARD;
        card->index = card_count;
        card->stack_bytes = 1024;
        card->legacy_stream = new_stream(card, CU_STREAM_DEFAULT, 0);
    }
}

CUresult cuInit(unsigned flags) {
    ENTER(NOTHING);
    if (forked)
        return CUDA_ERROR_NOT_INITIALIZED;
    const char *connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    note("\"connections\": %s", connections ?: "null");
    if (!started) {
        read_cards(getenv("STAND_IN_CARDS") ?: "");
        if (!card_count)
            return CUDA_ERROR_NO_DEVICE;
        pthread_atfork(before_fork, in_parent, in_child);
        start_engine();
        started = true;
    }
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

/* ../driver.py generates this from cuda.h too. */
const char *stand_in_error_name(int error);

CUresult cuGetErrorName(CUresult error, const char **name) {
    return (*name = stand_in_error_name(error)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int *count) {
    ENTER(INIT);
    *count = card_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(INIT);
    return check_device(*device = ordinal);
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    ENTER(INIT);
    TRY(check_device(device));
    snprintf(name, room, "%s", cards[device].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER(INIT);
    memset(uuid, device + 1, sizeof *uuid);
    return check_device(device);
}

CUresult cuDeviceTotalMem(size_t *nbytes, CUdevice device) {
    ENTER(INIT);
    TRY(check_device(device));
    *nbytes = cards[device].memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER(INIT);
    TRY(check_device(device));
    Card *card = &cards[device];
#define ANSWER(name, answer)         \
    case CU_DEVICE_ATTRIBUTE_##name: \
        *value = answer;             \
        return CUDA_SUCCESS
    switch (attribute) {
        ANSWER(COMPUTE_CAPABILITY_MAJOR, card->major);
        ANSWER(COMPUTE_CAPABILITY_MINOR, card->minor);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, DEFAULT_SHARED_BYTES);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, card->shared_bytes);
        ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, card->shared_bytes + 1024 * (card->major > 7));
        ANSWER(MULTIPROCESSOR_COUNT, MULTIPROCESSORS);
        ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, 1024);
        ANSWER(MAX_THREADS_PER_BLOCK, 1024);
        ANSWER(MAX_REGISTERS_PER_BLOCK, 65536);
        ANSWER(MAX_BLOCK_DIM_X, 1024);
        ANSWER(MAX_BLOCK_DIM_Y, 1024);
        ANSWER(MAX_BLOCK_DIM_Z, 64);
        ANSWER(MAX_GRID_DIM_X, INT32_MAX);
        ANSWER(MAX_GRID_DIM_Y, 65535);
        ANSWER(MAX_GRID_DIM_Z, 65535);
        ANSWER(WARP_SIZE, 32);
        ANSWER(CLOCK_RATE, 1500000);
        ANSWER(MEMORY_CLOCK_RATE, 5000000);
        ANSWER(GLOBAL_MEMORY_BUS_WIDTH, 256);
        ANSWER(PCI_BUS_ID, device + 1);
        ANSWER(PCI_DEVICE_ID, 0);
        ANSWER(PCI_DOMAIN_ID, 0);
        ANSWER(UNIFIED_ADDRESSING, 1);
        ANSWER(CAN_MAP_HOST_MEMORY, 1);
        ANSWER(MANAGED_MEMORY, 1);
        ANSWER(CONCURRENT_MANAGED_ACCESS, 1);
        ANSWER(COOPERATIVE_LAUNCH, 1);
        ANSWER(CLUSTER_LAUNCH, card->major >= 9);
        ANSWER(MEMORY_POOLS_SUPPORTED, 0);
        ANSWER(PAGEABLE_MEMORY_ACCESS, 0);
        ANSWER(INTEGRATED, 0);
        ANSWER(MPS_ENABLED, 0);
    default:
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute);
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(INIT);
    TRY(check_device(device));
    const char *connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    note("\"device\": %d, \"connections\": %s", device, connections ?: "null");
    *context = &cards[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER(INIT);
    return check_device(device);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(INIT);
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(INIT);
    TRY(check_handle(context, CARD));
    if (depth == MOST_PUSHES)
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and never popped");
    pushed[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER(INIT);
    if (!depth)
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (context)
        *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(INIT);
    if (context)
        TRY(check_handle(context, CARD));
    if (depth)
        depth--;
    if (context)
        pushed[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return device_of(device, NULL); }

CUresult cuCtxSynchronize(void) { return synchronize(NULL); }

CUresult cuCtxGetStreamPriorityRange(int *lowest, int *highest) {
    ENTER(CONTEXT);
    *lowest = 0;
    *highest = -5;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    ENTER(CONTEXT);
    if (limit != CU_LIMIT_STACK_SIZE)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks limit %d", limit);
    *value = current()->stack_bytes;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER(CONTEXT);
    Card *card = current();
    if (limit != CU_LIMIT_STACK_SIZE)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks limit %d", limit);
    if (value > 512 << 10)
        return refuse(CUDA_ERROR_INVALID_VALUE, "a thread has at most 512 KiB of local memory");
    if (value * 1024 * MULTIPROCESSORS > card->memory_bytes - card->allocated_bytes)
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "no room for stacks of %zu bytes", value);
    note("\"stack_bytes\": %zu", card->stack_bytes = value);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
