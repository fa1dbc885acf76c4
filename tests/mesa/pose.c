// Goes before Mesa's drm-shim, and changes the kernel's answers into those of another card or machine.
//
//   POSE_VRAM, POSE_GTT, POSE_GTT_USED   sizes in MiB. For Intel, POSE_GTT is the system's RAM
//   POSE_STRIX_HALO                      makes strix1 the larger chip of its family
//   POSE_LOSE_AFTER                      AMD's card is reset after so many submissions
//   POSE_FILES                           a folder whose files take the place of those at the same paths under /

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "drm-uapi/amdgpu_drm.h"
#include "drm-uapi/i915_drm.h"

static __u64 bytes_or(const char *variable, __u64 otherwise) {
    const char *mib = getenv(variable);
    return mib ? strtoull(mib, NULL, 10) << 20 : otherwise;
}

static void resize(struct drm_amdgpu_heap_info *heap, const char *variable) {
    heap->total_heap_size = heap->usable_heap_size = bytes_or(variable, heap->total_heap_size);
    heap->max_allocation = heap->total_heap_size / 4 * 3;
}

// 40 compute units, in two engines of two arrays. Mesa tells the chip by its revision.
static void make_strix_halo(struct drm_amdgpu_info_device *device) {
    device->external_rev = 0xc1;
    device->num_shader_engines = 2;
    device->num_cu_per_sh = 10;
    device->cu_active_number = 40;
    device->num_shader_visible_vgprs = 1536;
    for (int array = 0; array < 4; array++) device->cu_bitmap[array / 2][array % 2] = 0x3ff;
}

static int amd_info(const struct drm_amdgpu_info *info, int result) {
    void *answer = (void *)info->return_pointer;
    if (info->query == AMDGPU_INFO_DEV_INFO && getenv("POSE_STRIX_HALO")) make_strix_halo(answer);
    // The shim refuses both. RADV asks for the first before any usage, and ignores its sizes.
    if (info->query == AMDGPU_INFO_VRAM_GTT) return 0;
    if (info->query == AMDGPU_INFO_GTT_USAGE) {
        *(__u64 *)answer = bytes_or("POSE_GTT_USED", 0);
        return 0;
    }
    if (info->query != AMDGPU_INFO_MEMORY) return result;
    struct drm_amdgpu_memory_info *memory = answer;
    resize(&memory->vram, "POSE_VRAM");
    resize(&memory->cpu_accessible_vram, "POSE_VRAM");
    resize(&memory->gtt, "POSE_GTT");
    memory->gtt.heap_usage = bytes_or("POSE_GTT_USED", 0);
    return result;
}

static void intel_query(const struct drm_i915_query *query) {
    const struct drm_i915_query_item *item = (void *)query->items_ptr;
    if (item->query_id != DRM_I915_QUERY_MEMORY_REGIONS || !item->data_ptr) return;
    struct drm_i915_query_memory_regions *all = (void *)item->data_ptr;
    for (struct drm_i915_memory_region_info *it = all->regions; it < all->regions + all->num_regions; it++) {
        const char *variable = it->region.memory_class == I915_MEMORY_CLASS_DEVICE ? "POSE_VRAM" : "POSE_GTT";
        it->probed_size = it->unallocated_size = bytes_or(variable, it->probed_size);
    }
}

int ioctl(int file, unsigned long request, void *argument) {
    static atomic_long submissions;
    const char *limit = getenv("POSE_LOSE_AFTER");
    if (request == DRM_IOCTL_AMDGPU_CS && limit && submissions++ >= atol(limit)) {
        errno = ECANCELED;
        return -1;
    }
    int (*next)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
    int result = next(file, request, argument);
    if (request == DRM_IOCTL_I915_QUERY && result == 0) intel_query(argument);
    return request == DRM_IOCTL_AMDGPU_INFO ? amd_info(argument, result) : result;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    char posed[PATH_MAX];
    const char *folder = getenv("POSE_FILES");
    if (folder && snprintf(posed, sizeof posed, "%s/%s", folder, path) < PATH_MAX && access(posed, F_OK) == 0) path = posed;
    int (*next)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    return next(path, flags, mode);
}
