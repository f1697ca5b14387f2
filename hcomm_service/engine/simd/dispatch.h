/* Compiles the kernels for each instruction set of this architecture, and finds out which ones the CPU can run. */
#ifndef HCOMM_SIMD_DISPATCH_H
#define HCOMM_SIMD_DISPATCH_H

#include "portable.h"
#include "wide.h"
#if defined(__x86_64__)
#include <cpuid.h>

#include "avx2.h"
#include "avx512.h"
#elif defined(__aarch64__)
#include "neon.h"
#endif

enum { HCOMM_INSTRUCTION_SETS_MAX = 3 };

typedef struct {
    const char *name;
    const hcomm_kernel *kernels;
} hcomm_instruction_set;

/* Lists the instruction sets that this CPU can run, fastest first, and returns their number. */
static inline size_t hcomm_list_instruction_sets(hcomm_instruction_set *sets) {
    size_t count = 0;
#if defined(__x86_64__)
    /* The builtins also check that the operating system saves the wide registers. Older clang has none for F16C. */
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        sets[count++] = (hcomm_instruction_set){"avx512", avx512_kernels};
    if (__builtin_cpu_supports("avx2") && has_f16c) sets[count++] = (hcomm_instruction_set){"avx2", avx2_kernels};
#elif defined(__aarch64__)
    sets[count++] = (hcomm_instruction_set){"neon", neon_kernels};
#endif
    sets[count++] = (hcomm_instruction_set){"portable", portable_kernels};
    return count;
}

/* Returns NULL if the reduction does not apply to the dtype. */
static inline const hcomm_kernel *hcomm_find_kernel(const hcomm_instruction_set *set, const char *dtype_name,
                                                    const char *reduction) {
    const hcomm_kernel *kernels = strcmp(dtype_name, "int128") ? set->kernels : wide_kernels;
    for (const hcomm_kernel *kernel = kernels; kernel->dtype_name; kernel++)
        if (!strcmp(kernel->dtype_name, dtype_name) && !strcmp(kernel->reduction, reduction)) return kernel;
    return NULL;
}

#endif
