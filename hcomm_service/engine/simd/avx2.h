/* The kernels for x86-64 with AVX2 and F16C. vector.h says what an instruction set must provide. */
#include <immintrin.h>

#include "vector.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c")
#endif

#define SET(name) avx2_##name
#define VECTOR_BYTES 32

ALWAYS_INLINE bool avx2_any(VECTOR mask) { return _mm256_movemask_epi8((__m256i)mask) != 0; }

ALWAYS_INLINE void avx2_stream(char *address, VECTOR value) { _mm256_stream_si256((void *)address, (__m256i)value); }

ALWAYS_INLINE VECTOR avx2_swap_64_bit_pairs(VECTOR value) {
    return (VECTOR)_mm256_shuffle_epi32((__m256i)value, 0x4E);
}

ALWAYS_INLINE LANES(float) avx2_widen_float16(VECTOR value, int part) {
    /* Written with a union, the compiler converts each half straight from memory. */
    union {
        VECTOR whole;
        __m128i halves[2];
    } split = {value};
    return _mm256_cvtph_ps(split.halves[part]);
}

ALWAYS_INLINE VECTOR avx2_narrow_float16(LANES(float) low, LANES(float) high) {
    return (VECTOR)_mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

#include "table.h"

#undef SET
#undef VECTOR_BYTES

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
