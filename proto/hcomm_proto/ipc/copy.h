// Copying large blocks: with plain stores, or with non-temporal ones, which write to memory and go round the cache.
#ifndef HCOMM_COPY_H
#define HCOMM_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

static inline __attribute__((always_inline)) void hc_copy_lines(char *target, const char *source, size_t size_bytes,
                                                                bool streams) {
    size_t done_bytes = -(uintptr_t)target % 64; // Only whole cache lines go round the cache.
    done_bytes = done_bytes < size_bytes ? done_bytes : size_bytes;
    memmove(target, source, done_bytes);
    for (; done_bytes + 64 <= size_bytes; done_bytes += 64) {
        __m128i line[4], *to = (__m128i *)(void *)(target + done_bytes);
        memcpy(line, source + done_bytes, sizeof line);
#pragma GCC unroll 4
        for (int index = 0; index < 4; index++) {
            if (streams) {
                _mm_stream_si128(to + index, line[index]);
            } else {
                _mm_store_si128(to + index, line[index]);
            }
        }
    }
    memmove(target + done_bytes, source + done_bytes, size_bytes - done_bytes);
}

static inline void hc_copy_large(char *target, const char *source, size_t size_bytes, bool streams) {
    if (streams) {
        hc_copy_lines(target, source, size_bytes, true);
        _mm_sfence(); // A release store does not order non-temporal ones.
    } else if (((uintptr_t)target - (uintptr_t)source - 1) % 4096 < 63) {
        // On AMD cores, the instruction that memmove uses is 15 times as slow if the target is just past the source
        // within its page. A large NumPy array starts 16 bytes into a page, and our buffers at the start of one.
        hc_copy_lines(target, source, size_bytes, false);
    } else {
        memmove(target, source, size_bytes);
    }
}
#else
// Arm cores notice a run of whole lines, and stream it by themselves.
static inline void hc_copy_large(char *target, const char *source, size_t size_bytes, bool streams) {
    (void)streams;
    memmove(target, source, size_bytes);
}
#endif

// Returns once the bytes are in this core's cache.
static inline void hc_prefetch(const char *source, size_t size_bytes) {
    for (size_t offset_bytes = 0; offset_bytes < size_bytes; offset_bytes += 64) {
        (void)*(const volatile char *)(source + offset_bytes);
    }
}

// A client may give its daemon arrays that overlap. The result is then unspecified, but the copy is still defined.
static inline void hc_copy(char *target, const char *source, size_t size_bytes, bool streams) {
    if (size_bytes == 0 || target == source) {
        return;
    }
    if (size_bytes >= 1024) {
        hc_copy_large(target, source, size_bytes, streams);
    } else {
        memmove(target, source, size_bytes);
    }
}

#endif
