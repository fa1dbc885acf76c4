// A stand-in for libcuda or libamdhip64. Its addresses are this process's, so work on memory that is not mapped crashes.
// Kernels run late, on a thread, so that memory which moves without a wait for them is found out.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "../api.h"
#include "meter.h"

#define INVALID EITHER(CUDA_ERROR_INVALID_VALUE, hipErrorInvalidValue)
#define FAILED EITHER(CUDA_ERROR_UNKNOWN, hipErrorUnknown)
#define NOT_READY EITHER(CUDA_ERROR_NOT_READY, hipErrorNotReady)
#define UNSUPPORTED EITHER(CUDA_ERROR_NOT_SUPPORTED, hipErrorNotSupported)
#define LOCKED(statement) do { pthread_mutex_lock(&lock); statement; pthread_mutex_unlock(&lock); } while (0)

enum { GRANULE = 2 << 20, MOST_MAPPINGS = 4096, QUEUE = 1024 };

typedef struct { int file, users; size_t size, id; bool is_vram, is_exportable, syncs; } Block;
typedef struct { char *start; Block *block; } Mapping;
typedef struct { uint32_t *words, count, first, old, new, mask, *errors; } Launch;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Mapping mappings[MOST_MAPPINGS];
static Launch queue[QUEUE];
static _Atomic size_t launched, finished;
static _Atomic(Stream) captured;
// There are two contexts, or in HIP two devices. A stream is the number of its own, and a wait for one ignores the other.
static _Thread_local int context_number;
static _Atomic size_t launched_in[2], blocks_made;

static void *run_kernels(void *unused) {
    for (;; finished++) {
        do usleep(300); while (finished == launched);
        Launch it = queue[finished % QUEUE];
        for (uint32_t index = 0; index < it.count; index++) {
            uint32_t word = (it.first + index) * 0x9e3779b1u;
            word = (word ^ word >> 15) * 0x85ebca6bu;
            word = (word ^ word >> 13) & it.mask;
            if (it.old && it.words[index] != word + it.old) ++*it.errors;
            it.words[index] = word + it.new;
        }
    }
    return unused;
}

static Status finish(size_t count) {
    while (finished < count) usleep(100);
    return 0;
}

static Mapping *mapping_at(Address address) {
    for (Mapping *it = mappings; it < mappings + MOST_MAPPINGS; it++)
        if (it->block && (size_t)((char *)address - it->start) < it->block->size) return it;
    return 0;
}

static Status make_block(Block **out, size_t size, bool is_vram) {
    if (is_vram && count_down(&meter->failures)) return FAILED;
    if (is_vram && !take_vram(size)) return NO_MEMORY;
    *out = malloc(sizeof **out);
    **out = (Block){.file = memfd_create("block", MFD_CLOEXEC), .users = 1, .size = size, .id = ++blocks_made, .is_vram = is_vram};
    REQUIRE(!ftruncate((*out)->file, size) && pwrite((*out)->file, &(char){(char)POISON}, 1, 0) == 1);
    return 0;
}

static void drop(Block *block) {
    if (--block->users) return;
    if (block->is_vram) meter->used -= block->size;
    close(block->file);
    free(block);
}

static void map(char *start, Block *block, int protection) {
    Mapping *place = mappings;
    while (place->block) place++;
    *place = (Mapping){start, block};
    block->users++;
    REQUIRE(mmap(start, block->size, protection, MAP_SHARED | MAP_FIXED, block->file, 0) == start);
}

static void *reserve(void *start, size_t size) {
    return mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (start ? MAP_FIXED : 0), -1, 0);
}

static Status unmap(Address start, size_t size) {
    for (size_t done = 0; done < size;) {
        Mapping *it = mapping_at(start + done);
        if (!it || it->start != (char *)start + done) return INVALID;
        reserve(it->start, it->block->size);
        done += it->block->size;
        drop(it->block);
        it->block = 0;
    }
    return 0;
}

static Status allocate(void *out, size_t size, bool is_vram) {
    Block *block;
    Status status = make_block(&block, size, is_vram);
    if (!status) LOCKED(map(*(void **)out = reserve(0, size), block, PROT_READ | PROT_WRITE); drop(block));
    return status;
}

static Status release(Address start) {
    Status status;
    LOCKED(status = mapping_at(start) ? unmap(start, mapping_at(start)->block->size) : INVALID);
    return status;
}

static Status copy(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }

Status API(Init)(unsigned flags) { return pthread_create(&(pthread_t){0}, 0, run_kernels, 0); }
Status EITHER(cuCtxSynchronize, hipDeviceSynchronize)(void) { return REQUIRE(!captured), finish(launched_in[context_number]); }
Status API(DeviceTotalMem)(size_t *out, int device) { return *out = meter->size, 0; }
Status API(MemGetInfo)(size_t *left, size_t *total) { return *left = free_vram(), *total = meter->size, 0; }
Status EITHER(cuMemAlloc, hipMalloc)(Address *out, size_t size) { return allocate(out, size, true); }
Status EITHER(cuMemFree, hipFree)(Address start) { return finish(launched), release(start); }
Status EITHER(cuMemHostAlloc, hipHostMalloc)(void **out, size_t size, unsigned flags) { return allocate(out, size, false); }
Status EITHER(cuMemFreeHost, hipHostFree)(void *start) { return release((Address)start); }
Status EITHER(cuMemAllocAsync, hipMallocAsync)(Address *out, size_t size, Stream stream) { return allocate(out, size, true); }
Status EITHER(cuMemFreeAsync, hipFreeAsync)(Address start, Stream stream) { return finish(launched), release(start); }

Status API(MemAddressReserve)(Address *out, size_t size, size_t alignment, Address hint, unsigned long long flags) {
    return *out = (Address)reserve(0, size), 0;
}

Status API(MemAddressFree)(Address start, size_t size) {
    LOCKED(REQUIRE(!mapping_at(start)));
    return munmap((void *)start, size);
}

Status API(MemGetAllocationGranularity)(size_t *out, const Properties *properties,
                                        EITHER(CUmemAllocationGranularity_flags, hipMemAllocationGranularity_flags) which) {
    return *out = GRANULE, meter->binds == BINDS_NOTHING ? UNSUPPORTED : 0;
}

Status API(MemCreate)(Handle *out, size_t size, const Properties *properties, unsigned long long flags) {
    bool is_vram = properties->location.type == ON_DEVICE;
    bool is_ram = properties->location.type == ON_HOST && meter->binds == BINDS_BOTH;
    if (properties->type != PINNED || size % GRANULE || !(is_vram || is_ram)) return INVALID;
    Status status = make_block((Block **)out, size, is_vram);
    if (!status) ((Block *)*out)->is_exportable = properties->EITHER(requestedHandleTypes, requestedHandleType) == AS_FILE;
    return status;
}

Status API(MemRelease)(Handle handle) {
    LOCKED(drop((Block *)handle));
    return 0;
}

Status API(MemMap)(Address start, size_t size, size_t offset, Handle handle, unsigned long long flags) {
    Status status = INVALID;
    LOCKED(if (!offset && size == ((Block *)handle)->size && !mapping_at(start)) {
        map((char *)start, (Block *)handle, PROT_NONE);
        status = 0;
    });
    return status;
}

Status API(MemUnmap)(Address start, size_t size) {
    Status status;
    LOCKED(status = unmap(start, size));
    return status;
}

Status API(MemSetAccess)(Address start, size_t size, const Access *access, size_t count) {
    REQUIRE(count == 1 && access->location.id == 0 && access->flags == READ_WRITE);
    if (access->location.type == ON_HOST) return 0;
    REQUIRE(access->location.type == ON_DEVICE);
    return mprotect((void *)start, size, PROT_READ | PROT_WRITE);
}

Status API(MemExportToShareableHandle)(void *out, Handle handle, HandleType type, unsigned long long flags) {
    return ((Block *)handle)->is_exportable ? *(int *)out = dup(((Block *)handle)->file), 0 : INVALID;
}

Status API(PointerGetAttribute)(void *out, Attribute attribute, Address address) {
    Block block;
    LOCKED(REQUIRE(mapping_at(address)); block = *mapping_at(address)->block);
    if (attribute == BUFFER_ID || attribute == P2P_TOKENS) return *(uint64_t *)out = block.id, 0;
    if (attribute == SYNC_MEMOPS) return *(int *)out = block.syncs, 0;
    REQUIRE(attribute == MEMORY_TYPE);
    return *(int *)out = block.is_vram ? DEVICE_MEMORY : HOST_MEMORY, 0;
}

Status API(PointerSetAttribute)(const void *value, Attribute attribute, Address address) {
    LOCKED(REQUIRE(attribute == SYNC_MEMOPS && mapping_at(address)); mapping_at(address)->block->syncs = *(int *)value);
    return 0;
}

Status API(IpcGetMemHandle)(IpcHandle *out, Address address) { return 0; }
Status API(MemGetHandleForAddressRange)(void *out, Address start, size_t size, RangeHandleType type, unsigned long long flags) {
    return 0;
}

Status API(MemGetAddressRange)(Address *start, size_t *size, Address address) {
    LOCKED(*start = (Address)mapping_at(address)->start; *size = mapping_at(address)->block->size);
    return 0;
}

Status API(MemcpyDtoHAsync)(void *to, Address from, size_t size, Stream stream) { return copy(to, (void *)from, size); }
Status API(MemcpyHtoDAsync)(Address to, EITHER(const void, void) *from, size_t size, Stream stream) {
    return copy((void *)to, from, size);
}
Status API(MemcpyDtoDAsync)(Address to, Address from, size_t size, Stream stream) {
    return count_down(&meter->sabotage) ? 0 : copy((void *)to, (void *)from, size);
}

Status EITHER(cuStreamCreate, hipStreamCreateWithFlags)(Stream *out, unsigned flags) {
    *out = malloc(sizeof(int));
    return *(int *)*out = context_number, 0;
}
Status API(StreamDestroy)(Stream stream) { return free(stream), 0; }
Status API(StreamSynchronize)(Stream stream) { return finish(launched); }
Status API(StreamWaitEvent)(Stream stream, Event event, unsigned flags) { return 0; }
Status EITHER(cuEventCreate, hipEventCreateWithFlags)(Event *out, unsigned flags) { return *out = malloc(8), 0; }
Status API(EventDestroy)(Event event) { return free(event), 0; }
Status API(EventRecord)(Event event, Stream stream) { return *(size_t *)event = launched, 0; }
Status API(EventQuery)(Event event) { return REQUIRE(!captured), finished < *(size_t *)event ? NOT_READY : 0; }
Status API(EventSynchronize)(Event event) { return finish(*(size_t *)event); }

Status API(StreamBeginCapture)(Stream stream, EITHER(CUstreamCaptureMode, hipStreamCaptureMode) mode) {
    return captured = stream, 0;
}
Status API(StreamEndCapture)(Stream stream, Graph *out) { return captured = 0, 0; }
Status API(StreamIsCapturing)(Stream stream, EITHER(CUstreamCaptureStatus, hipStreamCaptureStatus) *out) {
    return *out = stream && stream == captured, 0;
}

Status API(ModuleLoadData)(Module *out, const void *image) { return 0; }
Status API(ModuleGetFunction)(Kernel *out, Module module, const char *name) { return 0; }

Status EITHER(cuLaunchKernel, hipModuleLaunchKernel)(Kernel kernel, unsigned x, unsigned y, unsigned z, unsigned width,
                                                     unsigned height, unsigned depth, unsigned shared, Stream stream,
                                                     void **arguments, void **extra) {
    REQUIRE(y == 1 && z == 1 && width == 256 && height == 1 && depth == 1 && !shared && stream && !extra);
    uint32_t **words = (uint32_t **)arguments;
    if (launched >= QUEUE) finish(launched - QUEUE + 1);
    queue[launched % QUEUE] = (Launch){
        *(void **)words[0], *words[1], *words[2], *words[3], *words[4], *words[5], *(void **)words[6],
    };
    return launched_in[*(int *)stream] = ++launched, 0;
}

#ifdef HIP
Status hipGetDevice(int *out) { return *out = context_number, 0; }
Status hipSetDevice(int device) { return context_number = device, 0; }
Status hipGetLastError(void) { return 0; }
Status hipDeviceReset(void) { return finish(launched); }
Status hipGetDeviceProperties(hipDeviceProp_t *out, int device) { return out->totalGlobalMem = meter->size, 0; }
#else
static _Thread_local CUcontext current;

Status cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { return *out = (CUcontext)&lock, 0; }
Status cuDevicePrimaryCtxReset(CUdevice device) { return finish(launched); }
Status cuCtxSetCurrent(CUcontext context) { return current = context, context_number = context == (CUcontext)queue, 0; }
Status cuCtxCreate(CUcontext *out, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    return cuCtxSetCurrent(*out = (CUcontext)queue);
}
Status cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    return *out = attribute != CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0;
}
Status cuCtxGetCurrent(CUcontext *out) { return *out = current, 0; }
Status cuCtxGetDevice(CUdevice *out) { return *out = 0, current ? 0 : CUDA_ERROR_INVALID_CONTEXT; }

// As a later driver might have, under a name that no shim knows.
Status cuLaunchKernel_v9(Kernel kernel, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                         unsigned shared, Stream stream, void **arguments, void **extra) {
    return cuLaunchKernel(kernel, x, y, z, width, height, depth, shared, stream, arguments, extra);
}

Status cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
    // Not the process's `dlsym`, which is the shim's.
    void *(*look_up)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    const char *endings[] = {"_v9", "_v4", "_v2", ""};
    *out = 0;
    for (int index = 0; index < 4 && !*out; index++) {
        char full[99];
        snprintf(full, sizeof full, "%s%s", name, endings[index]);
        *out = look_up(dlopen("libcuda.so.1", RTLD_LAZY), full);
    }
    return 0;
}
#endif
