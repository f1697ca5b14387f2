/* The sum and the product of 128-bit integers, which notice when they overflow.
 *
 * A Python int must not wrap round, and yet it must match another rank's int64. So a sum or product of one int64 is
 * worked out in 128 bits on every rank, and the ranks that passed an int64 keep the low 64 bits.
 */
#ifndef HCOMM_SIMD_WIDE_H
#define HCOMM_SIMD_WIDE_H

#include <string.h>

#include "types.h"

/* A high half of INT64_MAX marks a value that has overflowed. Its low half is still right. */
static inline bool hcomm_has_overflowed(__int128 value) { return value >> 64 == INT64_MAX; }

static inline __int128 hcomm_mark_overflow(__int128 value) { return (__int128)INT64_MAX << 64 | (uint64_t)value; }

static inline __int128 hcomm_combine_wide(__int128 left, __int128 right, bool multiplies) {
    __int128 result;
    if (multiplies && !(left && right)) return 0; /* However large the other factor is. */
    bool wraps =
        multiplies ? __builtin_mul_overflow(left, right, &result) : __builtin_add_overflow(left, right, &result);
    return wraps || hcomm_has_overflowed(left) || hcomm_has_overflowed(right) ? hcomm_mark_overflow(result) : result;
}

static inline size_t hcomm_fold_wide(const hcomm_operands *operands, size_t size_bytes, bool multiplies) {
    for (size_t offset = 0; offset < size_bytes; offset += sizeof(__int128)) {
        __int128 result = multiplies, source;
        for (size_t i = 0; i < operands->source_count; i++) {
            memcpy(&source, operands->sources[i] + offset, sizeof source);
            result = hcomm_combine_wide(result, source, multiplies);
        }
        memcpy(operands->target + offset, &result, sizeof result);
        if (operands->second_target) memcpy(operands->second_target + offset, &result, sizeof result);
    }
    return size_bytes;
}

static size_t hcomm_wide_sum(const hcomm_operands *operands, size_t size_bytes, const hcomm_divisor *divisor) {
    (void)divisor;
    return hcomm_fold_wide(operands, size_bytes, false);
}

static size_t hcomm_wide_product(const hcomm_operands *operands, size_t size_bytes, const hcomm_divisor *divisor) {
    (void)divisor;
    return hcomm_fold_wide(operands, size_bytes, true);
}

/* These take one element, so every instruction set shares them. */
static const hcomm_kernel wide_kernels[] = {
    {.dtype_name = "int128", .reduction = "sum", .item_bytes = sizeof(__int128), .fold = hcomm_wide_sum},
    {.dtype_name = "int128", .reduction = "prod", .item_bytes = sizeof(__int128), .fold = hcomm_wide_product},
    {0},
};

#endif
