/* The kernels for any CPU, with no intrinsics. vector.h says what an instruction set must provide. */
#include "vector.h"

#define SET(name) portable_##name
#define VECTOR_BYTES 16

/* The exponent bias of float32 less that of float16, in the place of float32's exponent. */
#define BIAS_DIFFERENCE ((127 - 15) << 23)

ALWAYS_INLINE bool portable_any(VECTOR mask) { return (mask[0] | mask[1]) != 0; }

/* C has no store that bypasses the cache. */
ALWAYS_INLINE void portable_stream(char *address, VECTOR value) { memcpy(address, &value, sizeof value); }

ALWAYS_INLINE VECTOR portable_swap_64_bit_pairs(VECTOR value) { return (VECTOR){value[1], value[0]}; }

/* The two parts are the even and the odd lanes, which need no shuffle to separate. */
ALWAYS_INLINE LANES(float) portable_widen_float16(VECTOR value, int part) {
    LANES(uint32_t) bits = (LANES(uint32_t))value >> (16 * part);
    LANES(int32_t) magnitude = (LANES(int32_t))(bits & 0x7FFF);
    LANES(int32_t) is_subnormal = magnitude < 0x0400, is_not_finite = magnitude >= 0x7C00;
    LANES(int32_t) normal = ((magnitude << 13) + BIAS_DIFFERENCE) | (is_not_finite & 0x7F800000);
    LANES(int32_t) subnormal = (LANES(int32_t))(__builtin_convertvector(magnitude, LANES(float)) * 0x1p-24f);
    LANES(int32_t) widened = (is_subnormal & subnormal) | (~is_subnormal & normal);
    return (LANES(float))((LANES(uint32_t))widened | (bits & 0x8000) << 16);
}

/* Leaves each float16 in the low half of its 32-bit lane. */
static inline LANES(uint32_t) portable_round_to_float16(LANES(float) value) {
    LANES(int32_t) magnitude = (LANES(int32_t))value & 0x7FFFFFFF;
    LANES(int32_t) is_subnormal = magnitude < 0x38800000;  /* Below 2^-14. */
    LANES(int32_t) is_too_large = magnitude >= 0x47800000; /* At least 2^16. */
    LANES(int32_t) normal = (magnitude - BIAS_DIFFERENCE + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
    /* Just above 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding. */
    LANES(int32_t) subnormal = (LANES(int32_t))((LANES(float))magnitude + 0.5f) & 0x07FF;
    LANES(int32_t) infinity_or_nan = 0x7C00 | ((magnitude > 0x7F800000) & 0x0200);
    LANES(int32_t)
    rounded = (is_subnormal & subnormal) | (is_too_large & infinity_or_nan) | (~(is_subnormal | is_too_large) & normal);
    return (LANES(uint32_t))rounded | ((LANES(uint32_t))value >> 16 & 0x8000);
}

ALWAYS_INLINE VECTOR portable_narrow_float16(LANES(float) even, LANES(float) odd) {
    return (VECTOR)(portable_round_to_float16(even) | portable_round_to_float16(odd) << 16);
}

#include "table.h"

#undef BIAS_DIFFERENCE
#undef SET
#undef VECTOR_BYTES
