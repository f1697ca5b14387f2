/* Each operation on each dtype, on one register, with NumPy's bits. Included once for each instruction set. */

#ifndef SET_HAS_SELECT_AND_NARROW_BFLOAT16
/* Each lane of the mask has all of its bits set, or none. */
ALWAYS_INLINE VECTOR SET(select)(VECTOR mask, VECTOR if_true, VECTOR if_false) {
    return (mask & if_true) | (~mask & if_false);
}

/* The inverse of widen_bfloat16, rounding to nearest even. A NaN needs no special case: one that comes of bfloat16
 * operands has a low half of zero, so nothing carries into its high half. */
ALWAYS_INLINE VECTOR SET(narrow_bfloat16)(LANES(float) even, LANES(float) odd) {
    LANES(uint32_t) low = (LANES(uint32_t))even, high = (LANES(uint32_t))odd;
    low += 0x7FFF + (low >> 16 & 1);
    high += 0x7FFF + (high >> 16 & 1);
    return (VECTOR)(low >> 16 | (high & 0xFFFF0000));
}
#endif

/* Defines a function of two registers from an expression in a and b, whose lanes have the given type. */
#define DEFINE_OPERATION(name, type, expression)                   \
    ALWAYS_INLINE VECTOR SET(name)(VECTOR left, VECTOR right) {    \
        LANES(type) a = (LANES(type))left, b = (LANES(type))right; \
        return (VECTOR)(expression);                               \
    }

/* Integers. Signed ones share the unsigned sum and product, which have the same bits and are defined to wrap. */

#define DEFINE_INTEGER_OPERATIONS(bits)                                                         \
    DEFINE_OPERATION(sum_uint##bits, uint##bits##_t, a + b)                                     \
    DEFINE_OPERATION(prod_uint##bits, uint##bits##_t, (a) * (b))                                \
    DEFINE_OPERATION(min_uint##bits, uint##bits##_t, SET(select)((VECTOR)(a > b), right, left)) \
    DEFINE_OPERATION(max_uint##bits, uint##bits##_t, SET(select)((VECTOR)(a > b), left, right)) \
    DEFINE_OPERATION(min_int##bits, int##bits##_t, SET(select)((VECTOR)(a > b), right, left))   \
    DEFINE_OPERATION(max_int##bits, int##bits##_t, SET(select)((VECTOR)(a > b), left, right))

DEFINE_INTEGER_OPERATIONS(8)
DEFINE_INTEGER_OPERATIONS(16)
DEFINE_INTEGER_OPERATIONS(32)
DEFINE_INTEGER_OPERATIONS(64)
DEFINE_OPERATION(band, uint64_t, (a) & (b))
DEFINE_OPERATION(bor, uint64_t, a | b)
DEFINE_OPERATION(bxor, uint64_t, a ^ b)

/* As in NumPy, any byte but zero is true, and a result is 0 or 1. */
DEFINE_OPERATION(and_bool, uint8_t, ~((a == 0) | (b == 0)) & 1)
DEFINE_OPERATION(or_bool, uint8_t, ~((a | b) == 0) & 1)
DEFINE_OPERATION(xor_bool, uint8_t, ((a == 0) ^ (b == 0)) & 1)

/* Tests on the bits of a floating dtype. The canonical NaN is np.nan: positive and quiet, with no payload. */

#define DEFINE_CLASSIFICATION(dtype, bits, infinity, canonical_nan)                              \
    ALWAYS_INLINE VECTOR SET(is_nan_##dtype)(VECTOR value) {                                     \
        return (VECTOR)(((LANES(int##bits##_t))value & INT##bits##_MAX) > infinity);             \
    }                                                                                            \
    ALWAYS_INLINE VECTOR SET(is_not_finite_##dtype)(VECTOR value) {                              \
        return (VECTOR)(((LANES(int##bits##_t))value & infinity) == infinity);                   \
    }                                                                                            \
    ALWAYS_INLINE VECTOR SET(make_nans_canonical_##dtype)(VECTOR value) {                        \
        VECTOR nans = (VECTOR)((LANES(int##bits##_t)){0} + canonical_nan);                       \
        return SET(select)(SET(is_nan_##dtype)(value), nans, value);                             \
    }                                                                                            \
    /* Turns an infinity into the largest finite number of its sign, whose bits are one less. */ \
    ALWAYS_INLINE VECTOR SET(clamp_##dtype)(VECTOR value) {                                      \
        LANES(int##bits##_t) lanes = (LANES(int##bits##_t))value;                                \
        return (VECTOR)(lanes + ((lanes & INT##bits##_MAX) == infinity));                        \
    }

DEFINE_CLASSIFICATION(float16, 16, 0x7C00, 0x7E00)
DEFINE_CLASSIFICATION(bfloat16, 16, 0x7F80, 0x7FC0)
DEFINE_CLASSIFICATION(float32, 32, 0x7F800000, 0x7FC00000)
DEFINE_CLASSIFICATION(float64, 64, 0x7FF0000000000000, 0x7FF8000000000000)

/* float32 and float64. Of two zeros, min and max give the right one, as NumPy does on x86-64.
 * A comparison with a NaN is false, which picks the right operand. A NaN on the left sets every bit: a NaN again. */

#define DEFINE_FLOAT_OPERATIONS(dtype, type)                                                             \
    DEFINE_OPERATION(sum_##dtype, type, a + b)                                                           \
    DEFINE_OPERATION(prod_##dtype, type, (a) * (b))                                                      \
    DEFINE_OPERATION(min_##dtype, type, SET(select)((VECTOR)(a < b), left, right) | (VECTOR)(a != a))    \
    DEFINE_OPERATION(max_##dtype, type, SET(select)((VECTOR)(a > b), left, right) | (VECTOR)(a != a))    \
    ALWAYS_INLINE VECTOR SET(scale_##dtype)(VECTOR value, double factor) {                               \
        return (VECTOR)((LANES(type))value * (type)factor);                                              \
    }                                                                                                    \
    ALWAYS_INLINE VECTOR SET(divide_##dtype)(VECTOR value, const hcomm_divisor *divisor) {               \
        if (divisor->is_power_of_two) return (VECTOR)((LANES(type))value * divisor->reciprocal_##dtype); \
        return (VECTOR)((LANES(type))value / divisor->dtype);                                            \
    }

DEFINE_FLOAT_OPERATIONS(float32, float)
DEFINE_FLOAT_OPERATIONS(float64, double)

/* float16 and bfloat16. As in NumPy, each operation is done in float32, and its result is rounded. */

/* A bfloat16 is the high half of a float32. The two parts are the even and the odd lanes. */
ALWAYS_INLINE LANES(float) SET(widen_bfloat16)(VECTOR value, int part) {
    LANES(uint32_t) pairs = (LANES(uint32_t))value;
    return (LANES(float))(part ? pairs & 0xFFFF0000 : pairs << 16);
}

/* Integers that are in the same order as the halves, with both zeros equal. They spare min and max the widening. */
ALWAYS_INLINE LANES(int16_t) SET(order_of_halves)(VECTOR value) {
    LANES(int16_t) bits = (LANES(int16_t))value, is_negative = bits < 0;
    return ((bits & 0x7FFF) ^ is_negative) - is_negative;
}

#define DEFINE_HALF_ARITHMETIC(name, dtype, operator)                                                  \
    ALWAYS_INLINE VECTOR SET(name##_##dtype)(VECTOR left, VECTOR right) {                              \
        return SET(narrow_##dtype)(SET(widen_##dtype)(left, 0) operator SET(widen_##dtype)(right, 0),  \
                                   SET(widen_##dtype)(left, 1) operator SET(widen_##dtype)(right, 1)); \
    }

#define DEFINE_HALF_EXTREMUM(name, dtype, comparison)                                                        \
    ALWAYS_INLINE VECTOR SET(name##_##dtype)(VECTOR left, VECTOR right) {                                    \
        VECTOR left_wins = (VECTOR)(SET(order_of_halves)(left) comparison SET(order_of_halves)(right));      \
        return SET(select)(left_wins, left, right) | SET(is_nan_##dtype)(left) | SET(is_nan_##dtype)(right); \
    }

#define DEFINE_HALF_OPERATIONS(dtype, less, greater)                                                        \
    DEFINE_HALF_ARITHMETIC(sum, dtype, +)                                                                   \
    DEFINE_HALF_ARITHMETIC(prod, dtype, *)                                                                  \
    DEFINE_HALF_EXTREMUM(min, dtype, less)                                                                  \
    DEFINE_HALF_EXTREMUM(max, dtype, greater)                                                               \
    ALWAYS_INLINE VECTOR SET(scale_##dtype)(VECTOR value, double factor) {                                  \
        return SET(narrow_##dtype)(SET(widen_##dtype)(value, 0) * (float)factor,                            \
                                   SET(widen_##dtype)(value, 1) * (float)factor);                           \
    }                                                                                                       \
    ALWAYS_INLINE VECTOR SET(divide_##dtype)(VECTOR value, const hcomm_divisor *divisor) {                  \
        VECTOR first = (VECTOR)SET(widen_##dtype)(value, 0), second = (VECTOR)SET(widen_##dtype)(value, 1); \
        return SET(narrow_##dtype)((LANES(float))SET(divide_float32)(first, divisor),                       \
                                   (LANES(float))SET(divide_float32)(second, divisor));                     \
    }

/* Of two zeros, NumPy's float16 gives the left one, and ml_dtypes' bfloat16 the right one. */
DEFINE_HALF_OPERATIONS(float16, <=, >=)
DEFINE_HALF_OPERATIONS(bfloat16, <, >)

/* Dividing by a power of two only lowers the exponent, unless the quotient is subnormal. That is rare in bfloat16,
 * so the test pays. In float16 it is common, and the branch would often be mispredicted. */
ALWAYS_INLINE VECTOR SET(divide_finite_bfloat16)(VECTOR value, const hcomm_divisor *divisor) {
    if (divisor->is_power_of_two) {
        uint32_t divisor_bits;
        memcpy(&divisor_bits, &divisor->float32, sizeof divisor_bits);
        int16_t exponent_step = (int16_t)((divisor_bits >> 16) - 0x3F80), least_normal = 0x0080;
        LANES(int16_t) bits = (LANES(int16_t))value, magnitude = bits & 0x7FFF, is_nonzero = magnitude > 0;
        if (!SET(any)((VECTOR)(is_nonzero & (magnitude < (int16_t)(exponent_step + least_normal)))))
            return (VECTOR)(bits - (is_nonzero & exponent_step));
    }
    return SET(divide_bfloat16)(value, divisor);
}

/* Complex numbers. NumPy divides by n as by n + 0i, which gives (re + im * 0, im - re * 0) * (1 / n).
 * The products with zero decide the sign of a zero, and make a NaN of the part beside an infinity. */

ALWAYS_INLINE VECTOR SET(divide_complex64)(VECTOR value, const hcomm_divisor *divisor) {
    static const float signed_zeros[2] = {0.0f, -0.0f};
    uint64_t pair;
    memcpy(&pair, signed_zeros, sizeof pair);
    LANES(float) zeros = (LANES(float))((VECTOR){0} + pair), swapped = (LANES(float))(value << 32 | value >> 32);
    return (VECTOR)(((LANES(float))value + swapped * zeros) * divisor->reciprocal_float32);
}

ALWAYS_INLINE VECTOR SET(divide_complex128)(VECTOR value, const hcomm_divisor *divisor) {
    static const double signed_zeros[8] = {0.0, -0.0, 0.0, -0.0, 0.0, -0.0, 0.0, -0.0};
    LANES(double) zeros, swapped = (LANES(double))SET(swap_64_bit_pairs)(value);
    memcpy(&zeros, signed_zeros, sizeof zeros);
    return (VECTOR)(((LANES(double))value + swapped * zeros) * divisor->reciprocal_float64);
}
