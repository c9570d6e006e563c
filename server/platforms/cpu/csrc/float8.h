// Convert FP8 (e4m3) to float32, for `HostBuffer` and for the scales of NVFP4.

#pragma once

#include "simd.h"

typedef uint8_t bvec __attribute__((vector_size(LANES)));

// Load LANES values. Shifted into a float16, each is its value divided by 256, even a subnormal.
INLINE vec load_float8(const char *source) {
    bvec bytes;
    memcpy(&bytes, source, sizeof bytes);
#if defined(__AVX512F__)
    const hvec bits = (hvec)_mm256_cvtepu8_epi16((__m128i)bytes);
#else
    const hvec bits = __builtin_convertvector(bytes, hvec);
#endif
    const hvec magnitude = bits & 0x7f, nan = (hvec)(magnitude == 0x7f) & 0x7e00;
    return from_float16((bits & 0x80) << 8 | magnitude << 7 | nan) * 256.0f;
}
