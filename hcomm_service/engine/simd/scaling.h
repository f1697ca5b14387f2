/* The slow path of an average, for data with an infinity, a NaN, an overflow or a scaled source.
 * Included once for each instruction set.
 *
 * An element's result must not depend on where in the array the first overflow was found, because that varies with
 * the width of a register. So a sum that is finite without scaling is always taken without it, and scaled afterwards.
 */

typedef struct {
    SET(combine) * sum;
    VECTOR (*scale)(VECTOR value, double factor);
    VECTOR (*divide)(VECTOR value, const hcomm_divisor *divisor);
    VECTOR (*is_not_finite)(VECTOR value);
    VECTOR (*clamp)(VECTOR value);
    VECTOR (*make_nans_canonical)(VECTOR value);
} SET(arithmetic);

/* A whole register of an array, or a piece of its tail. */
typedef struct {
    size_t offset, size_bytes;
} SET(span);

ALWAYS_INLINE SET(span) SET(span_at)(size_t offset, size_t end_bytes) {
    size_t remaining_bytes = end_bytes - offset;
    return (SET(span)){offset, remaining_bytes >= VECTOR_BYTES ? VECTOR_BYTES : SET(next_piece_bytes)(remaining_bytes)};
}

ALWAYS_INLINE VECTOR SET(load_span)(const char *array, SET(span) span) {
    if (span.size_bytes == VECTOR_BYTES) return SET(load)(array + span.offset);
    return SET(load_piece)(array + span.offset, span.size_bytes);
}

ALWAYS_INLINE void SET(store_span)(const hcomm_operands *operands, SET(span) span, VECTOR result) {
    if (span.size_bytes == VECTOR_BYTES)
        SET(store_result)(operands, span.offset, result);
    else
        SET(store_result_piece)(operands, span.offset, result, span.size_bytes);
}

/* Sums the sources first, first + stride, first + 2 * stride and so on, in the strict order. */
NEVER_INLINE VECTOR SET(sum_subtree)(const SET(arithmetic) * arithmetic, const hcomm_averaging *averaging,
                                     SET(span) span, size_t first, size_t stride, bool scales) {
    if (first + stride < averaging->operands->source_count) {
        VECTOR left = SET(sum_subtree)(arithmetic, averaging, span, first, 2 * stride, scales);
        return arithmetic->sum(left, SET(sum_subtree)(arithmetic, averaging, span, first + stride, 2 * stride, scales));
    }
    VECTOR value = SET(load_span)(averaging->operands->sources[first], span);
    return scales && !averaging->is_scaled[first] ? arithmetic->scale(value, averaging->scale) : value;
}

/* Scales the part of the targets that was written before the first overflow was found. */
static void SET(scale_targets)(const SET(arithmetic) * arithmetic, const hcomm_averaging *averaging, size_t end_bytes) {
    for (size_t offset = 0; offset < end_bytes;) {
        SET(span) span = SET(span_at)(offset, end_bytes);
        VECTOR scaled = arithmetic->scale(SET(load_span)(averaging->operands->target, span), averaging->scale);
        SET(store_span)(averaging->operands, span, arithmetic->make_nans_canonical(scaled));
        offset += span.size_bytes;
    }
}

/* Divides a register of sums, of which those in the lanes is_scaled are scaled. */
ALWAYS_INLINE VECTOR SET(divide_sums)(const SET(arithmetic) * arithmetic, const hcomm_averaging *averaging, VECTOR sums,
                                      VECTOR is_scaled) {
    VECTOR averages = SET(select)(is_scaled, arithmetic->divide(sums, &averaging->scaled_divisor),
                                  arithmetic->divide(sums, &averaging->divisor));
    /* The average of finite numbers is finite, but rounding can take it just past the largest one. */
    return SET(select)(arithmetic->is_not_finite(sums), averages, arithmetic->clamp(averages));
}

NEVER_INLINE void SET(average_with_scaling)(const SET(arithmetic) * arithmetic, hcomm_averaging *averaging,
                                            size_t start_bytes, size_t end_bytes) {
    for (size_t offset = start_bytes; offset < end_bytes;) {
        SET(span) span = SET(span_at)(offset, end_bytes);
        VECTOR result = SET(sum_subtree)(arithmetic, averaging, span, 0, 1, averaging->has_scaled_source);
        VECTOR is_scaled = ~(VECTOR){0};
        if (!averaging->has_scaled_source) {
            is_scaled = arithmetic->is_not_finite(result);
            if (SET(any)(is_scaled))
                result = SET(select)(is_scaled, SET(sum_subtree)(arithmetic, averaging, span, 0, 1, true), result);
        }

        if (averaging->is_last) {
            result = SET(divide_sums)(arithmetic, averaging, result, is_scaled);
        } else {
            /* A sum that is not finite even when scaled comes of an infinity or a NaN, and is no overflow. */
            if (!averaging->is_target_scaled && SET(any)(is_scaled & ~arithmetic->is_not_finite(result))) {
                SET(scale_targets)(arithmetic, averaging, offset);
                averaging->is_target_scaled = true;
            }
            if (averaging->is_target_scaled && !averaging->has_scaled_source)
                result = SET(select)(is_scaled, result, arithmetic->scale(result, averaging->scale));
        }
        SET(store_span)(averaging->operands, span, arithmetic->make_nans_canonical(result));
        offset += span.size_bytes;
    }
}
