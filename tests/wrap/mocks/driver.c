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
#define HAS(quirk) EITHER(false, (meter->quirks & (quirk)))

enum { GRANULE = 2 << 20, MOST_MAPPINGS = 4096, MOST_CONTEXTS = 16, QUEUE = 1024 };

// In HIP a context is a device. A wait for one context ignores the others, but for its green ones.
typedef struct Context {
    struct Context *parent;
    _Atomic size_t launched;
    _Atomic int references;
    // How often it has ended or been reset.
    int life;
    unsigned flags;
    bool has_ended;
} Context;
// Which function made a block.
typedef enum { PLAIN, POOLED, CREATED } Kind;
typedef struct {
    int file, users, life;
    size_t size, id;
    Kind kind;
    Context *context;
    bool is_vram, is_exportable, syncs;
} Block;
typedef struct { char *start; Block *block; size_t order; } Mapping;
typedef struct Held { Block *block; struct Held *next; } Held;
typedef struct { char *start; size_t size; Held *held; } Reservation;
// The state of a stream, and of an event.
typedef struct { Context *context; int life; size_t recorded; } Child;
typedef struct { uint32_t *words, count, first, old, new, mask, *errors; void (*function)(void *); } Launch;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Mapping mappings[MOST_MAPPINGS];
static Reservation reservations[MOST_MAPPINGS];
static Launch queue[QUEUE];
static _Atomic size_t launched, finished, blocks_made, mappings_made;
static _Atomic(Stream) captured;
static Context contexts[MOST_CONTEXTS];
static _Thread_local Context *current = EITHER(0, contexts);
// The one pool.
static struct { uint64_t used, most_used; } pool;

static Status context_status(void) {
    return EITHER(!current ? CUDA_ERROR_INVALID_CONTEXT : current->has_ended ? CUDA_ERROR_CONTEXT_IS_DESTROYED : 0, 0);
}

static Context *root(Context *context) { return context && context->parent ? context->parent : context; }

static void *new_child(void) {
    Child *child = malloc(sizeof *child);
    *child = (Child){.context = current, .life = current->life};
    return child;
}

// A stream or an event ends with its context.
static Child *living(void *handle) {
    Child *child = handle;
    REQUIRE(child->life == child->context->life);
    return child;
}

static Context *context_of(Stream stream) { return stream ? living(stream)->context : current; }

static void *run_kernels(void *unused) {
    for (;; finished++) {
        do usleep(300); while (finished == launched);
        Launch it = queue[finished % QUEUE];
        if (it.function) it.function(it.words);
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

static Status enqueue(Stream stream, Launch launch) {
    if (launched >= QUEUE) finish(launched - QUEUE + 1);
    queue[launched % QUEUE] = launch;
    Context *context = context_of(stream);
    return root(context)->launched = context->launched = ++launched, 0;
}

static Reservation *reservation_at(Address address) {
    for (Reservation *it = reservations; it < reservations + MOST_MAPPINGS; it++)
        if ((size_t)((char *)address - it->start) < it->size) return it;
    return 0;
}

static Status make_block(Block **out, size_t size, bool is_vram, Kind kind, Context *context) {
    if (is_vram && count_down(&meter->failures)) return FAILED;
    if (is_vram && !take_vram(size)) return NO_MEMORY;
    if (is_vram && EITHER(false, context != contexts)) meter->on_second += size;
    *out = malloc(sizeof **out);
    **out = (Block){
        .file = memfd_create("block", MFD_CLOEXEC), .users = 1, .life = context->life, .size = size, .id = ++blocks_made,
        .kind = kind, .context = context, .is_vram = is_vram,
    };
    REQUIRE(!ftruncate((*out)->file, size) && pwrite((*out)->file, &(char){(char)POISON}, 1, 0) == 1);
    if (kind == POOLED) LOCKED(pool.used += size; if (pool.used > pool.most_used) pool.most_used = pool.used);
    return 0;
}

static void give_back(Block *block) {
    if (block->is_vram) meter->used -= block->size;
    if (block->is_vram && EITHER(false, block->context != contexts)) meter->on_second -= block->size;
    if (block->kind == POOLED) pool.used -= block->size;
    close(block->file);
}

static void drop(Block *block) {
    // HIP's reset has freed it.
    REQUIRE(EITHER(true, block->life == block->context->life));
    if (--block->users || (block->kind == CREATED && HAS(LEAKS))) return;
    give_back(block);
    free(block);
}

static void map(char *start, Block *block, int protection) {
    Mapping *place = mappings;
    while (place->block) place++;
    *place = (Mapping){start, block, ++mappings_made};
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
        if (it->block->kind == CREATED && HAS(HOLDS_WHILE_RESERVED)) {
            Held *held = malloc(sizeof *held), **list = &reservation_at((Address)it->start)->held;
            *held = (Held){it->block, *list};
            *list = held;
        } else {
            drop(it->block);
        }
        it->block = 0;
    }
    return 0;
}

static Status allocate(void *out, size_t size, bool is_vram, Kind kind) {
    Block *block;
    Status status = context_status() ?: make_block(&block, size, is_vram, kind, root(current));
    if (!status) LOCKED(map(*(void **)out = reserve(0, size), block, PROT_READ | PROT_WRITE); drop(block));
    return status;
}

static Status release(Address start) {
    Status status;
    LOCKED(status = mapping_at(start) ? unmap(start, mapping_at(start)->block->size) : INVALID);
    return status;
}

// Whether the runtime has a quirk, and a range goes past the end of the mapping in which it starts.
static bool is_refused(int quirk, const void *start, size_t size) {
    if (!HAS(quirk)) return false;
    bool crosses;
    LOCKED(Mapping *it = mapping_at((Address)start); crosses = it && (char *)start + size > it->start + it->block->size);
    return crosses;
}

static Status copy(void *to, const void *from, size_t size) {
    if (is_refused(CHECKS_COPIES, to, size) || is_refused(CHECKS_COPIES, from, size)) return INVALID;
    return context_status() ?: (memcpy(to, from, size), 0);
}

static Status copy_rows(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height) {
    for (size_t row = 0; row < height; row++) memcpy(to + row * to_pitch, from + row * from_pitch, width);
    return 0;
}

Status API(Init)(unsigned flags) { return pthread_create(&(pthread_t){0}, 0, run_kernels, 0); }
Status EITHER(cuCtxSynchronize, hipDeviceSynchronize)(void) {
    return REQUIRE(!captured), context_status() ?: finish(current->launched);
}
Status API(DeviceTotalMem)(size_t *out, int device) { return *out = meter->size, 0; }
Status API(MemGetInfo)(size_t *left, size_t *total) { return *left = free_vram(), *total = meter->size, context_status(); }
Status EITHER(cuMemAlloc, hipMalloc)(Address *out, size_t size) { return allocate(out, size, true, PLAIN); }
Status EITHER(cuMemHostAlloc, hipHostMalloc)(void **out, size_t size, unsigned flags) {
    return allocate(out, size, false, PLAIN);
}
Status EITHER(cuMemFreeHost, hipHostFree)(void *start) { return release((Address)start); }
Status EITHER(cuMemAllocAsync, hipMallocAsync)(Address *out, size_t size, Stream stream) {
    return allocate(out, size, true, POOLED);
}
Status EITHER(cuMemFreeAsync, hipFreeAsync)(Address start, Stream stream) { return finish(launched), release(start); }

// CUDA's waits for nothing if the memory is a pool's.
Status EITHER(cuMemFree, hipFree)(Address start) {
    bool is_pooled;
    LOCKED(is_pooled = mapping_at(start) && mapping_at(start)->block->kind == POOLED);
    if (!is_pooled || EITHER(false, true)) finish(launched);
    return release(start);
}

Status API(DeviceGetDefaultMemPool)(Pool *out, int device) { return *out = (Pool)&pool, 0; }

Status API(MemPoolGetAttribute)(Pool handle, PoolAttribute attribute, void *out) {
    REQUIRE(handle == (Pool)&pool && attribute >= POOL_RESERVED && attribute <= POOL_MOST_USED);
    return *(uint64_t *)out = attribute == POOL_RESERVED || attribute == POOL_USED ? pool.used : pool.most_used, 0;
}

Status API(MemPoolSetAttribute)(Pool handle, PoolAttribute attribute, void *value) {
    REQUIRE(handle == (Pool)&pool && attribute == POOL_MOST_USED && !*(uint64_t *)value);
    return pool.most_used = pool.used, 0;
}

Status API(MemAddressReserve)(Address *out, size_t size, size_t alignment, Address hint, unsigned long long flags) {
    *out = (Address)reserve(0, size);
    LOCKED(Reservation *place = reservations; while (place->size) place++; *place = ((Reservation){(char *)*out, size}));
    return 0;
}

Status API(MemAddressFree)(Address start, size_t size) {
    pthread_mutex_lock(&lock);
    Reservation *it = reservation_at(start);
    REQUIRE(!mapping_at(start) && it->start == (char *)start && it->size == size);
    for (Held *held = it->held; held; held = held->next) drop(held->block);
    it->size = 0;
    pthread_mutex_unlock(&lock);
    return munmap((void *)start, size);
}

Status API(MemGetAllocationGranularity)(size_t *out, const Properties *properties,
                                        EITHER(CUmemAllocationGranularity_flags, hipMemAllocationGranularity_flags) which) {
    return *out = GRANULE, meter->binds == BINDS_NOTHING ? UNSUPPORTED : 0;
}

Status API(MemCreate)(Handle *out, size_t size, const Properties *properties, unsigned long long flags) {
    bool is_vram = properties->location.type == ON_DEVICE;
    bool is_ram = properties->location.type == ON_HOST && meter->binds == BINDS_BOTH;
    if ((properties->type != PINNED && EITHER(true, properties->type != UNCACHED)) || size % GRANULE) return INVALID;
    if (!is_vram && !is_ram) return INVALID;
    Context *context = HAS(USES_CURRENT_DEVICE) ? current : &contexts[is_vram ? properties->location.id : 0];
    Status status = make_block((Block **)out, size, is_vram || HAS(HOST_IS_VRAM), CREATED, context);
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

// Whether the mappings of a reservation, from the oldest on, add up to a size.
static bool adds_up(const Reservation *reservation, size_t size) {
    size_t sum = 0;
    for (size_t order = 0; sum < size;) {
        Mapping *next = 0;
        for (Mapping *it = mappings; it < mappings + MOST_MAPPINGS; it++) {
            bool is_later = it->block && it->order > order && (size_t)(it->start - reservation->start) < reservation->size;
            if (is_later && (!next || it->order < next->order)) next = it;
        }
        if (!next) break;
        sum += next->block->size;
        order = next->order;
    }
    return sum == size;
}

Status API(MemSetAccess)(Address start, size_t size, const Access *access, size_t count) {
    REQUIRE(count == 1 && access->location.id < EITHER(1, 2) && access->flags == READ_WRITE);
    bool is_valid = true;
    if (HAS(COUNTS_FROM_START)) LOCKED(is_valid = adds_up(reservation_at(start), size));
    if (!is_valid) return INVALID;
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
    if (attribute == LEGACY_IPC) return *(int *)out = block.kind == PLAIN, 0;
    if (attribute == RANGE_SIZE) return HAS(NARROW_SIZES) ? *(uint32_t *)out = block.size : (*(uint64_t *)out = block.size), 0;
    REQUIRE(attribute == MEMORY_TYPE);
    return *(int *)out = block.is_vram ? DEVICE_MEMORY : HOST_MEMORY, 0;
}

// CUDA's does not serve the memory of cuMemCreate.
Status API(PointerSetAttribute)(const void *value, Attribute attribute, Address address) {
    Block *block;
    LOCKED(REQUIRE(attribute == SYNC_MEMOPS && mapping_at(address)); block = mapping_at(address)->block);
    return EITHER(block->kind == CREATED, false) ? UNSUPPORTED : (block->syncs = *(int *)value, 0);
}

Status API(MemRetainAllocationHandle)(Handle *out, void *address) {
    Block *block;
    LOCKED(block = mapping_at((Address)address)->block; block->users += block->kind == CREATED);
    return block->kind == CREATED ? *out = (Handle)block, 0 : INVALID;
}

Status API(MemGetAllocationPropertiesFromHandle)(Properties *out, Handle handle) {
    return *out = (Properties){.type = PINNED, .location.type = ((Block *)handle)->is_vram ? ON_DEVICE : ON_HOST}, 0;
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

Status EITHER(cuStreamCreate, hipStreamCreateWithFlags)(Stream *out, unsigned flags) { return *out = new_child(), 0; }
Status API(StreamDestroy)(Stream stream) { return free(stream), 0; }
Status API(StreamSynchronize)(Stream stream) { return finish(launched); }
Status API(StreamWaitEvent)(Stream stream, Event event, unsigned flags) { return living(event), 0; }
Status EITHER(cuEventCreate, hipEventCreateWithFlags)(Event *out, unsigned flags) { return *out = new_child(), 0; }
Status API(EventDestroy)(Event event) { return free(living(event)), 0; }
Status API(EventRecord)(Event event, Stream stream) { return living(event)->recorded = launched, 0; }
Status API(EventQuery)(Event event) { return REQUIRE(!captured), finished < living(event)->recorded ? NOT_READY : 0; }
Status API(EventSynchronize)(Event event) { return finish(living(event)->recorded); }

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
    Launch launch = {*(void **)words[0], *words[1], *words[2], *words[3], *words[4], *words[5], *(void **)words[6]};
    return enqueue(stream, launch);
}

#ifdef HIP
#include "hip.c"
#else
#include "cuda.c"
#endif
