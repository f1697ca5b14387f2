/* The notation in which the kernels are written once for every instruction set.
 *
 * The header of an instruction set defines VECTOR_BYTES, SET(name), which gives a name the set's prefix, and the
 * few functions that GCC's vector extensions cannot express:
 *
 *   any(mask)                  whether any lane of a comparison's result is true
 *   stream(address, value)     a store to an aligned address that bypasses the cache
 *   swap_64_bit_pairs(value)   exchanges each even 64-bit lane with the next
 *   widen_float16(value, part) one half of the lanes as float32; part is 0 or 1
 *   narrow_float16(a, b)       the inverse of widen_float16, rounding to nearest even
 *
 * It then includes table.h, which compiles every kernel from them.
 */
#ifndef HCOMM_SIMD_VECTOR_H
#define HCOMM_SIMD_VECTOR_H

#include <string.h>

#include "types.h"

/* A register seen as lanes of one type. A cast between two such types keeps the bits. */
#define LANES(type) __typeof__(type __attribute__((vector_size(VECTOR_BYTES))))
/* A register whose lanes have no particular type. */
#define VECTOR LANES(uint64_t)

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline))

#endif
