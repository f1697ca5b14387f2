/* The kernels for aarch64, where every CPU has NEON. vector.h says what an instruction set must provide. */
#include <arm_neon.h>

#include "vector.h"

#define SET(name) neon_##name
#define VECTOR_BYTES 16

ALWAYS_INLINE bool neon_any(VECTOR mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

ALWAYS_INLINE void neon_stream(char *address, VECTOR value) {
    /* The only non-temporal store takes a pair of registers, and has no intrinsic. */
    __asm__("stnp %d1, %d2, %0"
            : "=Q"(*(char (*)[VECTOR_BYTES])address)
            : "w"(vget_low_u64((uint64x2_t)value)), "w"(vget_high_u64((uint64x2_t)value)));
}

ALWAYS_INLINE VECTOR neon_swap_64_bit_pairs(VECTOR value) { return (VECTOR){value[1], value[0]}; }

ALWAYS_INLINE LANES(float) neon_widen_float16(VECTOR value, int part) {
    float16x8_t halves = (float16x8_t)value;
    return (LANES(float))(part ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves)));
}

ALWAYS_INLINE VECTOR neon_narrow_float16(LANES(float) low, LANES(float) high) {
    return (VECTOR)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

#include "table.h"

#undef SET
#undef VECTOR_BYTES
