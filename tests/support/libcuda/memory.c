/* Allocations, copies and fills.
 *
 * The host cannot touch a card's memory: its addresses are mapped without access, and the bytes are
 * kept elsewhere. Pages take room only once they are written, so a card can be larger than the host.
 */

#include "state.h"

#include <sys/mman.h>

typedef enum { DEVICE, PINNED, REGISTERED, MANAGED } Place;

typedef struct Allocation {
    struct Allocation *next;
    Place place;
    Card *card;
    CUdeviceptr address;
    size_t nbytes;
    char *bytes;
} Allocation;

static Allocation *allocations;

static Allocation *find(CUdeviceptr address) {
    Allocation *each = allocations;
    while (each && address - each->address >= each->nbytes)
        each = each->next;
    return each;
}

static bool is_on_card(Place place) { return place == DEVICE || place == MANAGED; }

static void remember(Place place, void *address, size_t nbytes, char *bytes) {
    Allocation *made = malloc(sizeof *made);
    *made = (Allocation){allocations, place, current(), (CUdeviceptr)address, nbytes, bytes};
    allocations = made;
    note("\"address\": %llu, \"nbytes\": %zu", made->address, nbytes);
}

static void *map(size_t nbytes, int access) {
    return mmap(NULL, nbytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static CUresult allocate(Place place, CUdeviceptr *address, size_t nbytes) {
    Card *card = current();
    if (!nbytes)
        return refuse(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
    if (place == DEVICE && nbytes > card->memory_bytes - card->allocated_bytes)
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "no room on the card for %zu bytes", nbytes);
    char *bytes = map(nbytes, PROT_READ | PROT_WRITE);
    void *start = place == DEVICE ? map(nbytes, PROT_NONE) : bytes;
    if (bytes == MAP_FAILED || start == MAP_FAILED)
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "no room on the host for %zu bytes", nbytes);
    if (place == DEVICE)
        card->allocated_bytes += nbytes;
    remember(place, start, nbytes, bytes);
    *address = (CUdeviceptr)start;
    return CUDA_SUCCESS;
}

/* Like the real driver's, this first waits for all the work on the card. */
static CUresult release(CUdeviceptr address, bool on_card) {
    Allocation *found = find(address), **link = &allocations;
    if (!found || found->address != address || is_on_card(found->place) != on_card)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%#llx is no such allocation", address);
    while (*link != found)
        link = &(*link)->next;
    *link = found->next;
    note("\"address\": %llu, \"nbytes\": %zu", address, found->nbytes);
    CUresult result = finish_card(found->card);
    if (found->place == DEVICE) {
        found->card->allocated_bytes -= found->nbytes;
        munmap((void *)address, found->nbytes);
    }
    if (found->place != REGISTERED)
        munmap(found->bytes, found->nbytes);
    free(found);
    return result;
}

CUresult allocate_on_card(CUdeviceptr *address, size_t nbytes) {
    return allocate(DEVICE, address, nbytes);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t nbytes) {
    ENTER(CONTEXT);
    return allocate(DEVICE, address, nbytes);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t nbytes, unsigned flags) {
    ENTER(CONTEXT);
    return allocate(MANAGED, address, nbytes);
}

CUresult cuMemHostAlloc(void **address, size_t nbytes, unsigned flags) {
    ENTER(CONTEXT);
    return allocate(PINNED, (CUdeviceptr *)address, nbytes);
}

CUresult cuMemHostRegister(void *address, size_t nbytes, unsigned flags) {
    ENTER(CONTEXT);
    if (find((CUdeviceptr)address))
        return refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "%p is pinned", address);
    remember(REGISTERED, address, nbytes, address);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(CONTEXT);
    return release(address, true);
}

CUresult cuMemFreeHost(void *address) {
    ENTER(CONTEXT);
    return release((CUdeviceptr)address, false);
}

CUresult cuMemHostUnregister(void *address) {
    ENTER(CONTEXT);
    return release((CUdeviceptr)address, false);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER(CONTEXT);
    *total = current()->memory_bytes;
    *available = *total - current()->allocated_bytes;
    return CUDA_SUCCESS;
}

CUresult reach(char **bytes, CUdeviceptr address, size_t nbytes) {
    Allocation *found = find(address);
    if (!found || nbytes > found->address + found->nbytes - address)
        return refuse(CUDA_ERROR_INVALID_VALUE, "no allocation has %zu bytes at %#llx", nbytes,
                      address);
    *bytes = found->bytes + (address - found->address);
    return CUDA_SUCCESS;
}

/* Reads memory as it is now, in no stream's order. */
CUresult stand_in_peek(char *target, CUdeviceptr address, size_t nbytes) {
    ENTER(INIT);
    char *bytes;
    TRY(reach(&bytes, address, nbytes));
    memcpy(target, bytes, nbytes);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
    ENTER(CONTEXT);
    char *bytes;
    return reach(&bytes, *address = (CUdeviceptr)host, 1);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *nbytes, CUdeviceptr address) {
    ENTER(CONTEXT);
    Allocation *found = find(address);
    if (!found)
        return refuse(CUDA_ERROR_NOT_FOUND, "no allocation has %#llx", address);
    if (start)
        *start = found->address;
    if (nbytes)
        *nbytes = found->nbytes;
    return CUDA_SUCCESS;
}

/* An address that the driver does not know gets the answers that mean "none". */
static CUresult describe(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Allocation *found = find(address);
#define ANSWER(name, type, answer, none)        \
    case CU_POINTER_ATTRIBUTE_##name:           \
        *(type *)value = found ? answer : none; \
        return CUDA_SUCCESS
    switch (attribute) {
        ANSWER(CONTEXT, CUcontext, found->card, NULL);
        ANSWER(DEVICE_ORDINAL, int, found->card->index, CU_DEVICE_INVALID);
        ANSWER(MEMORY_TYPE, unsigned,
               is_on_card(found->place) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST, 0);
        ANSWER(IS_MANAGED, unsigned, found->place == MANAGED, 0);
        ANSWER(DEVICE_POINTER, CUdeviceptr, address, 0);
        ANSWER(HOST_POINTER, CUdeviceptr, found->place == DEVICE ? 0 : address, 0);
        ANSWER(RANGE_START_ADDR, CUdeviceptr, found->address, 0);
        ANSWER(RANGE_SIZE, size_t, found->nbytes, 0);
    default:
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute);
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(INIT);
    return find(address) ? describe(value, attribute, address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    ENTER(INIT);
    for (unsigned i = 0; i < count; i++)
        TRY(describe(values[i], attributes[i], address));
    return CUDA_SUCCESS;
}

/* An address that the driver does not know is taken for the host's pageable memory. */
CUresult prepare_copy(Work *work, CUdeviceptr target, CUdeviceptr source, size_t nbytes) {
    *work = (Work){COPY, .target = (char *)target, .source = (char *)source, .nbytes = nbytes};
    if (find(target))
        TRY(reach(&work->target, target, nbytes));
    return find(source) ? reach(&work->source, source, nbytes) : CUDA_SUCCESS;
}

CUresult prepare_fill(Work *work, CUdeviceptr target, uint32_t value, size_t width, size_t count) {
    *work = (Work){FILL, .value = value, .width = width, .nbytes = width * count};
    if ((width != 1 && width != 2 && width != 4) || target % width)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%zu-byte values cannot fill %#llx", width, target);
    return count ? reach(&work->target, target, work->nbytes) : CUDA_SUCCESS;
}

/* Which ends of a copy must be memory that the driver gave out, and whether the caller waits. */
enum { TO_CARD = 1, FROM_CARD = 2, BLOCKING = 4 };

static CUresult copy(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream,
                     int flags) {
    Work work;
    TRY(own_stream(&stream));
    if (!nbytes)
        return CUDA_SUCCESS;
    if ((flags & TO_CARD && !find(target)) || (flags & FROM_CARD && !find(source)))
        return refuse(CUDA_ERROR_INVALID_VALUE, "the device's end of the copy is not allocated");
    TRY(prepare_copy(&work, target, source, nbytes));
    /* The real driver too is done with pageable memory by the time that the call returns. */
    if (!find(source))
        work.source = work.owned = memcpy(malloc(nbytes), work.source, nbytes);
    note("\"stream\": %zu, \"target\": %llu, \"source\": %llu, \"nbytes\": %zu", name_of(stream),
         target, source, nbytes);
    enqueue(stream, work);
    return flags & BLOCKING || !find(target) ? finish_stream(stream) : CUDA_SUCCESS;
}

static CUresult fill(CUdeviceptr target, uint32_t value, size_t width, size_t count,
                     CUstream stream) {
    Work work;
    TRY(own_stream(&stream));
    TRY(prepare_fill(&work, target, value, width, count));
    note("\"stream\": %zu, \"target\": %llu, \"value\": %u, \"nbytes\": %zu", name_of(stream),
         target, value, work.nbytes);
    enqueue(stream, work);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) {
    ENTER(CONTEXT);
    return copy(target, source, nbytes, stream, 0);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t nbytes, CUstream stream) {
    ENTER(CONTEXT);
    return copy(target, (CUdeviceptr)source, nbytes, stream, TO_CARD);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t nbytes, CUstream stream) {
    ENTER(CONTEXT);
    return copy((CUdeviceptr)target, source, nbytes, stream, FROM_CARD);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) {
    ENTER(CONTEXT);
    return copy(target, source, nbytes, stream, TO_CARD | FROM_CARD);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t nbytes) {
    ENTER(CONTEXT);
    return copy(target, (CUdeviceptr)source, nbytes, NULL, TO_CARD | BLOCKING);
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t nbytes) {
    ENTER(CONTEXT);
    return copy((CUdeviceptr)target, source, nbytes, NULL, FROM_CARD | BLOCKING);
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t nbytes) {
    ENTER(CONTEXT);
    return copy(target, source, nbytes, NULL, TO_CARD | FROM_CARD);
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t count) {
    ENTER(CONTEXT);
    return fill(target, value, 1, count, NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
    ENTER(CONTEXT);
    return fill(target, value, 1, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr target, unsigned short value, size_t count, CUstream stream) {
    ENTER(CONTEXT);
    return fill(target, value, 2, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
    ENTER(CONTEXT);
    return fill(target, value, 4, count, stream);
}
