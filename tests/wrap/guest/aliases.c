// A Vulkan program whose resources overlap in one allocation. It answers each line of its input with a number.
// It keeps a copy of what each word of the allocation should be. Lavapipe lays out every image as it does a buffer.
//
//   uniforms                0, and later buffers are for uniforms too
//   memory KIB              0, after it has allocated the memory as if for a buffer
//   bind KIND START KIB     the resource's index, or -1 if the bind is refused. START is in KiB too
//   write INDEX             0, after it has filled the resource with new words
//   read INDEX              how many of the resource's words are not the last that were written there
//   destroy INDEX           0
//   tag INDEX               the buffer's private data
//   map                     the result of mapping the memory
//
// The kinds are `buffer`, `tagged` for one with private data, `sparse` for one that it binds by pages, and the images
// `linear`, `optimal`, and `aliased` for an optimal one with the flag for aliases.
#include <vulkan/vulkan.h>

#include "guest.h"

#define INFO(Type, kind, ...) &(Vk##Type){.sType = VK_STRUCTURE_TYPE_##kind, __VA_ARGS__}

// A row of an image is a KiB. The types are those of mocks/card.c.
enum { ROW = 256, MOST_KIB = 64 << 10, TAG = 77, MAPPABLE_VRAM = 4, CACHED_RAM = 3 };

typedef struct {
    VkBuffer buffer;
    VkImage image;
    uint32_t start, kib;
} Resource;

static VkDevice device;
static VkQueue queue;
static VkCommandBuffer commands;
static VkPrivateDataSlot slot;
static VkDeviceMemory memory;
static VkBuffer staging;
static VkBufferUsageFlags usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
static uint32_t *staged, expected[MOST_KIB * ROW], last_word;
static Resource resources[256];
static int count;

static VkBuffer make_buffer(uint32_t kib, VkBufferCreateFlags flags) {
    VkBuffer buffer;
    CHECK(vkCreateBuffer(device, INFO(BufferCreateInfo, BUFFER_CREATE_INFO, .flags = flags, .size = kib << 10, .usage = usage), 0, &buffer));
    return buffer;
}

static VkDeviceMemory allocate_for_buffer(uint32_t kib, uint32_t type) {
    VkDeviceMemory made;
    VkMemoryRequirements needs;
    VkBuffer buffer = make_buffer(kib, 0);
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    vkDestroyBuffer(device, buffer, 0);
    CHECK(vkAllocateMemory(device, INFO(MemoryAllocateInfo, MEMORY_ALLOCATE_INFO, .allocationSize = needs.size, .memoryTypeIndex = type), 0, &made));
    return made;
}

static void begin(void) { CHECK(vkBeginCommandBuffer(commands, INFO(CommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO))); }

static void run(void) {
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT,
        0, 1, INFO(MemoryBarrier, MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
            .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT), 0, 0, 0, 0);
    CHECK(vkEndCommandBuffer(commands));
    CHECK(vkQueueSubmit(queue, 1, INFO(SubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands), 0));
    CHECK(vkQueueWaitIdle(queue));
}

static VkResult bind_buffer(Resource *it, const char *kind) {
    bool is_sparse = !strcmp(kind, "sparse");
    VkMemoryRequirements needs;
    it->buffer = make_buffer(it->kib, is_sparse ? VK_BUFFER_CREATE_SPARSE_BINDING_BIT : 0);
    vkGetBufferMemoryRequirements(device, it->buffer, &needs);
    if (!strcmp(kind, "tagged")) CHECK(vkSetPrivateData(device, VK_OBJECT_TYPE_BUFFER, (uint64_t)it->buffer, slot, TAG));
    if (!is_sparse) return vkBindBufferMemory(device, it->buffer, memory, it->start << 10);
    VkSparseBufferMemoryBindInfo bind = {it->buffer, 1, &(VkSparseMemoryBind){0, needs.size, memory, it->start << 10}};
    VkResult result = vkQueueBindSparse(queue, 1, INFO(BindSparseInfo, BIND_SPARSE_INFO, .bufferBindCount = 1, .pBufferBinds = &bind), 0);
    CHECK(vkQueueWaitIdle(queue));
    return result;
}

static VkResult bind_image(Resource *it, const char *kind) {
    bool is_linear = !strcmp(kind, "linear");
    VkImageLayout first = is_linear ? VK_IMAGE_LAYOUT_PREINITIALIZED : VK_IMAGE_LAYOUT_UNDEFINED;
    VkMemoryRequirements needs;
    CHECK(vkCreateImage(device, INFO(ImageCreateInfo, IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D,
        .flags = !strcmp(kind, "aliased") ? VK_IMAGE_CREATE_ALIAS_BIT : 0, .format = VK_FORMAT_R8G8B8A8_UINT,
        .extent = {ROW, it->kib, 1}, .mipLevels = 1, .arrayLayers = 1, .samples = 1, .initialLayout = first,
        .tiling = is_linear ? VK_IMAGE_TILING_LINEAR : VK_IMAGE_TILING_OPTIMAL,
        .usage = VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT), 0, &it->image));
    vkGetImageMemoryRequirements(device, it->image, &needs);
    VkResult result = vkBindImageMemory(device, it->image, memory, it->start << 10);
    if (result) return result;
    begin();
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0, 0, 0, 0, 1,
        INFO(ImageMemoryBarrier, IMAGE_MEMORY_BARRIER, .oldLayout = first, .newLayout = VK_IMAGE_LAYOUT_GENERAL,
            .image = it->image, .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}));
    run();
    return VK_SUCCESS;
}

static void destroy(Resource *it) {
    vkDestroyBuffer(device, it->buffer, 0);
    vkDestroyImage(device, it->image, 0);
    *it = (Resource){0};
}

static void copy(const Resource *it, bool is_write) {
    VkBufferCopy range = {.size = it->kib << 10};
    VkBufferImageCopy rows = {.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1}, .imageExtent = {ROW, it->kib, 1}};
    begin();
    if (it->buffer) vkCmdCopyBuffer(commands, is_write ? staging : it->buffer, is_write ? it->buffer : staging, 1, &range);
    else if (is_write) vkCmdCopyBufferToImage(commands, staging, it->image, VK_IMAGE_LAYOUT_GENERAL, 1, &rows);
    else vkCmdCopyImageToBuffer(commands, it->image, VK_IMAGE_LAYOUT_GENERAL, staging, 1, &rows);
    run();
}

static int64_t answer(const char *line) {
    char word[16] = "";
    uint32_t number = 0;
    uint64_t found = 0;
    Resource *it = &resources[count];
    if (sscanf(line, "bind %15s %u %u", word, &it->start, &it->kib) == 3) {
        VkResult result = strstr("buffer tagged sparse", word) ? bind_buffer(it, word) : bind_image(it, word);
        if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return destroy(it), -1;
        CHECK(result);
        return count++;
    }
    sscanf(line, "%15s %u", word, &number);
    if (!strcmp(word, "uniforms")) return usage |= VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT, 0;
    if (!strcmp(word, "memory")) return memory = allocate_for_buffer(number, MAPPABLE_VRAM), 0;
    if (!strcmp(word, "map")) return vkMapMemory(device, memory, 0, VK_WHOLE_SIZE, 0, &(void *){0});
    it = &resources[number];
    uint32_t *words = expected + it->start * ROW;
    if (!strcmp(word, "destroy")) return destroy(it), 0;
    if (!strcmp(word, "tag")) return vkGetPrivateData(device, VK_OBJECT_TYPE_BUFFER, (uint64_t)it->buffer, slot, &found), found;
    if (!strcmp(word, "write")) {
        for (uint32_t index = 0; index < it->kib * ROW; index++) staged[index] = words[index] = ++last_word;
        return copy(it, true), 0;
    }
    CHECK(strcmp(word, "read"));
    copy(it, false);
    for (uint32_t index = 0; index < it->kib * ROW; index++) found += words[index] && staged[index] != words[index];
    return found;
}

int main(void) {
    VkInstance instance;
    VkPhysicalDevice card;
    VkCommandPool pool;
    setvbuf(stdout, 0, _IOLBF, 0);
    CHECK(vkCreateInstance(INFO(InstanceCreateInfo, INSTANCE_CREATE_INFO,
        .pApplicationInfo = INFO(ApplicationInfo, APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3)), 0, &instance));
    vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &card);
    CHECK(vkCreateDevice(card, INFO(DeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
        .pNext = INFO(PhysicalDeviceVulkan13Features, PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, .privateData = true),
        .pQueueCreateInfos = INFO(DeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &(float){1}),
        .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.sparseBinding = true}), 0, &device));
    vkGetDeviceQueue(device, 0, 0, &queue);
    CHECK(vkCreatePrivateDataSlot(device, INFO(PrivateDataSlotCreateInfo, PRIVATE_DATA_SLOT_CREATE_INFO), 0, &slot));
    CHECK(vkCreateCommandPool(device, INFO(CommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO,
        .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT), 0, &pool));
    CHECK(vkAllocateCommandBuffers(device, INFO(CommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
        .commandPool = pool, .commandBufferCount = 1), &commands));
    VkDeviceMemory staging_memory = allocate_for_buffer(MOST_KIB, CACHED_RAM);
    staging = make_buffer(MOST_KIB, 0);
    CHECK(vkBindBufferMemory(device, staging, staging_memory, 0));
    CHECK(vkMapMemory(device, staging_memory, 0, VK_WHOLE_SIZE, 0, (void **)&staged));

    for (char line[99]; fgets(line, sizeof line, stdin);) printf("%ld\n", answer(line));

    for (int index = 0; index < count; index++) destroy(&resources[index]);
    vkDestroyBuffer(device, staging, 0);
    vkFreeMemory(device, staging_memory, 0);
    vkFreeMemory(device, memory, 0);
    vkDestroyCommandPool(device, pool, 0);
    vkDestroyPrivateDataSlot(device, slot, 0);
    vkDestroyDevice(device, 0);
    vkDestroyInstance(instance, 0);
}
