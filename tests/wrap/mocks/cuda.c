// What only CUDA's driver has, as cuda.h describes it. It is included by driver.c.

static Context *const primary = contexts;

static Context *new_context(Context *parent) {
    static _Atomic int count = 1;
    Context *context = &contexts[count++];
    REQUIRE(context < contexts + MOST_CONTEXTS);
    *context = (Context){.references = 1, .parent = parent};
    return context;
}

// Its allocations end with it. Those of pools and of cuMemCreate have no context.
static Status end(Context *context) {
    finish(launched);
    LOCKED(for (Mapping *it = mappings; it < mappings + MOST_MAPPINGS; it++)
        if (it->block && it->block->kind == PLAIN && it->block->context == context) unmap((Address)it->start, it->block->size));
    context->has_ended = true;
    context->life++;
    if (context == current && context != primary) current = 0;
    return 0;
}

Status cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    primary->references++;
    primary->has_ended = false;
    return *out = (CUcontext)primary, 0;
}
Status cuDevicePrimaryCtxRelease(CUdevice device) { return --primary->references ? 0 : end(primary); }
Status cuDevicePrimaryCtxReset(CUdevice device) { return end(primary); }
Status cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    return *flags = primary->flags, *is_active = !primary->has_ended, 0;
}

Status cuCtxSetCurrent(CUcontext handle) {
    Context *context = (Context *)handle;
    return context && context != primary && context->has_ended ? CUDA_ERROR_INVALID_CONTEXT : (current = context, 0);
}
Status cuCtxCreate_v2(CUcontext *out, unsigned flags, CUdevice device) { return cuCtxSetCurrent(*out = (CUcontext)new_context(0)); }
Status cuCtxCreate(CUcontext *out, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    return cuCtxCreate_v2(out, flags, device);
}
Status cuCtxDestroy(CUcontext context) { return end((Context *)context); }
Status cuCtxAttach(CUcontext *out, unsigned flags) { return current->references++, *out = (CUcontext)current, 0; }
Status cuCtxDetach(CUcontext context) { return REQUIRE((Context *)context == current), --current->references ? 0 : end(current); }
Status cuCtxGetCurrent(CUcontext *out) { return *out = (CUcontext)current, 0; }
Status cuCtxGetDevice(CUdevice *out) { return *out = 0, context_status(); }
Status cuCtxGetFlags(unsigned *out) { return *out = current->flags | CU_CTX_MAP_HOST, 0; }
Status cuCtxSetFlags(unsigned flags) { return current->flags = flags, 0; }
Status cuStreamGetCtx(Stream stream, CUcontext *out) { return *out = (CUcontext)context_of(stream), 0; }

Status cuDeviceGetDevResource(CUdevice device, CUdevResource *out, CUdevResourceType type) { return out->type = type, 0; }
Status cuDevSmResourceSplitByCount(CUdevResource *out, unsigned *count, const CUdevResource *whole, CUdevResource *rest,
                                   unsigned flags, unsigned least) {
    return *out = *whole, *count = 1, 0;
}
Status cuDevResourceGenerateDesc(CUdevResourceDesc *out, CUdevResource *resources, unsigned count) {
    return REQUIRE(count == 1 && resources->type == CU_DEV_RESOURCE_TYPE_SM), 0;
}

// A green context's own handle is not that of the context which it converts to.
Status cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc resources, CUdevice device, unsigned flags) {
    REQUIRE(flags == CU_GREEN_CTX_DEFAULT_STREAM);
    *out = (CUgreenCtx)((char *)new_context(primary) + 1);
    return cuDevicePrimaryCtxRetain(&(CUcontext){0}, device);
}
Status cuCtxFromGreenCtx(CUcontext *out, CUgreenCtx green) { return *out = (CUcontext)((char *)green - 1), 0; }
Status cuGreenCtxDestroy(CUgreenCtx green) { return end((Context *)((char *)green - 1)), cuDevicePrimaryCtxRelease(0); }

Status cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    return *out = attribute != CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0;
}

Status cuMemcpyHtoD(Address to, const void *from, size_t size) { return finish(launched), copy((void *)to, from, size); }
Status cuMemcpyDtoH(void *to, Address from, size_t size) { return finish(launched), copy(to, (void *)from, size); }
Status cuMemcpy2D(const CUDA_MEMCPY2D *it) {
    REQUIRE(it->srcMemoryType == CU_MEMORYTYPE_DEVICE && it->dstMemoryType == CU_MEMORYTYPE_HOST);
    return copy_rows(it->dstHost, it->dstPitch, (char *)it->srcDevice, it->srcPitch, it->WidthInBytes, it->Height);
}
Status cuLaunchHostFunc(Stream stream, CUhostFn function, void *data) {
    return enqueue(stream, (Launch){.function = function, .words = data});
}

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
