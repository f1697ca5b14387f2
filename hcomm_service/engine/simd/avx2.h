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

ALWAYS_INLINE VECTOR avx2_swap_64_bit_pairs(VECTOR value) { return (VECTOR)_mm256_shuffle_epi32((__m256i)value, 0x4E); }

/* GCC sees through 128-bit lanes, as it does not through the intrinsics that split and join a register. It then
 * converts each half straight from memory, and does not join what the next operation would split. */
ALWAYS_INLINE LANES(float) avx2_widen_float16(VECTOR value, int part) {
    return _mm256_cvtph_ps((__m128i)((LANES(__int128))value)[part]);
}

ALWAYS_INLINE VECTOR avx2_narrow_float16(LANES(float) low, LANES(float) high) {
    return (VECTOR)(LANES(__int128)){(__int128)_mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT),
                                     (__int128)_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT)};
}

/* Half-precision sums are bound by their number of instructions, and these two take fewer than arithmetic.h's. */
#define SET_HAS_SELECT_AND_NARROW_BFLOAT16

ALWAYS_INLINE VECTOR avx2_select(VECTOR mask, VECTOR if_true, VECTOR if_false) {
    return (VECTOR)_mm256_blendv_epi8((__m256i)if_false, (__m256i)if_true, (__m256i)mask);
}

ALWAYS_INLINE VECTOR avx2_narrow_bfloat16(LANES(float) even, LANES(float) odd) {
    __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32((__m256i)even, 16), (__m256i)odd, 0xAA);
    __m256i dropped = _mm256_blend_epi16((__m256i)even, _mm256_slli_epi32((__m256i)odd, 16), 0xAA);
    /* The top dropped bit says whether to round up. Taking one off first makes a tie leave an even number alone. */
    __m256i is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    return (VECTOR)_mm256_add_epi16(kept, _mm256_srli_epi16(_mm256_subs_epu16(dropped, is_even), 15));
}

#include "table.h"

#undef SET
#undef SET_HAS_SELECT_AND_NARROW_BFLOAT16
#undef VECTOR_BYTES

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
