// What the guest needs of a GPU API. Its one kernel checks that each word is as the last pass left it, and rewrites it.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) do { int status_ = (call); if (status_) printf("failed %d in %s\n", status_, #call), exit(1); } while (0)

// A word is `hash(first + index) & mask`, plus the pass's seed. An `old` of zero checks nothing.
typedef struct {
    uint64_t address;
    uint32_t count, first, old, new, mask;
} Pass;

typedef struct {
    char kind[16];
    uint64_t size, address;
    uint32_t seed, mask;
    // The API's own.
    uint64_t handles[3];
} Buffer;

void start(const char *way);
// Returns false if the card is full.
bool allocate(Buffer *buffer);
void release(Buffer *buffer);
void launch(Pass pass);
// Waits, and returns how many words were ever wrong.
uint32_t finish(void);
void measure(uint64_t *left, uint64_t *total);
// For the commands of one API. It returns the answer.
int64_t obey(const char *command, Buffer *buffer);
void stop(void);
