/* Loading cubins, and checking launches against what a cubin says of its kernels. None is run. */

#include "state.h"

#include <elf.h>

enum { MOST_PARAMETERS = 4096 };

/* The entries of a cubin's `.nv.info` sections that matter here, by `cuobjdump`'s names. */
enum {
    EIATTR_MAX_THREADS = 0x05,
    EIATTR_REQNTID = 0x10,
    EIATTR_MIN_STACK_SIZE = 0x12,
    EIATTR_KPARAM_INFO = 0x17,
    EIATTR_REGCOUNT = 0x2F,
    EIATTR_CTA_PER_CLUSTER = 0x3D,
    EIATTR_KPARAM_INFO_V2 = 0x45,
    EIFMT_SVAL = 4, /* The format of an entry that has a size, and then that many bytes. */
};

typedef struct CUlib_st {
    Object object;
    char *cubin;
    size_t nbytes;
    int architecture; /* As in sm_86. */
    CUkernel kernels;
    CUdeviceptr *globals; /* One for each symbol and card, made when first asked for. */
} Library;

struct CUfunc_st {
    Object object;
    CUkernel kernel;
    Card *card;
    int most_dynamic_shared, carveout;
};

struct CUkern_st {
    Object object;
    CUkernel next;
    Library *library;
    const char *name;
    unsigned registers, local_bytes, shared_bytes, most_threads, cluster[3];
    size_t parameter_count, parameter_bytes;
    struct {
        uint16_t offset, size;
    } parameters[MOST_PARAMETERS];
    CUfunction functions[MOST_CARDS];
};

// A cubin's tables need not be aligned.
typedef Elf64_Shdr Section __attribute__((aligned(1)));
typedef Elf64_Sym Symbol __attribute__((aligned(1)));

static const Section *find_section(const Library *library, const char *prefix, const char *name) {
    const Elf64_Ehdr *header = (void *)library->cubin;
    const Section *sections = (void *)(library->cubin + header->e_shoff);
    const char *names = library->cubin + sections[header->e_shstrndx].sh_offset;
    for (int i = 0; i < header->e_shnum; i++) {
        const char *each = names + sections[i].sh_name;
        if (!strncmp(each, prefix, strlen(prefix)) && !strcmp(each + strlen(prefix), name))
            return &sections[i];
    }
    return NULL;
}

static const Symbol *find_symbol(const Library *library, const char *name, size_t *index) {
    const Section *table = find_section(library, ".symtab", "");
    const Symbol *symbols = (void *)(library->cubin + table->sh_offset);
    const char *names = library->cubin + find_section(library, ".strtab", "")->sh_offset;
    for (*index = 0; *index < table->sh_size / sizeof *symbols; ++*index)
        if (!strcmp(names + symbols[*index].st_name, name))
            return &symbols[*index];
    return NULL;
}

static size_t larger(size_t one, size_t other) { return one > other ? one : other; }

static size_t smaller(size_t one, size_t other) { return one < other ? one : other; }

static void read_info(CUkernel kernel, size_t symbol, const Section *section) {
    const uint8_t *at = (uint8_t *)kernel->library->cubin + section->sh_offset;
    for (const uint8_t *end = at + section->sh_size; at < end;) {
        size_t size = at[0] == EIFMT_SVAL ? at[2] | at[3] << 8 : 0;
        uint32_t words[3] = {0}, attribute = at[1];
        memcpy(words, at + 4, smaller(size, sizeof words));
        at += 4 + size;
        if (attribute == EIATTR_REGCOUNT && words[0] == symbol)
            kernel->registers = words[1];
        if (attribute == EIATTR_MIN_STACK_SIZE && words[0] == symbol && words[1] != UINT32_MAX)
            kernel->local_bytes = words[1];
        if (attribute == EIATTR_MAX_THREADS || attribute == EIATTR_REQNTID)
            kernel->most_threads = words[0] * words[1] * words[2];
        if (attribute == EIATTR_CTA_PER_CLUSTER)
            memcpy(kernel->cluster, words, sizeof words);
        if (attribute == EIATTR_KPARAM_INFO || attribute == EIATTR_KPARAM_INFO_V2) {
            size_t index = words[1] & 0xFFFF, offset = words[1] >> 16;
            size = attribute == EIATTR_KPARAM_INFO ? words[2] >> 18 : words[2] & 0xFFFF;
            if (index >= MOST_PARAMETERS)
                abort();
            kernel->parameters[index].offset = offset;
            kernel->parameters[index].size = size;
            kernel->parameter_count = larger(kernel->parameter_count, index + 1);
            kernel->parameter_bytes = larger(kernel->parameter_bytes, offset + size);
        }
    }
}

/* A multiprocessor has four quarters of 16,384 registers, and gives a thread a multiple of 8. */
static size_t threads_with_registers(CUkernel kernel) {
    return 16384 / (32 * larger(8, (kernel->registers + 7) / 8 * 8)) * 4 * 32;
}

static CUresult get_kernel(CUkernel *found, Library *library, const char *name) {
    TRY(check_handle(library, LIBRARY));
    for (*found = library->kernels; *found; *found = (*found)->next)
        if (!strcmp((*found)->name, name))
            return CUDA_SUCCESS;
    const Section *info = find_section(library, ".nv.info.", name);
    size_t symbol;
    if (!info || !find_symbol(library, name, &symbol))
        return refuse(CUDA_ERROR_NOT_FOUND, "the cubin has no kernel %s", name);
    CUkernel kernel = *found = new_object(KERNEL, sizeof *kernel);
    kernel->next = library->kernels;
    library->kernels = kernel;
    kernel->library = library;
    kernel->name = strdup(name);
    kernel->most_threads = 1024;
    read_info(kernel, symbol, find_section(library, ".nv.info", ""));
    read_info(kernel, symbol, info);
    kernel->most_threads = smaller(kernel->most_threads, threads_with_registers(kernel));
    const Section *shared = find_section(library, ".nv.shared.", name);
    kernel->shared_bytes = shared ? shared->sh_size : 0;
    /* From sm_90 on, the section begins with the KiB that the driver keeps for itself. */
    if (library->architecture >= 90 && kernel->shared_bytes >= 1024)
        kernel->shared_bytes -= 1024;
    return CUDA_SUCCESS;
}

static CUresult check_architecture(const Library *library, const Card *card) {
    if (library->architecture / 10 == card->major && library->architecture % 10 <= card->minor)
        return CUDA_SUCCESS;
    return refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "sm_%d code on an sm_%d%d card",
                  library->architecture, card->major, card->minor);
}

static CUresult get_function(CUfunction *found, CUkernel kernel, Card *card) {
    TRY(check_handle(kernel, KERNEL));
    Library *library = kernel->library;
    TRY(check_handle(library, LIBRARY));
    if ((*found = kernel->functions[card->index]))
        return CUDA_SUCCESS;
    TRY(check_architecture(library, card));
    CUfunction function = new_object(FUNCTION, sizeof *function);
    *found = kernel->functions[card->index] = function;
    function->kernel = kernel;
    function->card = card;
    function->most_dynamic_shared = DEFAULT_SHARED_BYTES - (int)kernel->shared_bytes;
    function->carveout = -1;
    note_as("load", card, "\"name\": \"%s\", \"architecture\": %d, \"cubin\": [%zu, %zu]",
            kernel->name, library->architecture, (size_t)library->cubin, library->nbytes);
    return CUDA_SUCCESS;
}

/* Where the driver takes a function, it also takes a kernel, for its function on this card. */
static CUresult own_function(CUfunction *function) {
    if (*function && (*function)->object.kind == KERNEL)
        return get_function(function, (CUkernel)*function, current());
    TRY(check_handle(*function, FUNCTION));
    TRY(check_handle((*function)->kernel->library, LIBRARY));
    if ((*function)->card != current())
        return refuse(CUDA_ERROR_INVALID_HANDLE, "the function is card %d's",
                      (*function)->card->index);
    return CUDA_SUCCESS;
}

static CUresult load(Library **loaded, const void *cubin) {
    const Elf64_Ehdr *header = cubin;
    if (strncmp(cubin, ELFMAG, SELFMAG))
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in loads only cubins");
    Library *library = *loaded = new_object(LIBRARY, sizeof *library);
    /* The caller gives no size, but one of the two tables of headers comes last. */
    library->nbytes = larger(header->e_shoff + header->e_shnum * header->e_shentsize,
                             header->e_phoff + header->e_phnum * header->e_phentsize);
    library->cubin = memcpy(malloc(library->nbytes), cubin, library->nbytes);
    library->architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xFF;
    size_t symbols = find_section(library, ".symtab", "")->sh_size / sizeof(Symbol);
    library->globals = calloc(symbols * MOST_CARDS, sizeof *library->globals);
    return CUDA_SUCCESS;
}

/* A library belongs to no context. Its code is checked when a card first needs it. */
CUresult cuLibraryLoadData(CUlibrary *library, const void *cubin, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    ENTER(INIT);
    return load(library, cubin);
}

CUresult cuLibraryUnload(CUlibrary library) {
    ENTER(INIT);
    TRY(check_handle(library, LIBRARY));
    library->object.kind = DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    ENTER(INIT);
    return get_kernel(kernel, library, name);
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *nbytes, CUlibrary library,
                            const char *name) {
    ENTER(CONTEXT);
    TRY(check_handle(library, LIBRARY));
    TRY(check_architecture(library, current()));
    size_t index;
    const Symbol *symbol = find_symbol(library, name, &index);
    if (!symbol)
        return CUDA_ERROR_NOT_FOUND;
    CUdeviceptr *global = &library->globals[index * MOST_CARDS + current()->index];
    if (!*global)
        TRY(allocate_on_card(global, symbol->st_size));
    if (address)
        *address = *global;
    if (nbytes)
        *nbytes = symbol->st_size;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *cubin) {
    ENTER(CONTEXT);
    TRY(load((Library **)module, cubin));
    return check_architecture((Library *)*module, current());
}

CUresult cuModuleUnload(CUmodule module) { return cuLibraryUnload((Library *)module); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER(CONTEXT);
    CUkernel kernel;
    TRY(get_kernel(&kernel, (Library *)module, name));
    return get_function(function, kernel, current());
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    ENTER(CONTEXT);
    return get_function(function, kernel, current());
}

CUresult cuKernelGetName(const char **name, CUkernel kernel) {
    ENTER(INIT);
    TRY(check_handle(kernel, KERNEL));
    *name = kernel->name;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel) {
    ENTER(INIT);
    TRY(check_handle(kernel, KERNEL));
    *library = kernel->library;
    return CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction function) {
    ENTER(CONTEXT);
    return own_function(&function);
}

static CUresult get_attribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    CUkernel kernel = function->kernel;
#define ANSWER(name, answer)       \
    case CU_FUNC_ATTRIBUTE_##name: \
        *value = answer;           \
        return CUDA_SUCCESS
    switch (attribute) {
        ANSWER(MAX_THREADS_PER_BLOCK, kernel->most_threads);
        ANSWER(SHARED_SIZE_BYTES, kernel->shared_bytes);
        ANSWER(CONST_SIZE_BYTES, 0);
        ANSWER(LOCAL_SIZE_BYTES, kernel->local_bytes);
        ANSWER(NUM_REGS, kernel->registers);
        ANSWER(BINARY_VERSION, kernel->library->architecture);
        ANSWER(MAX_DYNAMIC_SHARED_SIZE_BYTES, function->most_dynamic_shared);
        ANSWER(PREFERRED_SHARED_MEMORY_CARVEOUT, function->carveout);
        ANSWER(REQUIRED_CLUSTER_WIDTH, kernel->cluster[0]);
        ANSWER(REQUIRED_CLUSTER_HEIGHT, kernel->cluster[1]);
        ANSWER(REQUIRED_CLUSTER_DEPTH, kernel->cluster[2]);
    default:
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute);
    }
}

static CUresult set_attribute(CUfunction function, CUfunction_attribute attribute, int value) {
    int room = function->card->shared_bytes - (int)function->kernel->shared_bytes;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        if (value < 0 || value > room)
            return refuse(CUDA_ERROR_INVALID_VALUE, "%d bytes of shared memory, of %d", value, room);
        function->most_dynamic_shared = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        if (value < -1 || value > 100)
            return refuse(CUDA_ERROR_INVALID_VALUE, "a carveout of %d percent", value);
        function->carveout = value;
    } else {
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute);
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    ENTER(CONTEXT);
    TRY(own_function(&function));
    return get_attribute(value, attribute, function);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER(CONTEXT);
    TRY(own_function(&function));
    return set_attribute(function, attribute, value);
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice device) {
    ENTER(INIT);
    CUfunction function;
    TRY(check_device(device));
    TRY(get_function(&function, kernel, &cards[device]));
    return get_attribute(value, attribute, function);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
    ENTER(INIT);
    CUfunction function;
    TRY(check_device(device));
    TRY(get_function(&function, kernel, &cards[device]));
    return set_attribute(function, attribute, value);
}

/* Asking for one too many is how a caller counts them, so that is not logged. */
static CUresult get_parameter(CUkernel kernel, size_t index, size_t *offset, size_t *size) {
    TRY(check_handle(kernel, KERNEL));
    if (index >= kernel->parameter_count)
        return CUDA_ERROR_INVALID_VALUE;
    *offset = kernel->parameters[index].offset;
    if (size)
        *size = kernel->parameters[index].size;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    ENTER(CONTEXT);
    TRY(own_function(&function));
    return get_parameter(function->kernel, index, offset, size);
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size) {
    ENTER(INIT);
    return get_parameter(kernel, index, offset, size);
}

static size_t blocks_at_once(CUfunction function, size_t threads, size_t dynamic_shared) {
    size_t shared = larger(1, function->kernel->shared_bytes + dynamic_shared);
    size_t room = smaller(1024, threads_with_registers(function->kernel));
    size_t blocks = room / larger(32, (threads + 31) / 32 * 32);
    return smaller(16, smaller(blocks, function->card->shared_bytes / shared));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t dynamic_shared) {
    ENTER(CONTEXT);
    TRY(own_function(&function));
    *blocks = blocks_at_once(function, threads, dynamic_shared);
    return CUDA_SUCCESS;
}

static bool is_cooperative(const CUlaunchConfig *config) {
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
            return config->attrs[i].value.cooperative;
    return false;
}

static CUresult check_shape(const CUlaunchConfig *config, CUfunction function) {
    size_t blocks = (size_t)config->gridDimX * config->gridDimY * config->gridDimZ;
    size_t threads = (size_t)config->blockDimX * config->blockDimY * config->blockDimZ;
    if (!blocks || config->gridDimX > INT32_MAX || config->gridDimY > 65535 ||
        config->gridDimZ > 65535 || !threads || threads > 1024 || config->blockDimZ > 64)
        return refuse(CUDA_ERROR_INVALID_VALUE, "no card takes this grid and block");
    if (threads > function->kernel->most_threads)
        return refuse(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "%zu threads a block, of %u", threads,
                      function->kernel->most_threads);
    if (config->sharedMemBytes > (unsigned)function->most_dynamic_shared)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%u bytes of shared memory, of %d",
                      config->sharedMemBytes, function->most_dynamic_shared);
    if (is_cooperative(config) &&
        blocks > MULTIPROCESSORS * blocks_at_once(function, threads, config->sharedMemBytes))
        return refuse(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "%zu blocks at once", blocks);
    return CUDA_SUCCESS;
}

CUresult prepare_launch(Work *work, const CUlaunchConfig *config, CUfunction function,
                        void **parameters, void **extra) {
    TRY(own_function(&function));
    TRY(check_shape(config, function));
    CUkernel kernel = function->kernel;
    uint8_t *buffer = NULL;
    size_t nbytes = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = extra[1];
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            nbytes = *(size_t *)extra[1];
    }
    if (parameters ? buffer != NULL : nbytes != kernel->parameter_bytes)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%zu bytes of parameters, for %zu", nbytes,
                      kernel->parameter_bytes);

    *work = (Work){LAUNCH, .cooperative = is_cooperative(config)};
    FILE *text = open_memstream(&work->owned, &nbytes);
    fprintf(text, "\"name\": \"%s\", \"architecture\": %d, ", kernel->name,
            kernel->library->architecture);
    fprintf(text, "\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], ", config->gridDimX,
            config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
            config->blockDimZ);
    fprintf(text, "\"shared_bytes\": %u, \"parameters\": [", config->sharedMemBytes);
    for (size_t i = 0; i < kernel->parameter_count; i++) {
        uint8_t *bytes = parameters ? parameters[i] : buffer + kernel->parameters[i].offset;
        fputs(i ? ", \"" : "\"", text);
        for (int at = 0; at < kernel->parameters[i].size; at++)
            fprintf(text, "%02x", bytes[at]);
        fputs("\"", text);
    }
    fputs("]", text);
    fclose(text);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    ENTER(CONTEXT);
    Work work;
    CUstream stream = config->hStream;
    TRY(own_stream(&stream));
    TRY(prepare_launch(&work, config, function, parameters, extra));
    enqueue(stream, work);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}
