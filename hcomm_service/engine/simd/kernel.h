/* The entry points of the reduction kernels: hcomm_reduce and hcomm_average. kernel.pxd gives their contract.
 *
 * The vector code folds at most four sources. This file builds the strict order for any number out of such folds.
 * That order is a tree: its left subtree holds the even sources, its right subtree the odd ones, and so on down.
 */
#ifndef HCOMM_SIMD_KERNEL_H
#define HCOMM_SIMD_KERNEL_H

#include "dispatch.h"

enum {
    HCOMM_FOLD_SOURCES_MAX = 4,
    /* The results of subtrees are kept in blocks of this size. Up to 64 sources need 8 at a time, which fit in L1. */
    HCOMM_BLOCK_BYTES = 2048,
};

/* Folds the sources first, first + stride, first + 2 * stride and so on, from `offset`, into the targets of `node`.
 * `root` makes the last fold, and the kernel's plain fold those below it. Returns what `root` returns. */
static size_t hcomm_fold_subtree(const hcomm_kernel *kernel, hcomm_fold *root, const hcomm_divisor *divisor,
                                 const hcomm_operands *operands, size_t first, size_t stride, size_t offset,
                                 size_t size_bytes, hcomm_operands *node) {
    _Alignas(64) char blocks[HCOMM_FOLD_SOURCES_MAX][HCOMM_BLOCK_BYTES];
    const char *children[HCOMM_FOLD_SOURCES_MAX];
    size_t source_count = operands->source_count, child_stride = HCOMM_FOLD_SOURCES_MAX * stride, child_count = 0;
    for (size_t i = first; i < source_count && child_count < HCOMM_FOLD_SOURCES_MAX; i += stride, child_count++) {
        if (i + child_stride < source_count) {
            hcomm_operands child = {.target = blocks[child_count]};
            hcomm_fold_subtree(kernel, kernel->fold, NULL, operands, i, child_stride, offset, size_bytes, &child);
            children[child_count] = blocks[child_count];
        } else {
            children[child_count] = operands->sources[i] + offset;
        }
    }
    hcomm_operands fold = {node->target, node->second_target, node->streams_second, children, child_count, 0};
    return root(&fold, size_bytes, divisor);
}

/* Folds all sources from `offset` to `end_bytes`, or until `root` stops. Returns the offset that it reached. */
static size_t hcomm_fold_range(const hcomm_kernel *kernel, hcomm_fold *root, const hcomm_divisor *divisor,
                               const hcomm_operands *operands, size_t offset, size_t end_bytes) {
    while (offset < end_bytes) {
        size_t size_bytes = end_bytes - offset;
        if (operands->source_count > HCOMM_FOLD_SOURCES_MAX && size_bytes > HCOMM_BLOCK_BYTES)
            size_bytes = HCOMM_BLOCK_BYTES;
        hcomm_operands node = {
            .target = operands->target + offset,
            .second_target = operands->second_target ? operands->second_target + offset : NULL,
            .streams_second = operands->streams_second,
        };
        size_t written_bytes = hcomm_fold_subtree(kernel, root, divisor, operands, 0, 1, offset, size_bytes, &node);
        offset += written_bytes;
        if (written_bytes < size_bytes) break;
    }
    return offset;
}

/* The same from the start of the arrays, where a few sources can go straight to the vector code. */
static inline size_t hcomm_fold_all(const hcomm_kernel *kernel, hcomm_fold *root, const hcomm_divisor *divisor,
                                    const hcomm_operands *operands, size_t size_bytes) {
    if (operands->source_count <= HCOMM_FOLD_SOURCES_MAX) return root(operands, size_bytes, divisor);
    return hcomm_fold_range(kernel, root, divisor, operands, 0, size_bytes);
}

/* Without this, a peer could see the flag that announces the data before it sees the non-temporal stores. */
static inline void hcomm_fence_streamed_stores(const hcomm_operands *operands) {
    if (!operands->second_target || !operands->streams_second) return;
#if defined(__x86_64__)
    _mm_sfence();
#else
    __atomic_thread_fence(__ATOMIC_RELEASE);
#endif
}

static inline void hcomm_reduce(const hcomm_kernel *kernel, const hcomm_operands *operands) {
    hcomm_fold_all(kernel, kernel->fold, NULL, operands, operands->count * kernel->item_bytes);
    hcomm_fence_streamed_stores(operands);
}

/* `scale` is a power of two. */
static inline hcomm_divisor hcomm_make_divisor(uint32_t rank_count, double scale) {
    double value = rank_count * scale, reciprocal = 1 / value;
    return (hcomm_divisor){value, reciprocal, (float)value, (float)reciprocal, !(rank_count & (rank_count - 1))};
}

/* A power of two so small that the scaled sum of rank_count finite numbers is finite. */
static inline double hcomm_overflow_scale(const hcomm_kernel *kernel, uint32_t rank_count) {
    double scale = 1;
    while (rank_count * scale > 1) scale /= 2;
    /* A rounded sum of n numbers is at most n times the largest, but only while the dtype can count to n. */
    return rank_count > (uint64_t)1 << kernel->precision_bits ? scale / 2 : scale;
}

/* Sums that are all finite take the fast folds. Where those stop, the slow path finishes the block. */
static inline bool hcomm_average(const hcomm_kernel *kernel, const hcomm_operands *operands, const uint8_t *is_scaled,
                                 uint32_t rank_count, bool is_last) {
    size_t size_bytes = operands->count * kernel->item_bytes;
    bool has_scaled_source = false;
    for (size_t i = 0; i < operands->source_count; i++) has_scaled_source |= is_scaled[i] != 0;
    bool is_target_scaled = has_scaled_source && !is_last;
    hcomm_divisor divisor = hcomm_make_divisor(rank_count, 1);
    hcomm_fold *root = is_last ? kernel->fold_finite_average : kernel->fold_finite_sum;

    size_t offset = has_scaled_source ? 0 : hcomm_fold_all(kernel, root, &divisor, operands, size_bytes);
    if (offset < size_bytes) {
        double scale = hcomm_overflow_scale(kernel, rank_count);
        hcomm_averaging averaging = {
            .operands = operands,
            .is_scaled = is_scaled,
            .scale = scale,
            .divisor = divisor,
            .scaled_divisor = hcomm_make_divisor(rank_count, scale),
            .is_last = is_last,
            .has_scaled_source = has_scaled_source,
            .is_target_scaled = is_target_scaled,
        };
        while (offset < size_bytes) {
            size_t end_bytes = offset - offset % HCOMM_BLOCK_BYTES + HCOMM_BLOCK_BYTES;
            if (end_bytes > size_bytes) end_bytes = size_bytes;
            kernel->average_with_scaling(&averaging, offset, end_bytes);
            offset = end_bytes;
            if (!has_scaled_source && !averaging.is_target_scaled)
                offset = hcomm_fold_range(kernel, root, &divisor, operands, offset, size_bytes);
        }
        is_target_scaled = averaging.is_target_scaled;
    }
    hcomm_fence_streamed_stores(operands);
    return is_target_scaled;
}

#endif
