// A GPU program that knows nothing of outcore. It answers each line of its input with a number.
//
//   alloc KIND KIB MASK   the buffer's index, or -1 if the card is full. It is filled, and MASK says how randomly
//   free INDEX            0
//   check                 how many words were ever wrong, after a pass that changes none
//   change INDEX          the same, after a pass that changes that buffer
//   churn                 the same, after passes that change all of them until the next line comes
//   left, total           the card's bytes
#include <poll.h>

#include "guest.h"

enum { MOST = 4096, SPAN = 1 << 28 };

static Buffer buffers[MOST];
static int count;

static void pass(Buffer *buffer, uint32_t seed) {
    for (uint64_t done = 0; done < buffer->size / 4; done += SPAN) {
        uint64_t left = buffer->size / 4 - done;
        uint32_t first = (buffer - buffers) * 0x3c6ef372u + done + (done >> 32);
        launch((Pass){buffer->address + 4 * done, left < SPAN ? left : SPAN, first, buffer->seed, seed, buffer->mask});
    }
    buffer->seed = seed;
}

static void pass_all(uint32_t step) {
    for (int index = 0; index < count; index++) pass(&buffers[index], buffers[index].seed + step);
}

static int64_t answer(const char *line) {
    char command[16] = "";
    int index = 0;
    uint64_t left, total;
    Buffer *new = &buffers[count];
    if (sscanf(line, "alloc %15s %lu %x", new->kind, &new->size, &new->mask) == 3) {
        new->size <<= 10;
        return allocate(new) ? (pass(new, 1), count++) : -1;
    }
    sscanf(line, "%15s %d", command, &index);
    if (!strcmp(command, "free")) return release(&buffers[index]), buffers[index].size = 0;
    if (!strcmp(command, "check")) return pass_all(0), finish();
    if (!strcmp(command, "change")) return pass(&buffers[index], buffers[index].seed + 1), finish();
    if (!strcmp(command, "left")) return measure(&left, &total), left;
    if (!strcmp(command, "total")) return measure(&left, &total), total;
    // A reset ends every buffer.
    if (!strcmp(command, "reset")) memset(buffers, 0, sizeof buffers);
    if (strcmp(command, "churn")) return obey(command, &buffers[index]);
    while (!poll(&(struct pollfd){.events = POLLIN}, 1, 0)) pass_all(1), pass_all(1), finish(), pass_all(1);
    return finish();
}

int main(int argc, char **argv) {
    setvbuf(stdin, 0, _IONBF, 0);
    setvbuf(stdout, 0, _IOLBF, 0);
    start(argc > 1 ? argv[1] : "symbol");
    for (char line[99]; fgets(line, sizeof line, stdin);) printf("%ld\n", answer(line));
    for (int index = 0; index < count; index++)
        if (buffers[index].size) release(&buffers[index]);
    stop();
}
