/* The kernels for x86-64 with AVX-512 F, BW, DQ and VL. vector.h says what an instruction set must provide. */
#include <immintrin.h>

#include "vector.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define SET(name) avx512_##name
#define VECTOR_BYTES 64

ALWAYS_INLINE bool avx512_any(VECTOR mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }

ALWAYS_INLINE void avx512_stream(char *address, VECTOR value) { _mm512_stream_si512((void *)address, (__m512i)value); }

ALWAYS_INLINE VECTOR avx512_swap_64_bit_pairs(VECTOR value) {
    return (VECTOR)_mm512_shuffle_epi32((__m512i)value, _MM_PERM_BADC);
}

ALWAYS_INLINE LANES(float) avx512_widen_float16(VECTOR value, int part) {
    /* Written with a union, the compiler converts each half straight from memory. */
    union {
        VECTOR whole;
        __m256i halves[2];
    } split = {value};
    return _mm512_cvtph_ps(split.halves[part]);
}

ALWAYS_INLINE VECTOR avx512_narrow_float16(LANES(float) low, LANES(float) high) {
    __m512i result = _mm512_castsi256_si512(_mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    return (VECTOR)_mm512_inserti64x4(result, _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT), 1);
}

#include "table.h"

#undef SET
#undef VECTOR_BYTES

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
