// The guest on Vulkan. It keeps only a buffer's address, and takes mappable VRAM where there is some, as llama.cpp does.
// Its kinds of buffer:
//   plain    has an allocation to itself
//   spare    is a quarter of its allocation, in the middle
//   alias    is the first bytes of the last plain one's memory, so with a mask of 0 each must see the other's words
//   inside   is like that, a little way in
//   sparse   is sparse, and bound by the guest
//   image    has an image after it, in one allocation
#include <vulkan/vulkan.h>

#include "guest.h"

#define INFO(Type, kind, ...) &(Vk##Type){.sType = VK_STRUCTURE_TYPE_##kind, __VA_ARGS__}

enum { LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT };
enum { MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT };

static const uint32_t code[] =
#include "pass.inc"
    ;

static VkInstance instance;
static VkPhysicalDevice card;
static VkDevice device;
static VkQueue queue;
static VkPipelineLayout layout;
static VkPipeline pipeline;
static VkCommandPool pool;
static VkDeviceMemory last_plain;
static Buffer errors = {.kind = "host", .size = 4096};
static volatile uint32_t *error_count;

static int type_with(uint32_t bits, VkMemoryPropertyFlags flags) {
    VkPhysicalDeviceMemoryProperties memory;
    vkGetPhysicalDeviceMemoryProperties(card, &memory);
    for (uint32_t type = 0; type < memory.memoryTypeCount; type++)
        if (bits >> type & 1 && (memory.memoryTypes[type].propertyFlags & flags) == flags) return type;
    return -1;
}

static bool is(const Buffer *buffer, const char *kind) { return !strcmp(buffer->kind, kind); }

bool allocate(Buffer *it) {
    VkBuffer buffer;
    VkImage image = 0;
    VkDeviceMemory memory = last_plain;
    VkMemoryRequirements needs, image_needs = {0};
    if (is(it, "image")) {
        CHECK(vkCreateImage(device, INFO(ImageCreateInfo, IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D,
            .format = VK_FORMAT_R8G8B8A8_UNORM, .extent = {1024, 1024, 1}, .mipLevels = 1, .arrayLayers = 1, .samples = 1,
            .usage = VK_IMAGE_USAGE_STORAGE_BIT), 0, &image));
        vkGetImageMemoryRequirements(device, image, &image_needs);
    }
    CHECK(vkCreateBuffer(device, INFO(BufferCreateInfo, BUFFER_CREATE_INFO, .size = it->size, .flags = is(it, "sparse"),
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT), 0, &buffer));
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    int type = type_with(needs.memoryTypeBits, is(it, "host") ? MAPPABLE : LOCAL | MAPPABLE);
    VkDeviceSize offset = is(it, "spare") ? 2 * needs.size : is(it, "inside") ? needs.alignment : 0;
    bool is_shared = is(it, "alias") || is(it, "inside");
    VkResult result = is_shared ? 0 : vkAllocateMemory(device, INFO(MemoryAllocateInfo, MEMORY_ALLOCATE_INFO,
        .pNext = INFO(MemoryAllocateFlagsInfo, MEMORY_ALLOCATE_FLAGS_INFO, .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
        .allocationSize = (offset ? 2 * offset : needs.size) + image_needs.size,
        .memoryTypeIndex = type < 0 ? type_with(needs.memoryTypeBits, LOCAL) : type), 0, &memory);
    *it->handles = (uint64_t)buffer;
    it->handles[1] = result || is_shared ? 0 : (uint64_t)memory;
    it->handles[2] = (uint64_t)image;
    if (!result && is(it, "sparse")) {
        VkSparseBufferMemoryBindInfo bind = {buffer, 1, &(VkSparseMemoryBind){.size = needs.size, .memory = memory}};
        CHECK(vkQueueBindSparse(queue, 1, INFO(BindSparseInfo, BIND_SPARSE_INFO, .bufferBindCount = 1, .pBufferBinds = &bind), 0));
        finish();
    } else if (!result) {
        result = vkBindBufferMemory(device, buffer, memory, offset);
    }
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return release(it), false;
    CHECK(result);
    if (image) CHECK(vkBindImageMemory(device, image, memory, needs.size));
    if (is(it, "plain")) last_plain = memory;
    it->address = vkGetBufferDeviceAddress(device, INFO(BufferDeviceAddressInfo, BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer));
    return true;
}

void release(Buffer *it) {
    CHECK(vkDeviceWaitIdle(device));
    vkDestroyImage(device, (VkImage)it->handles[2], 0);
    vkDestroyBuffer(device, (VkBuffer)it->handles[0], 0);
    vkFreeMemory(device, (VkDeviceMemory)it->handles[1], 0);
}

void start(const char *way) {
    VkShaderModule module;
    CHECK(vkCreateInstance(INFO(InstanceCreateInfo, INSTANCE_CREATE_INFO,
        .pApplicationInfo = INFO(ApplicationInfo, APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_2)), 0, &instance));
    vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &card);
    VkPhysicalDeviceFeatures features;
    vkGetPhysicalDeviceFeatures(card, &features);
    CHECK(vkCreateDevice(card, INFO(DeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
        .pNext = INFO(PhysicalDeviceVulkan12Features, PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .bufferDeviceAddress = true),
        .pQueueCreateInfos = INFO(DeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &(float){1}),
        .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.sparseBinding = features.sparseBinding}), 0, &device));
    vkGetDeviceQueue(device, 0, 0, &queue);
    CHECK(vkCreateShaderModule(device, INFO(ShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO,
        .codeSize = sizeof code, .pCode = code), 0, &module));
    CHECK(vkCreatePipelineLayout(device, INFO(PipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
        .pPushConstantRanges = &(VkPushConstantRange){VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Pass) + 8}), 0, &layout));
    CHECK(vkCreateComputePipelines(device, 0, 1, INFO(ComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO, .layout = layout,
        .stage = *INFO(PipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO,
            .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = "main")), 0, &pipeline));
    vkDestroyShaderModule(device, module, 0);
    CHECK(vkCreateCommandPool(device, INFO(CommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO), 0, &pool));
    CHECK(!allocate(&errors));
    CHECK(vkMapMemory(device, (VkDeviceMemory)errors.handles[1], 0, 4, 0, (void **)&error_count));
    *error_count = 0;
}

void launch(Pass pass) {
    VkCommandBuffer commands;
    struct { Pass pass; uint64_t errors; } constants = {pass, errors.address};
    CHECK(vkAllocateCommandBuffers(device, INFO(CommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
        .commandPool = pool, .commandBufferCount = 1), &commands));
    CHECK(vkBeginCommandBuffer(commands, INFO(CommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO)));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdPushConstants(commands, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof constants, &constants);
    vkCmdDispatch(commands, pass.count / 8192 + 1, 1, 1);
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT,
        0, 1, INFO(MemoryBarrier, MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
            .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT), 0, 0, 0, 0);
    CHECK(vkEndCommandBuffer(commands));
    CHECK(vkQueueSubmit(queue, 1, INFO(SubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands), 0));
}

uint32_t finish(void) {
    CHECK(vkQueueWaitIdle(queue));
    return *error_count;
}

void measure(uint64_t *left, uint64_t *total) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 *memory = INFO(PhysicalDeviceMemoryProperties2, PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget);
    vkGetPhysicalDeviceMemoryProperties2(card, memory);
    *left = budget.heapBudget[0] - budget.heapUsage[0];
    *total = memory->memoryProperties.memoryHeaps[0].size;
}

int64_t obey(const char *command, Buffer *buffer) { return -1; }

void stop(void) {
    release(&errors);
    vkDestroyCommandPool(device, pool, 0);
    vkDestroyPipeline(device, pipeline, 0);
    vkDestroyPipelineLayout(device, layout, 0);
    vkDestroyDevice(device, 0);
    vkDestroyInstance(instance, 0);
}
