// The guest on CUDA or HIP. It finds the functions by `symbol`, by `dlsym`, or on CUDA by `lookup`.
// Its kinds of buffer are `plain`, `async`, and `mapped` and `exportable`, which are made of segments as PyTorch's are.
// So are `rdma`, whose segments are made for RDMA, and `mixed`, where only the first is, and `uneven`, where the
// first is half as large. On HIP, `flag1` is an allocation with that flag, and `uncached` is made of uncached segments.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include "../api.h"
#include "guest.h"

enum { SEGMENT = 4 << 20, GRANULE = 2 << 20 };

#define SAME(X, name) X(name, cu##name, hip##name, "cu" #name)
#define OTHER(X, name, hip) X(name, cu##name, hip, "cu" #name)
#define FUNCTIONS(X) \
    SAME(X, Init) SAME(X, DeviceTotalMem) SAME(X, MemGetInfo) SAME(X, MemAddressReserve) SAME(X, MemAddressFree) \
    SAME(X, MemCreate) SAME(X, MemRelease) SAME(X, MemMap) SAME(X, MemUnmap) SAME(X, MemSetAccess) \
    SAME(X, MemExportToShareableHandle) SAME(X, PointerGetAttribute) SAME(X, MemGetAddressRange) \
    SAME(X, StreamSynchronize) SAME(X, StreamBeginCapture) SAME(X, StreamEndCapture) SAME(X, ModuleLoadData) \
    SAME(X, ModuleGetFunction) OTHER(X, MemAlloc, hipMalloc) OTHER(X, MemFree, hipFree) \
    OTHER(X, MemAllocAsync, hipMallocAsync) OTHER(X, MemFreeAsync, hipFreeAsync) OTHER(X, MemHostAlloc, hipHostMalloc) \
    OTHER(X, StreamCreate, hipStreamCreateWithFlags) OTHER(X, LaunchKernel, hipModuleLaunchKernel) \
    SAME(X, PointerSetAttribute) SAME(X, IpcGetMemHandle) SAME(X, MemGetHandleForAddressRange) \
    SAME(X, DeviceGetDefaultMemPool) SAME(X, MemPoolGetAttribute) \
    EITHER(SAME(X, DeviceGetAttribute) SAME(X, CtxCreate), )
#define DECLARE(name, cuda, hip, text) static __typeof__(EITHER(cuda, hip)) *name;
FUNCTIONS(DECLARE)

static const char kernel_text[] =
    ".version 7.0\n.target sm_50\n.address_size 64\n"
    ".entry pass(.param .u64 words, .param .u32 count, .param .u32 first, .param .u32 old, .param .u32 new,"
    "            .param .u32 mask, .param .u64 errors) {"
    "  .reg .u32 i, w, a, b; .reg .u64 p, q; .reg .pred c;"
    "  mov.u32 a, %ctaid.x; mov.u32 b, %tid.x; mad.lo.u32 i, a, 256, b;"
    "  ld.param.u32 a, [count]; setp.ge.u32 c, i, a; @c ret;"
    "  ld.param.u64 p, [words]; mad.wide.u32 p, i, 4, p;"
    "  ld.param.u32 a, [first]; add.u32 w, a, i; mul.lo.u32 w, w, 0x9e3779b1;"
    "  shr.u32 a, w, 15; xor.b32 w, w, a; mul.lo.u32 w, w, 0x85ebca6b;"
    "  shr.u32 a, w, 13; xor.b32 w, w, a; ld.param.u32 a, [mask]; and.b32 w, w, a;"
    "  ld.param.u32 a, [old]; setp.ne.u32 c, a, 0; add.u32 a, a, w; @c ld.global.u32 b, [p]; setp.ne.and.u32 c, a, b, c;"
    "  ld.param.u64 q, [errors]; @c st.global.u32 [q], 1;"
    "  ld.param.u32 a, [new]; add.u32 a, a, w; st.global.u32 [p], a;"
    "}";

static Stream stream;
static Kernel kernel;
static volatile uint32_t *errors;

static void *find(const char *way, void *linked, const char *exported, const char *name) {
    void *library = dlopen(EITHER("libcuda.so.1", "libamdhip64.so.6"), RTLD_LAZY), *found = 0;
    if (!strcmp(way, "dlsym")) return dlsym(library, exported);
#ifndef HIP
    __typeof__(cuGetProcAddress) *look_up = dlsym(library, "cuGetProcAddress_v2");
    CHECK(look_up("cuGetProcAddress", (void **)&look_up, 12000, 0, 0));
    CHECK(look_up(name, &found, 12000, 0, 0));
#endif
    return !strcmp(way, "lookup") ? found : linked;
}

// Makes what a reset ends.
static void prepare(void) {
    Module module = 0;
    CHECK(ModuleLoadData(&module, kernel_text));
    CHECK(ModuleGetFunction(&kernel, module, "pass"));
    CHECK(StreamCreate(&stream, 1));
    CHECK(MemHostAlloc((void **)&errors, 4096, 3));
    *errors = 0;
}

void start(const char *way) {
#define QUOTE(name) #name
#define EXPANDED(name) QUOTE(name)
#define FIND(name, cuda, hip, text) name = find(way, EITHER(cuda, hip), EXPANDED(EITHER(cuda, hip)), text);
    FUNCTIONS(FIND)
    CHECK(Init(0));
#ifndef HIP
    CUcontext context;
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
#endif
    prepare();
}

static Status map_segments(Buffer *buffer, Address *address) {
    Properties properties = {.type = PINNED, .location = {ON_DEVICE, 0}};
    properties.EITHER(requestedHandleTypes, requestedHandleType) = !strcmp(buffer->kind, "exportable") ? AS_FILE : 0;
    CHECK(MemAddressReserve(address, buffer->size, 0, 0, 0));
#ifdef HIP
    if (!strcmp(buffer->kind, "uncached")) properties.type = UNCACHED;
#endif
    for (uint64_t done = 0, size; done < buffer->size; done += size) {
        Handle handle;
        size = !strcmp(buffer->kind, "uneven") && !done ? SEGMENT / 2 : SEGMENT;
        properties.allocFlags.gpuDirectRDMACapable = !strcmp(buffer->kind, "rdma") || (!strcmp(buffer->kind, "mixed") && !done);
        Status status = MemCreate(&handle, size, &properties, 0);
        if (status) return done && MemUnmap(*address, done), status;
        CHECK(MemMap(*address + done, size, 0, handle, 0));
        // The last is kept for an export. A mapping keeps the others alive.
        if (done + size < buffer->size) CHECK(MemRelease(handle));
        buffer->handles[0] = (uint64_t)handle;
    }
    return MemSetAccess(*address, buffer->size, &(Access){{ON_DEVICE, 0}, READ_WRITE}, 1);
}

bool allocate(Buffer *buffer) {
    Address address = 0;
    Status status = !strcmp(buffer->kind, "plain") ? MemAlloc(&address, buffer->size)
                  : !strcmp(buffer->kind, "async") ? MemAllocAsync(&address, buffer->size, stream)
#ifdef HIP
                  : !strncmp(buffer->kind, "flag", 4) ? hipExtMallocWithFlags(&address, buffer->size, atoi(buffer->kind + 4))
#endif
                                                   : map_segments(buffer, &address);
    buffer->address = (uint64_t)address;
    if (status != NO_MEMORY) CHECK(status);
    return !status;
}

void release(Buffer *buffer) {
    Address address = (Address)buffer->address;
    if (buffer->handles[0]) {
        finish();
        CHECK(MemRelease((Handle)buffer->handles[0]));
        CHECK(MemUnmap(address, buffer->size));
        CHECK(MemAddressFree(address, buffer->size));
    } else {
        CHECK(!strcmp(buffer->kind, "async") ? MemFreeAsync(address, stream) : MemFree(address));
    }
}

void launch(Pass it) {
    void *arguments[] = {&it.address, &it.count, &it.first, &it.old, &it.new, &it.mask, &errors};
    CHECK(LaunchKernel(kernel, (it.count + 255) / 256, 1, 1, 256, 1, 1, 0, stream, arguments, 0));
}

uint32_t finish(void) {
    CHECK(StreamSynchronize(stream));
    return *errors;
}

void measure(uint64_t *left, uint64_t *total) {
    size_t again;
    CHECK(MemGetInfo(left, total));
    CHECK(DeviceTotalMem(&again, 0));
    CHECK(again != *total);
#ifdef HIP
    hipDeviceProp_t properties;
    CHECK(hipGetDeviceProperties(&properties, 0));
    CHECK(properties.totalGlobalMem != *total);
#endif
}

// The sum of an attribute over each piece of the buffer that may have memory of its own.
static int64_t add_up(Attribute attribute, const Buffer *buffer) {
    int64_t sum = 0;
    for (uint64_t done = 0; done < buffer->size; done += GRANULE) {
        uint64_t value = 0;
        CHECK(PointerGetAttribute(&value, attribute, (Address)(buffer->address + done)));
        sum += value;
    }
    return sum;
}

// From here on the work goes to a stream of a context that is never current during a launch.
static Status work_elsewhere(void) {
    finish();
#ifdef HIP
    return hipSetDevice(1) || StreamCreate(&stream, 1) || hipSetDevice(0);
#else
    CUcontext first, second;
    return cuCtxGetCurrent(&first) || CtxCreate(&second, 0, 0, 0) || StreamCreate(&stream, 1) || cuCtxSetCurrent(first);
#endif
}

// Opens or closes the file that GUEST_OPENS names, as a library if its name is one's.
static int use_file(bool opens) {
    static void *library;
    static int file;
    const char *path = getenv("GUEST_OPENS");
    if (strstr(path, ".so")) return opens ? !(library = dlopen(path, RTLD_LAZY)) : dlclose(library);
    return opens ? (file = open(path, O_RDONLY)) < 0 : close(file);
}

#ifdef HIP
// Takes the buffer to the host and back, as one run of bytes or in rows. Rows are also cleared in between.
static Status round_trip(const Buffer *buffer, bool in_rows) {
    enum { ROW = 4096 };
    void *start = (void *)buffer->address, *copy = malloc(buffer->size);
    size_t rows = buffer->size / ROW;
    finish();
    Status status = in_rows
        ? hipMemcpy2DAsync(copy, ROW, start, ROW, ROW, rows, hipMemcpyDeviceToHost, stream)
              ?: hipMemset2DAsync(start, ROW, 0, ROW, rows, stream)
              ?: hipMemcpy2DAsync(start, ROW, copy, ROW, ROW, rows, hipMemcpyHostToDevice, stream)
        : hipMemcpyDtoHAsync(copy, start, buffer->size, stream) ?: hipMemcpyHtoDAsync(start, copy, buffer->size, stream);
    finish();
    free(copy);
    return status;
}
#endif

int64_t obey(const char *command, Buffer *buffer) {
    Address last = (Address)(buffer->address + buffer->size - 1), start;
    size_t size;
    int number;
    Address first = (Address)buffer->address;
    if (!strcmp(command, "capture")) return StreamBeginCapture(stream, 0);
    if (!strcmp(command, "end")) return StreamEndCapture(stream, &(Graph){0});
    if (!strcmp(command, "export")) return MemExportToShareableHandle(&number, (Handle)buffer->handles[0], AS_FILE, 0);
    if (!strcmp(command, "reset")) return EITHER(cuDevicePrimaryCtxReset(0), hipDeviceReset());
    if (!strcmp(command, "elsewhere")) return work_elsewhere();
    if (!strcmp(command, "open") || !strcmp(command, "close")) return use_file(*command == 'o');
    if (!strcmp(command, "blocks")) return add_up(BUFFER_ID, buffer);
    if (!strcmp(command, "tokens")) return PointerGetAttribute(&(uint64_t[2]){0}, P2P_TOKENS, first);
    if (!strcmp(command, "ipc")) return IpcGetMemHandle(&(IpcHandle){0}, first);
    if (!strcmp(command, "dmabuf")) return MemGetHandleForAddressRange(&number, first, buffer->size, 1, 0);
    if (!strcmp(command, "host")) return MemSetAccess(first, buffer->size, &(Access){{ON_HOST, 0}, READ_WRITE}, 1);
    if (!strcmp(command, "sync")) {
        CHECK(PointerSetAttribute(&(int){1}, SYNC_MEMOPS, first));
        // How many of its pieces lack the attribute.
        return (buffer->size + GRANULE - 1) / GRANULE - add_up(SYNC_MEMOPS, buffer);
    }
    // The two halves of freeing a buffer of segments.
    if (!strcmp(command, "unmap")) {
        finish();
        buffer->handles[1] = buffer->size;
        buffer->size = 0;
        return MemRelease((Handle)buffer->handles[0]) ?: MemUnmap(first, buffer->handles[1]);
    }
    if (!strcmp(command, "unreserve")) return MemAddressFree(first, buffer->handles[1]);
    if (!strcmp(command, "range")) {
        // Where the answer has 32 bits, the upper half keeps this.
        int64_t answer = 7L << 32;
        CHECK(PointerGetAttribute(&answer, RANGE_SIZE, last));
        return answer;
    }
    if (!strcmp(command, "pooled")) {
        Pool pool;
        CHECK(DeviceGetDefaultMemPool(&pool, 0));
        CHECK(MemPoolGetAttribute(pool, POOL_USED, &size));
        return size;
    }
#ifdef HIP
    if (!strcmp(command, "copy") || !strcmp(command, "rows")) return round_trip(buffer, *command == 'r');
    if (!strcmp(command, "second")) return finish(), hipSetDevice(1) ?: StreamCreate(&stream, 1);
    if (!strcmp(command, "restart")) return prepare(), 0;
#else
    if (!strcmp(command, "offers")) {
        int offers[3];
        CHECK(DeviceGetAttribute(offers, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0));
        CHECK(DeviceGetAttribute(offers + 1, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 0));
        CHECK(DeviceGetAttribute(offers + 2, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0));
        return offers[0] + offers[1] + offers[2];
    }
#endif
    // Whether its last byte is on the device, and of an allocation of just this extent.
    CHECK(strcmp(command, "whole"));
    CHECK(PointerGetAttribute(&number, MEMORY_TYPE, last));
    CHECK(MemGetAddressRange(&start, &size, last));
    return number == DEVICE_MEMORY && (uint64_t)start == buffer->address && size == buffer->size;
}

void stop(void) {}
