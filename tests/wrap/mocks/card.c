// A Vulkan layer that makes lavapipe a small discrete card, with the memory types of an NVIDIA one.
#include <pthread.h>
#include <string.h>
#include <vulkan/vk_layer.h>

#include "meter.h"

enum { PLAIN_RAM, VRAM, UNCACHED_RAM, CACHED_RAM, MAPPABLE_VRAM, TYPES };

#define INSTANCE_HOOKS(X) \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures) \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceMemoryProperties2) X(CreateDevice)
#define DEVICE_HOOKS(X) \
    X(AllocateMemory) X(FreeMemory) X(CreateBuffer) X(DestroyBuffer) X(QueueBindSparse) \
    X(GetBufferMemoryRequirements) X(GetBufferMemoryRequirements2) X(GetDeviceBufferMemoryRequirements) \
    X(GetImageMemoryRequirements) X(GetImageMemoryRequirements2) X(GetDeviceImageMemoryRequirements)
#define DECLARE(name) PFN_vk##name name;

// Lavapipe's functions are the same for all its instances and devices.
static struct {
    PFN_vkGetInstanceProcAddr instance_command;
    PFN_vkGetDeviceProcAddr device_command;
    INSTANCE_HOOKS(DECLARE) DEVICE_HOOKS(DECLARE) DECLARE(MapMemory) DECLARE(UnmapMemory)
} next;

// An allocation, or a buffer that cannot have every type.
typedef struct {
    void *handle;
    VkDevice device;
    VkDeviceSize size;
    uint32_t type, allowed_types;
} Object;

static Object objects[1 << 14];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Returns what is known of a handle, and puts `replacement` in its place if there is one. A null handle is a free place.
static Object look_up(void *handle, const Object *replacement) {
    Object found = {0};
    pthread_mutex_lock(&lock);
    for (Object *it = objects; it < objects + sizeof objects / sizeof *objects; it++) {
        if (it->handle != handle) continue;
        found = *it;
        if (replacement) *it = *replacement;
        break;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static bool is_vram(uint32_t type) { return type == VRAM || type == MAPPABLE_VRAM; }

static void fill(Object memory, int byte) {
    void *bytes;
    REQUIRE(next.MapMemory(memory.device, memory.handle, 0, VK_WHOLE_SIZE, 0, &bytes) == VK_SUCCESS);
    memset(bytes, byte, memory.size);
    next.UnmapMemory(memory.device, memory.handle);
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
    next.GetPhysicalDeviceProperties(device, out);
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
    next.GetPhysicalDeviceProperties2(device, out);
    out->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

static void GetPhysicalDeviceFeatures(VkPhysicalDevice device, VkPhysicalDeviceFeatures *out) {
    next.GetPhysicalDeviceFeatures(device, out);
    out->sparseBinding = meter->binds != BINDS_NOTHING;
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *out) {
    enum {
        LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
        MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    };
    (void)device;
    *out = (VkPhysicalDeviceMemoryProperties){
        TYPES,
        {{0, 1}, {LOCAL, 0}, {MAPPABLE, 1}, {MAPPABLE | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 1}, {LOCAL | MAPPABLE, 0}},
        2,
        {{meter->size, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {8ull << 30, 0}},
    };
    if (getenv("CARD_WITHOUT_MAPPABLE_VRAM")) out->memoryTypes[MAPPABLE_VRAM].propertyFlags = LOCAL;
}

static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *out) {
    GetPhysicalDeviceMemoryProperties(device, &out->memoryProperties);
    for (VkPhysicalDeviceMemoryBudgetPropertiesEXT *it = out->pNext; it; it = it->pNext) {
        if (it->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT) continue;
        *it = (VkPhysicalDeviceMemoryBudgetPropertiesEXT){it->sType, it->pNext, {free_vram(), 8ull << 30}, {0}};
    }
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *callbacks,
                               VkDeviceMemory *out) {
    VkMemoryAllocateInfo real = *info;
    real.memoryTypeIndex = 0;
    if (is_vram(info->memoryTypeIndex) && count_down(&meter->failures)) return VK_ERROR_UNKNOWN;
    if (is_vram(info->memoryTypeIndex) && !take_vram(info->allocationSize)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    REQUIRE(next.AllocateMemory(device, &real, callbacks, out) == VK_SUCCESS);
    Object memory = {*out, device, info->allocationSize, info->memoryTypeIndex};
    look_up(0, &memory);
    fill(memory, POISON);
    return VK_SUCCESS;
}

static void FreeMemory(VkDevice device, VkDeviceMemory handle, const VkAllocationCallbacks *callbacks) {
    Object memory = look_up(handle, &(Object){0});
    if (memory.handle) fill(memory, POISON);
    if (is_vram(memory.type)) meter->used -= memory.size;
    next.FreeMemory(device, handle, callbacks);
}

static VkResult QueueBindSparse(VkQueue queue, uint32_t count, const VkBindSparseInfo *infos, VkFence fence) {
    for (const VkBindSparseInfo *info = infos; info < infos + count; info++)
        for (uint32_t buffer = 0; buffer < info->bufferBindCount; buffer++)
            for (uint32_t index = 0; index < info->pBufferBinds[buffer].bindCount; index++) {
                VkDeviceMemory memory = info->pBufferBinds[buffer].pBinds[index].memory;
                if (memory && count_down(&meter->sabotage)) fill(look_up(memory, 0), 0x3c);
            }
    return next.QueueBindSparse(queue, count, infos, fence);
}

enum { ALL_TYPES = (1 << TYPES) - 1 };

static uint32_t buffer_types(const VkBufferCreateInfo *info) {
    if (getenv("CARD_WITH_CHOOSY_UNIFORMS") && info->usage & VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT) return 1 << MAPPABLE_VRAM;
    return info->flags & VK_BUFFER_CREATE_SPARSE_BINDING_BIT && meter->binds == BINDS_VRAM ? 1 << VRAM : ALL_TYPES;
}

static uint32_t types_of(VkBuffer buffer) { return look_up(buffer, 0).allowed_types ?: ALL_TYPES; }

static VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo *info, const VkAllocationCallbacks *callbacks,
                             VkBuffer *out) {
    VkResult result = next.CreateBuffer(device, info, callbacks, out);
    if (!result && buffer_types(info) != ALL_TYPES) look_up(0, &(Object){.handle = *out, .allowed_types = buffer_types(info)});
    return result;
}

static void DestroyBuffer(VkDevice device, VkBuffer buffer, const VkAllocationCallbacks *callbacks) {
    look_up(buffer, &(Object){0});
    next.DestroyBuffer(device, buffer, callbacks);
}

// NVIDIA's images cannot be in RAM that the CPU maps.
static uint32_t image_types(void) {
    return getenv("CARD_WITH_CHOOSY_IMAGES") ? 1 << PLAIN_RAM | 1 << VRAM | 1 << MAPPABLE_VRAM : ALL_TYPES;
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out) {
    next.GetBufferMemoryRequirements(device, buffer, out);
    out->memoryTypeBits = types_of(buffer);
}

static void GetImageMemoryRequirements(VkDevice device, VkImage image, VkMemoryRequirements *out) {
    next.GetImageMemoryRequirements(device, image, out);
    out->memoryTypeBits = image_types();
}

#define REQUIREMENTS(name, Info, bits) \
    static void name(VkDevice device, const Info *info, VkMemoryRequirements2 *out) { \
        next.name(device, info, out); \
        out->memoryRequirements.memoryTypeBits = bits; \
    }
REQUIREMENTS(GetBufferMemoryRequirements2, VkBufferMemoryRequirementsInfo2, types_of(info->buffer))
REQUIREMENTS(GetDeviceBufferMemoryRequirements, VkDeviceBufferMemoryRequirements, buffer_types(info->pCreateInfo))
REQUIREMENTS(GetImageMemoryRequirements2, VkImageMemoryRequirementsInfo2, image_types())
REQUIREMENTS(GetDeviceImageMemoryRequirements, VkDeviceImageMemoryRequirements, image_types())

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *callbacks, VkInstance *out) {
    VkLayerInstanceCreateInfo *link = (void *)info->pNext;
    while (link->sType != VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO || link->function) link = (void *)link->pNext;
    next.instance_command = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = ((PFN_vkCreateInstance)next.instance_command(0, "vkCreateInstance"))(info, callbacks, out);
#define LOAD(name) next.name = (PFN_vk##name)next.instance_command(*out, "vk" #name);
    if (!result) { INSTANCE_HOOKS(LOAD) }
#undef LOAD
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice device, const VkDeviceCreateInfo *info, const VkAllocationCallbacks *callbacks,
                             VkDevice *out) {
    VkLayerDeviceCreateInfo *link = (void *)info->pNext;
    while (link->sType != VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO || link->function) link = (void *)link->pNext;
    next.device_command = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = next.CreateDevice(device, info, callbacks, out);
#define LOAD(name) next.name = (PFN_vk##name)next.device_command(*out, "vk" #name);
    if (!result) { DEVICE_HOOKS(LOAD) LOAD(MapMemory) LOAD(UnmapMemory) }
    return result;
}

#define HOOK(hook) if (!strcmp(name, "vk" #hook) || !strcmp(name, "vk" #hook "KHR")) return (PFN_vkVoidFunction)hook;

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    PFN_vkVoidFunction real = next.device_command(device, name);
    if (real) { HOOK(GetDeviceProcAddr) DEVICE_HOOKS(HOOK) }
    return real;
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *name) {
    HOOK(GetInstanceProcAddr) HOOK(GetDeviceProcAddr) HOOK(CreateInstance) INSTANCE_HOOKS(HOOK)
    return instance ? next.instance_command(instance, name) : 0;
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *terms) {
    terms->loaderLayerInterfaceVersion = 2;
    terms->pfnGetInstanceProcAddr = GetInstanceProcAddr;
    terms->pfnGetDeviceProcAddr = GetDeviceProcAddr;
    terms->pfnGetPhysicalDeviceProcAddr = 0;
    return VK_SUCCESS;
}
