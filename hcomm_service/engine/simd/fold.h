/* The loops that read one to four sources and write the targets. Included once for each instruction set. */

typedef VECTOR SET(combine)(VECTOR left, VECTOR right);
/* The last step before a result is stored. It returns false to stop the fold with that result unwritten. */
typedef bool SET(finish)(VECTOR *result, const hcomm_divisor *divisor);

ALWAYS_INLINE VECTOR SET(load)(const char *address) {
    VECTOR value;
    memcpy(&value, address, sizeof value);
    return value;
}

/* What is too short to fill a register goes in pieces of 16, 8, 4, 2 and 1 bytes, so that no access goes past the
 * end of an array. The size of an element is a power of two as well, so a piece never splits one. */
ALWAYS_INLINE size_t SET(next_piece_bytes)(size_t remaining_bytes) {
    return remaining_bytes >= 16 ? 16 : (size_t)1 << (31 - __builtin_clz((unsigned)remaining_bytes));
}

ALWAYS_INLINE bool SET(is_one_piece)(size_t size_bytes) {
    return size_bytes == 8 || size_bytes == 4 || size_bytes == 16 || size_bytes == 2;
}

/* The lanes beyond the piece are zero. */
ALWAYS_INLINE VECTOR SET(load_piece)(const char *address, size_t piece_bytes) {
    uint64_t words[2];
    uint32_t four_bytes;
    uint16_t two_bytes;
    if (piece_bytes == 8) {
        memcpy(words, address, 8);
        return (VECTOR){words[0]};
    }
    if (piece_bytes == 4) {
        memcpy(&four_bytes, address, 4);
        return (VECTOR)(LANES(uint32_t)){four_bytes};
    }
    if (piece_bytes == 16) {
        memcpy(words, address, 16);
        return (VECTOR){words[0], words[1]};
    }
    if (piece_bytes == 2) {
        memcpy(&two_bytes, address, 2);
        return (VECTOR)(LANES(uint16_t)){two_bytes};
    }
    return (VECTOR)(LANES(uint8_t)){(uint8_t)*address};
}

ALWAYS_INLINE void SET(store_piece)(char *address, VECTOR value, size_t piece_bytes) {
    if (piece_bytes == 8)
        memcpy(address, &value, 8);
    else if (piece_bytes == 4)
        memcpy(address, &value, 4);
    else if (piece_bytes == 16)
        memcpy(address, &value, 16);
    else if (piece_bytes == 2)
        memcpy(address, &value, 2);
    else
        memcpy(address, &value, 1);
}

ALWAYS_INLINE void SET(store_result)(const hcomm_operands *operands, size_t offset, VECTOR result) {
    memcpy(operands->target + offset, &result, sizeof result);
    if (!operands->second_target) return;
    if (operands->streams_second)
        SET(stream)(operands->second_target + offset, result);
    else
        memcpy(operands->second_target + offset, &result, sizeof result);
}

ALWAYS_INLINE void SET(store_result_piece)(const hcomm_operands *operands, size_t offset, VECTOR result,
                                           size_t piece_bytes) {
    SET(store_piece)(operands->target + offset, result, piece_bytes);
    if (operands->second_target) SET(store_piece)(operands->second_target + offset, result, piece_bytes);
}

/* Folds what follows the last whole register. Every kernel shares this code, which keeps the module small. */
NEVER_INLINE size_t SET(fold_tail)(const hcomm_operands *operands, size_t size_bytes, const hcomm_divisor *divisor,
                                   SET(combine) * combine, SET(finish) * finish) {
    const char **sources = operands->sources;
    size_t source_count = operands->source_count, offset = size_bytes - size_bytes % VECTOR_BYTES;
    while (offset < size_bytes) {
        size_t piece_bytes = SET(next_piece_bytes)(size_bytes - offset);
        VECTOR result = SET(load_piece)(sources[0] + offset, piece_bytes);
        if (source_count > 2) result = combine(result, SET(load_piece)(sources[2] + offset, piece_bytes));
        if (source_count > 1) {
            VECTOR odd = SET(load_piece)(sources[1] + offset, piece_bytes);
            if (source_count > 3) odd = combine(odd, SET(load_piece)(sources[3] + offset, piece_bytes));
            result = combine(result, odd);
        }
        if (!finish(&result, divisor)) break;
        SET(store_result_piece)(operands, offset, result, piece_bytes);
        offset += piece_bytes;
    }
    return offset;
}

/* These two belong to DEFINE_FOLD, and use its variables. */
#define SOURCE(index) SET(load)(sources[index] + offset)
#define FOLD_REGISTERS(source_count, expression, finish)                        \
    {                                                                           \
        const char *sources[source_count];                                      \
        for (int i = 0; i < source_count; i++) sources[i] = local.sources[i];   \
        for (size_t offset = 0; offset < whole_bytes; offset += VECTOR_BYTES) { \
            VECTOR result = expression;                                         \
            if (!SET(finish)(&result, &local_divisor)) return offset;           \
            SET(store_result)(&local, offset, result);                          \
        }                                                                       \
    }

/* Defines an hcomm_fold, in the strict order. It works on local copies of its arguments, because the compiler would
 * otherwise have to assume that each store changes them, and read them again.
 * An element or two from two sources is the call whose latency matters most, so it has code of its own. */
#define DEFINE_FOLD(name, combine, finish)                                                                          \
    NEVER_INLINE size_t SET(name##_registers)(const hcomm_operands *operands, size_t size_bytes,                    \
                                              const hcomm_divisor *divisor) {                                       \
        const hcomm_operands local = *operands;                                                                     \
        const hcomm_divisor local_divisor = divisor ? *divisor : (hcomm_divisor){0};                                \
        size_t whole_bytes = size_bytes - size_bytes % VECTOR_BYTES;                                                \
        if (local.source_count == 2)                                                                                \
            FOLD_REGISTERS(2, SET(combine)(SOURCE(0), SOURCE(1)), finish)                                           \
        else if (local.source_count == 3)                                                                           \
            FOLD_REGISTERS(3, SET(combine)(SET(combine)(SOURCE(0), SOURCE(2)), SOURCE(1)), finish)                  \
        else if (local.source_count == 4)                                                                           \
            FOLD_REGISTERS(4, SET(combine)(SET(combine)(SOURCE(0), SOURCE(2)), SET(combine)(SOURCE(1), SOURCE(3))), \
                           finish)                                                                                  \
        else                                                                                                        \
            FOLD_REGISTERS(1, SOURCE(0), finish)                                                                    \
        if (whole_bytes == size_bytes) return size_bytes;                                                           \
        return SET(fold_tail)(operands, size_bytes, divisor, SET(combine), SET(finish));                            \
    }                                                                                                               \
    static size_t SET(name)(const hcomm_operands *operands, size_t size_bytes, const hcomm_divisor *divisor) {      \
        if (size_bytes >= VECTOR_BYTES) return SET(name##_registers)(operands, size_bytes, divisor);                \
        if (operands->source_count == 2 && SET(is_one_piece)(size_bytes)) {                                         \
            VECTOR result = SET(combine)(SET(load_piece)(operands->sources[0], size_bytes),                         \
                                         SET(load_piece)(operands->sources[1], size_bytes));                        \
            if (!SET(finish)(&result, divisor)) return 0;                                                           \
            SET(store_result_piece)(operands, 0, result, size_bytes);                                               \
            return size_bytes;                                                                                      \
        }                                                                                                           \
        return SET(fold_tail)(operands, size_bytes, divisor, SET(combine), SET(finish));                            \
    }
