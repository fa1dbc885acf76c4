// An imitated card's VRAM, in a file that its processes and the test all map. CARD_METER names it.
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

// What may stand behind addresses that stay while their memory changes.
enum { BINDS_NOTHING, BINDS_VRAM, BINDS_BOTH };

// Where a HIP runtime departs from its header. rig.py says which release has which.
enum {
    // 2-D copies and fills must end in the mapping in which they start.
    CHECKS_ROWS = 1,
    // So must plain copies.
    CHECKS_COPIES = 2,
    // A block of hipMemCreate is never freed.
    LEAKS = 4,
    // Access is set only for a size that the first mappings of the reservation add up to, in the order of their making.
    COUNTS_FROM_START = 8,
    // hipMemCreate ignores the device that it is given.
    USES_CURRENT_DEVICE = 16,
    // hipMemCreate gives VRAM when it is asked for host memory.
    HOST_IS_VRAM = 32,
    // A block that was mapped is freed only with its reservation.
    HOLDS_WHILE_RESERVED = 64,
    // RANGE_SIZE has 32 bits.
    NARROW_SIZES = 128,
};

// New and freed memory is full of this.
enum { POISON = 0xdb };

typedef struct {
    _Atomic int64_t size, used, peak;
    // Held by a program that the test imagines.
    _Atomic int64_t taken;
    _Atomic int64_t binds;
    // The next so many blocks that are bound get wrong bytes.
    _Atomic int64_t sabotage;
    // The next so many allocations of VRAM fail, and not for lack of room.
    _Atomic int64_t failures;
    _Atomic int64_t quirks;
    // The part of `used` that is on HIP's second device.
    _Atomic int64_t on_second;
} Meter;

static Meter *meter;

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "mock: %s\n", #condition), abort()))

__attribute__((constructor)) static void open_meter(void) {
    REQUIRE(getenv("CARD_METER"));
    meter = mmap(0, sizeof *meter, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("CARD_METER"), O_RDWR), 0);
    REQUIRE(meter != MAP_FAILED);
}

static int64_t free_vram(void) {
    int64_t left = meter->size - meter->used - meter->taken;
    return left > 0 ? left : 0;
}

static bool take_vram(int64_t size) {
    int64_t used = meter->used += size;
    if (used + meter->taken > meter->size) {
        meter->used -= size;
        return false;
    }
    if (used > meter->peak) meter->peak = used;
    return true;
}

static bool count_down(_Atomic int64_t *count) {
    return *count > 0 && (*count)-- > 0;
}
