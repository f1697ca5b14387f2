// Copying with non-temporal stores, which write to memory without first fetching the target into the cache.
#ifndef HCOMM_COPY_H
#define HCOMM_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

static inline void hc_copy_streaming(char *target, const char *source, size_t size_bytes) {
    size_t done_bytes = -(uintptr_t)target % 64;  // Only whole cache lines go round the cache.
    done_bytes = done_bytes < size_bytes ? done_bytes : size_bytes;
    memmove(target, source, done_bytes);
    for (; done_bytes + 64 <= size_bytes; done_bytes += 64) {
        const __m128i *from = (const __m128i *)(const void *)(source + done_bytes);
        __m128i *to = (__m128i *)(void *)(target + done_bytes);
        __m128i first = _mm_loadu_si128(from), second = _mm_loadu_si128(from + 1);
        __m128i third = _mm_loadu_si128(from + 2), fourth = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, first);
        _mm_stream_si128(to + 1, second);
        _mm_stream_si128(to + 2, third);
        _mm_stream_si128(to + 3, fourth);
    }
    memmove(target + done_bytes, source + done_bytes, size_bytes - done_bytes);
    _mm_sfence();  // A release store does not order non-temporal ones.
}
#else
// Arm cores notice a run of whole lines, and stream it by themselves.
static inline void hc_copy_streaming(char *target, const char *source, size_t size_bytes) {
    memmove(target, source, size_bytes);
}
#endif

// A client may give its daemon arrays that overlap. The result is then unspecified, but the copy is still defined.
static inline void hc_copy(char *target, const char *source, size_t size_bytes, bool streams) {
    if (size_bytes == 0 || target == source) {
        return;
    }
    if (streams) {
        hc_copy_streaming(target, source, size_bytes);
    } else {
        memmove(target, source, size_bytes);
    }
}

#endif
