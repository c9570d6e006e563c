// A bare read of memory, as `streams` runs side by side. One run does not fill every machine's bus.

#include <stdint.h>

// Without AVX-512, a vector of 64 bytes would go through the stack, at a third of the speed.
typedef uint64_t half __attribute__((vector_size(32)));
typedef half line[2];

uint64_t read_lines(const line *memory, int64_t count, int64_t streams) {
    const int64_t length =
        count / streams - 17;  // not a power of two, which would share cache sets
    half sum = {0};
    for (int64_t i = 0; i < length; i++) {
        for (int64_t stream = 0; stream < streams; stream++) {
            sum += memory[stream * length + i][0] + memory[stream * length + i][1];
        }
    }
    return sum[0] + sum[1] + sum[2] + sum[3];
}
