/* What a reduction kernel is, and what it is given. Callers include this alone, since kernel.h is slow to compile. */
#ifndef HCOMM_SIMD_TYPES_H
#define HCOMM_SIMD_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The arrays of one reduction. kernel.pxd describes the fields. */
typedef struct {
    char *target;
    char *second_target;
    int streams_second;
    const char **sources;
    size_t source_count;
    size_t count;
} hcomm_operands;

/* What a sum is divided by to give an average, worked out before the loop in each form that a dtype needs. */
typedef struct {
    double float64, reciprocal_float64;
    float float32, reciprocal_float32;
    bool is_power_of_two; /* Then multiplying by the reciprocal gives the same bits as dividing, and is faster. */
} hcomm_divisor;

/* Reduces the first size_bytes of one to four sources, and returns how many bytes it wrote.
 * Only the folds of an average write fewer, and only the one that divides reads the divisor. */
typedef size_t hcomm_fold(const hcomm_operands *operands, size_t size_bytes, const hcomm_divisor *divisor);

/* The state of one call to hcomm_average. */
typedef struct {
    const hcomm_operands *operands;
    const uint8_t *is_scaled;
    double scale; /* A scaled sum is the true sum times this power of two. */
    hcomm_divisor divisor, scaled_divisor;
    bool is_last, has_scaled_source, is_target_scaled;
} hcomm_averaging;

/* One reduction of one dtype, compiled for one instruction set. */
typedef struct {
    const char *dtype_name, *reduction;
    size_t item_bytes;
    hcomm_fold *fold;

    /* Only "avg" has the rest. Both folds stop before they would store an infinity or a NaN. */
    unsigned precision_bits;
    hcomm_fold *fold_finite_sum, *fold_finite_average;
    void (*average_with_scaling)(hcomm_averaging *averaging, size_t start_bytes, size_t end_bytes);
} hcomm_kernel;

#endif
