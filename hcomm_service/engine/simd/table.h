/* Compiles every kernel for one instruction set, and lists them in SET(kernels). Included once for each set. */
#include "arithmetic.h"
#include "fold.h"
#include "scaling.h"

ALWAYS_INLINE bool SET(finish_integer)(VECTOR *result, const hcomm_divisor *divisor) {
    (void)result, (void)divisor;
    return true;
}

#define DEFINE_INTEGER_FOLD(operation) DEFINE_FOLD(fold_##operation, operation, finish_integer)

#define DEFINE_INTEGER_FOLDS(bits)       \
    DEFINE_INTEGER_FOLD(sum_uint##bits)  \
    DEFINE_INTEGER_FOLD(prod_uint##bits) \
    DEFINE_INTEGER_FOLD(min_uint##bits)  \
    DEFINE_INTEGER_FOLD(max_uint##bits)  \
    DEFINE_INTEGER_FOLD(min_int##bits)   \
    DEFINE_INTEGER_FOLD(max_int##bits)

#define DEFINE_FLOAT_FOLDS(dtype)                                                               \
    ALWAYS_INLINE bool SET(finish_##dtype)(VECTOR * result, const hcomm_divisor *divisor) {     \
        (void)divisor;                                                                          \
        *result = SET(make_nans_canonical_##dtype)(*result);                                    \
        return true;                                                                            \
    }                                                                                           \
    ALWAYS_INLINE bool SET(finish_finite_##dtype)(VECTOR * sum, const hcomm_divisor *divisor) { \
        (void)divisor;                                                                          \
        return !SET(any)(SET(is_not_finite_##dtype)(*sum));                                     \
    }                                                                                           \
    DEFINE_FOLD(fold_sum_##dtype, sum_##dtype, finish_##dtype)                                  \
    DEFINE_FOLD(fold_prod_##dtype, prod_##dtype, finish_##dtype)                                \
    DEFINE_FOLD(fold_min_##dtype, min_##dtype, finish_##dtype)                                  \
    DEFINE_FOLD(fold_max_##dtype, max_##dtype, finish_##dtype)                                  \
    DEFINE_FOLD(fold_finite_sum_##dtype, sum_##dtype, finish_finite_##dtype)

/* `real` is the dtype of each part of a complex number, and otherwise the dtype itself. */
#define DEFINE_AVERAGE(dtype, real, divide_finite)                                                                     \
    ALWAYS_INLINE bool SET(finish_average_##dtype)(VECTOR * result, const hcomm_divisor *divisor) {                    \
        if (!SET(finish_finite_##real)(result, divisor)) return false;                                                 \
        *result = SET(divide_finite)(*result, divisor);                                                                \
        return true;                                                                                                   \
    }                                                                                                                  \
    DEFINE_FOLD(fold_finite_average_##dtype, sum_##real, finish_average_##dtype)                                       \
    static void SET(average_with_scaling_##dtype)(hcomm_averaging * averaging, size_t start_bytes, size_t end_bytes) { \
        static const SET(arithmetic)                                                                                   \
            arithmetic = {SET(sum_##real),           SET(scale_##real), SET(divide_##dtype),                           \
                          SET(is_not_finite_##real), SET(clamp_##real), SET(make_nans_canonical_##real)};              \
        SET(average_with_scaling)(&arithmetic, averaging, start_bytes, end_bytes);                                     \
    }

DEFINE_INTEGER_FOLDS(8)
DEFINE_INTEGER_FOLDS(16)
DEFINE_INTEGER_FOLDS(32)
DEFINE_INTEGER_FOLDS(64)
DEFINE_INTEGER_FOLD(band)
DEFINE_INTEGER_FOLD(bor)
DEFINE_INTEGER_FOLD(bxor)
DEFINE_INTEGER_FOLD(and_bool)
DEFINE_INTEGER_FOLD(or_bool)
DEFINE_INTEGER_FOLD(xor_bool)
DEFINE_FLOAT_FOLDS(float16)
DEFINE_FLOAT_FOLDS(bfloat16)
DEFINE_FLOAT_FOLDS(float32)
DEFINE_FLOAT_FOLDS(float64)
DEFINE_AVERAGE(float16, float16, divide_float16)
DEFINE_AVERAGE(bfloat16, bfloat16, divide_finite_bfloat16)
DEFINE_AVERAGE(float32, float32, divide_float32)
DEFINE_AVERAGE(float64, float64, divide_float64)
DEFINE_AVERAGE(complex64, float32, divide_complex64)
DEFINE_AVERAGE(complex128, float64, divide_complex128)

// clang-format off
#define ROW(name, bits, op, operation) \
    {.dtype_name = name, .reduction = op, .item_bytes = bits / 8, .fold = SET(fold_##operation)}

#define INTEGER_ROWS(dtype, bits)               \
    ROW(#dtype, bits, "sum", sum_uint##bits),   \
    ROW(#dtype, bits, "prod", prod_uint##bits), \
    ROW(#dtype, bits, "min", min_##dtype),      \
    ROW(#dtype, bits, "max", max_##dtype),      \
    ROW(#dtype, bits, "band", band),            \
    ROW(#dtype, bits, "bor", bor),              \
    ROW(#dtype, bits, "bxor", bxor)

#define SUM_AND_AVERAGE_ROWS(dtype, bits, real, precision_bits)             \
    ROW(#dtype, bits, "sum", sum_##real),                                   \
    {#dtype, "avg", bits / 8, SET(fold_sum_##real), precision_bits,         \
     SET(fold_finite_sum_##real), SET(fold_finite_average_##dtype), SET(average_with_scaling_##dtype)}

#define FLOAT_ROWS(dtype, bits, precision_bits)               \
    SUM_AND_AVERAGE_ROWS(dtype, bits, dtype, precision_bits), \
    ROW(#dtype, bits, "prod", prod_##dtype),                  \
    ROW(#dtype, bits, "min", min_##dtype),                    \
    ROW(#dtype, bits, "max", max_##dtype)
// clang-format on

/* The last row has no name. */
static const hcomm_kernel SET(kernels)[] = {
    FLOAT_ROWS(float32, 32, 24),
    FLOAT_ROWS(float64, 64, 53),
    FLOAT_ROWS(float16, 16, 11),
    FLOAT_ROWS(bfloat16, 16, 8),
    SUM_AND_AVERAGE_ROWS(complex64, 64, float32, 24),
    SUM_AND_AVERAGE_ROWS(complex128, 128, float64, 53),
    INTEGER_ROWS(int8, 8),
    INTEGER_ROWS(int16, 16),
    INTEGER_ROWS(int32, 32),
    INTEGER_ROWS(int64, 64),
    INTEGER_ROWS(uint8, 8),
    INTEGER_ROWS(uint16, 16),
    INTEGER_ROWS(uint32, 32),
    INTEGER_ROWS(uint64, 64),
    ROW("bool", 8, "min", and_bool),
    ROW("bool", 8, "max", or_bool),
    ROW("bool", 8, "band", and_bool),
    ROW("bool", 8, "bor", or_bool),
    ROW("bool", 8, "bxor", xor_bool),
    {0},
};
