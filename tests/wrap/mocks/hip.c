// What only HIP's runtime has, as hip_memory.cpp and hip_device.cpp have it. It is included by driver.c.

Status hipGetDevice(int *out) { return *out = current - contexts, 0; }
Status hipSetDevice(int device) { return current = &contexts[device], 0; }
Status hipStreamGetDevice(Stream stream, int *out) { return *out = context_of(stream) - contexts, 0; }
Status hipGetLastError(void) { return 0; }
Status hipGetDeviceProperties(hipDeviceProp_t *out, int device) { return out->totalGlobalMem = meter->size, 0; }

// All that is mapped on the device is released, whoever still has a handle to it.
Status hipDeviceReset(void) {
    finish(launched);
    LOCKED(for (Mapping *it = mappings; it < mappings + MOST_MAPPINGS; it++) {
        if (!it->block || it->block->context != current) continue;
        reserve(it->start, it->block->size);
        give_back(it->block);
        it->block = 0;
    });
    current->life++;
    return 0;
}

Status hipExtMallocWithFlags(void **out, size_t size, unsigned flags) {
    return allocate(out, size, flags != hipMallocSignalMemory, PLAIN);
}

Status hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height,
                        hipMemcpyKind kind, Stream stream) {
    REQUIRE(kind == hipMemcpyDeviceToHost || kind == hipMemcpyHostToDevice);
    if (is_refused(CHECKS_ROWS, to, to_pitch * (height - 1) + width)) return INVALID;
    if (is_refused(CHECKS_ROWS, from, from_pitch * (height - 1) + width)) return INVALID;
    return copy_rows(to, to_pitch, from, from_pitch, width, height);
}

Status hipMemset2DAsync(void *start, size_t pitch, int value, size_t width, size_t height, Stream stream) {
    if (is_refused(CHECKS_ROWS, start, width * height)) return INVALID;
    for (size_t row = 0; row < height; row++) memset((char *)start + row * pitch, value, width);
    return 0;
}
