// Fails the calls that outcore makes to the system and to Vulkan, one at a time. It is preloaded, under the name of the
// Vulkan loader. A call's site is its innermost frames, and each site fails at its first so many turns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SITES 65536
// From Vulkan's headers.
#define OUT_OF_DEVICE_MEMORY -2

// faults.py maps the same file.
static struct {
    // A new round allows one more fault. In round 0 there is none.
    uint32_t round, frames, turns, read_only, only_vulkan;
    // The last round that had a fault, and the Vulkan objects that are alive.
    uint32_t failed_round, objects;
    char failed_call[40];
    struct site { uint64_t hash; uint32_t failures, round, turn; } sites[SITES];
} *shared;

static uintptr_t program_start, program_end;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int find_program(struct dl_phdr_info *first, size_t size, void *unused) {
    program_start = first->dlpi_addr;
    for (const ElfW(Phdr) *it = first->dlpi_phdr; it < first->dlpi_phdr + first->dlpi_phnum; it++) {
        if (it->p_type == PT_LOAD) program_end = program_start + it->p_vaddr + it->p_memsz;
    }
    return 1;
}

__attribute__((constructor)) static void start(void) {
    int file = syscall(SYS_open, getenv("FAULTS_FILE"), O_RDWR), read_and_write = 3, with_others = 1;
    shared = (void *)syscall(SYS_mmap, NULL, sizeof *shared, read_and_write, with_others, file, 0L);
    close(file);
    shared->objects = 0;
    dl_iterate_phdr(find_program, NULL);
}

static bool is_ours(void *code) { return (uintptr_t)code >= program_start && (uintptr_t)code < program_end; }

static bool fails(const char *call) {
    if (shared->failed_round == shared->round) return false;
    void *frames[64];
    uint64_t hash = 1;
    for (int at = 0, count = backtrace(frames, 64), used = 0; at < count && used < shared->frames; at++) {
        if (is_ours(frames[at])) hash = (hash ^ ((uintptr_t)frames[at] - program_start)) * 0x100000001b3, used++;
    }
    pthread_mutex_lock(&lock);
    struct site *site = &shared->sites[hash % (SITES / 2)];
    while (site->hash && site->hash != hash) site++;
    site->turn = site->round == shared->round ? site->turn + 1 : 1;
    site->hash = hash, site->round = shared->round;
    bool failing = shared->failed_round != shared->round && site->turn > site->failures && site->failures < shared->turns;
    if (failing) site->failures++, shared->failed_round = shared->round, strncpy(shared->failed_call, call, 39);
    pthread_mutex_unlock(&lock);
    return failing;
}

static bool is_file(int file) {
    struct stat found;
    return file > STDERR_FILENO && syscall(SYS_fstat, file, &found) == 0 && S_ISREG(found.st_mode);
}

// Every function here takes at most six words.
typedef intptr_t word;
#define WORDS word a, word b, word c, word d, word e, word f
typedef word function(WORDS);

#define SYSTEM(name, counts, writes, error, result)                            \
    word fail_##name(WORDS) __asm__(#name);                                    \
    word fail_##name(WORDS) {                                                  \
        static function *real;                                                 \
        if (is_ours(__builtin_return_address(0)) && (counts)) {                \
            if (shared->read_only && (writes)) return errno = EROFS, result;   \
            if (!shared->only_vulkan && fails(#name)) return errno = error, result; \
        }                                                                      \
        if (!real) real = dlsym(RTLD_NEXT, #name);                             \
        return real(a, b, c, d, e, f);                                         \
    }

SYSTEM(open64, true, (b & O_ACCMODE) != O_RDONLY, EMFILE, -1)
SYSTEM(opendir, true, false, EMFILE, 0)
SYSTEM(readdir64, true, false, EIO, 0)
// Rust asks once whether the system has it, with no path.
SYSTEM(statx, b != 0, false, EIO, -1)
SYSTEM(read, is_file(a), false, EIO, -1)
SYSTEM(pread64, true, false, EIO, -1)
SYSTEM(write, is_file(a), true, ENOSPC, -1)
SYSTEM(pwrite64, true, true, ENOSPC, -1)
SYSTEM(fsync, true, true, EIO, -1)
SYSTEM(futimens, true, true, EIO, -1)
SYSTEM(flock, true, false, ENOLCK, -1)
SYSTEM(mkdir, true, access((char *)a, F_OK) != 0, ENOSPC, -1)
SYSTEM(rename, true, true, ENOSPC, -1)
SYSTEM(unlink, true, true, EIO, -1)
// The smallest are Rust's own, for each thread's signals.
SYSTEM(mmap, true, false, ENOMEM, -1)
SYSTEM(mmap64, b > 64 << 10, false, ENOMEM, -1)
SYSTEM(pthread_create, true, false, EAGAIN, EAGAIN)

// Each of these makes an object that the second destroys.
#define OBJECTS(X)                                        \
    X(vkAllocateMemory, vkFreeMemory)                     \
    X(vkCreateBuffer, vkDestroyBuffer)                    \
    X(vkCreateCommandPool, vkDestroyCommandPool)          \
    X(vkCreateComputePipelines, vkDestroyPipeline)        \
    X(vkCreateDescriptorPool, vkDestroyDescriptorPool)    \
    X(vkCreateDescriptorSetLayout, vkDestroyDescriptorSetLayout) \
    X(vkCreatePipelineLayout, vkDestroyPipelineLayout)    \
    X(vkCreateSemaphore, vkDestroySemaphore)              \
    X(vkCreateShaderModule, vkDestroyShaderModule)
#define CALLS(X) \
    X(vkAllocateCommandBuffers) X(vkAllocateDescriptorSets) X(vkBeginCommandBuffer) X(vkBindBufferMemory) \
    X(vkCreateDevice) X(vkCreateInstance) X(vkEndCommandBuffer) X(vkMapMemory) X(vkQueueSubmit) X(vkResetCommandPool)

#define FAILING(name, made)                                               \
    static function *real_##name;                                         \
    static int fail_##name(WORDS) {                                       \
        int result = fails(#name) ? OUT_OF_DEVICE_MEMORY : real_##name(a, b, c, d, e, f); \
        __atomic_add_fetch(&shared->objects, made * (result == 0), __ATOMIC_SEQ_CST); \
        return result;                                                    \
    }
#define CALL(name) FAILING(name, 0)
#define OBJECT(make, destroy)                                             \
    FAILING(make, 1)                                                      \
    static function *real_##destroy;                                      \
    static void fail_##destroy(WORDS) {                                   \
        __atomic_sub_fetch(&shared->objects, b != 0, __ATOMIC_SEQ_CST);   \
        real_##destroy(a, b, c, d, e, f);                                 \
    }
CALLS(CALL)
OBJECTS(OBJECT)

typedef void *lookup(void *owner, const char *name);
static lookup *real_vkGetDeviceProcAddr;
static lookup fail_vkGetDeviceProcAddr;

static void *replace(const char *asked, void *found) {
#define REPLACE(name) if (found && !strcmp(asked, #name)) return real_##name = found, fail_##name;
#define REPLACE_BOTH(make, destroy) REPLACE(make) REPLACE(destroy)
    REPLACE(vkGetDeviceProcAddr) CALLS(REPLACE) OBJECTS(REPLACE_BOTH)
    return found;
}

static void *fail_vkGetDeviceProcAddr(void *device, const char *name) {
    return replace(name, real_vkGetDeviceProcAddr(device, name));
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    static lookup *real;
    if (!real) real = dlsym(dlopen(getenv("FAULTS_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    return replace(name, real(instance, name));
}
