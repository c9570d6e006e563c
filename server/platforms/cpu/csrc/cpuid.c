// CPU feature detection. Python calls it in the plain build, which runs on any CPU.

#include "kernel.h"

// Return 0 for plain, 1 for avx2, 2 for avx512 or 3 for avx512_bf16. Each implies those before it.
EXPORT i64 instruction_set_level(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    // Every CPU with AVX2 and FMA also has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl")) {
        return 1;
    }
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
    return 0;
#endif
}
