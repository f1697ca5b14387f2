/* Runs the kernels on cases that NumPy has answered, for CPUs that the tests can only emulate.
 *
 * kernel_cases.py writes the cases to cases.bin, which is compiled into the program. For each instruction set, it
 * prints a line for each wrong answer, then the number of cases. Of the C library it needs only `write` and a few
 * string functions, so that it also runs with no operating system.
 */
#include <unistd.h>

#include "hcomm_service/engine/simd/kernel.h"

__asm__(".pushsection .rodata\n"
        "cases_start: .incbin \"cases.bin\"\n"
        "cases_end:\n"
        ".popsection");
extern const char cases_start[] __attribute__((visibility("hidden"))),
    cases_end[] __attribute__((visibility("hidden")));

enum { SOURCES_MAX = 64, ARRAY_BYTES_MAX = 1 << 17, GUARD_BYTES = 64, GUARD = 0xA5 };

/* In the file, it is followed by a flag for each source, by the sources, and by the expected result. */
typedef struct {
    char dtype_name[16], reduction[8];
    uint32_t source_count, count, rank_count, is_last, is_target_scaled;
} case_header;

static _Alignas(64) char memory[2][ARRAY_BYTES_MAX + 3 * GUARD_BYTES];

static void print(const char *text) {
    if (write(STDOUT_FILENO, text, strlen(text)) < 0) __builtin_trap();
}

static void print_number(size_t number) {
    if (number >= 10) print_number(number / 10);
    print((char[]){(char)('0' + number % 10), 0});
}

static char *guard(char *array, size_t size_bytes) {
    memset(array - GUARD_BYTES, GUARD, size_bytes + 2 * GUARD_BYTES);
    return array;
}

static bool holds(const char *array, const char *expected, size_t size_bytes) {
    const uint8_t *before = (const uint8_t *)array - GUARD_BYTES, *after = (const uint8_t *)array + size_bytes;
    for (size_t i = 0; i < GUARD_BYTES; i++)
        if (before[i] != GUARD || after[i] != GUARD) return false;
    return memcmp(array, expected, size_bytes) == 0;
}

/* The case's number decides the target's alignment, whether it is a source too, and how the second target is written.
 */
static bool passes(const hcomm_kernel *kernel, const case_header *header, const char *body, size_t number) {
    size_t size_bytes = header->count * kernel->item_bytes;
    if (header->source_count > SOURCES_MAX || size_bytes > ARRAY_BYTES_MAX) return false;
    const char *sources[SOURCES_MAX], *arrays = body + header->source_count;
    const char *expected = arrays + header->source_count * size_bytes;
    for (size_t i = 0; i < header->source_count; i++) sources[i] = arrays + i * size_bytes;
    hcomm_operands operands = {
        .target = guard(memory[0] + GUARD_BYTES + number % 61, size_bytes),
        .second_target = number % 3 ? guard(memory[1] + GUARD_BYTES, size_bytes) : NULL,
        .streams_second = number % 3 == 2,
        .sources = sources,
        .source_count = header->source_count,
        .count = header->count,
    };
    if (number % 5 < 2) {
        size_t aliased = number % header->source_count;
        sources[aliased] = memcpy(operands.target, sources[aliased], size_bytes);
    }

    bool is_target_scaled = false;
    if (strcmp(header->reduction, "avg") == 0)
        is_target_scaled = hcomm_average(kernel, &operands, (const uint8_t *)body, header->rank_count, header->is_last);
    else
        hcomm_reduce(kernel, &operands);
    return is_target_scaled == header->is_target_scaled && holds(operands.target, expected, size_bytes) &&
           (!operands.second_target || holds(operands.second_target, expected, size_bytes));
}

/* It tells whether two instruction sets that are both wrong wrote the same bytes. */
static size_t checksum_of_target(size_t size_bytes) {
    size_t checksum = 0;
    for (size_t i = 0; i < size_bytes + 2 * GUARD_BYTES; i++) checksum = checksum * 257 + (uint8_t)memory[0][i];
    return checksum;
}

static void check(const hcomm_instruction_set *set) {
    size_t number = 0;
    for (const char *next = cases_start; next < cases_end; number++) {
        case_header header;
        memcpy(&header, next, sizeof header);
        next += sizeof header;
        const hcomm_kernel *kernel = hcomm_find_kernel(set, header.dtype_name, header.reduction);
        if (!kernel) break;
        size_t size_bytes = header.count * kernel->item_bytes;
        if (!passes(kernel, &header, next, number)) {
            print(set->name), print(" is wrong: "), print(header.reduction), print(" of "), print(header.dtype_name);
            print(", case "), print_number(number), print(", checksum "), print_number(checksum_of_target(size_bytes));
            print("\n");
        }
        next += header.source_count + (header.source_count + 1) * size_bytes;
    }
    print(set->name), print(" ran "), print_number(number), print(" cases\n");
}

int main(void) {
    hcomm_instruction_set sets[HCOMM_INSTRUCTION_SETS_MAX];
    size_t set_count = hcomm_list_instruction_sets(sets);
    for (size_t i = 0; i < set_count; i++) check(&sets[i]);
    return 0;
}
