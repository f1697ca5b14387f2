// Atomics, futexes, a lock and the clock: what threads and processes need to wait for each other without the GIL.
#ifndef HCOMM_SYNC_H
#define HCOMM_SYNC_H

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// A number that several threads use. It is a struct so that nobody reads or writes it by plain assignment.
typedef struct {
    _Atomic uint32_t value;
} hc_word;

// It acquires, and is not moved ahead of an earlier exchange, add or replace. On x86-64 it is a plain load all the
// same.
static inline uint32_t hc_load(const hc_word *word) { return atomic_load(&word->value); }

static inline void hc_store(hc_word *word, uint32_t value) {
    atomic_store_explicit(&word->value, value, memory_order_release);
}

static inline uint32_t hc_exchange(hc_word *word, uint32_t value) { return atomic_exchange(&word->value, value); }

static inline uint32_t hc_add(hc_word *word, uint32_t amount) { return atomic_fetch_add(&word->value, amount); }

static inline bool hc_replace(hc_word *word, uint32_t expected, uint32_t value) {
    return atomic_compare_exchange_strong(&word->value, &expected, value);
}

// Where two threads each store one word and then load the other's, a fence on both sides makes one of them see it.
static inline void hc_fence(void) { atomic_thread_fence(memory_order_seq_cst); }

// Tells the core that this is a spin loop.
static inline void hc_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// The clock of Python's time.monotonic_ns.
static inline int64_t hc_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline struct timespec hc_timespec(int64_t duration_ns) {
    duration_ns = duration_ns < 0 ? 0 : duration_ns;
    return (struct timespec){.tv_sec = duration_ns / 1000000000, .tv_nsec = duration_ns % 1000000000};
}

// Sleeps if the word still has that value, until a wake-up, a signal or the limit. False at the limit.
static inline bool hc_futex_wait(hc_word *word, uint32_t value, int64_t limit_ns) {
    struct timespec limit = hc_timespec(limit_ns);
    return syscall(SYS_futex, word, FUTEX_WAIT, value, &limit, NULL, 0) == 0 || errno != ETIMEDOUT;
}

static inline void hc_futex_wake(hc_word *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

// A lock is a word. Unlike a pthread mutex it needs no set-up, and others can see whether it is taken.
enum { HC_FREE, HC_TAKEN, HC_AWAITED };

static inline bool hc_try_lock(hc_word *lock) { return hc_replace(lock, HC_FREE, HC_TAKEN); }

// Waits for the lock once, for at most `limit_ns`. True if it is now ours.
static inline bool hc_lock_within(hc_word *lock, int64_t limit_ns) {
    if (hc_exchange(lock, HC_AWAITED) == HC_FREE) {
        return true;
    }
    hc_futex_wait(lock, HC_AWAITED, limit_ns);
    return hc_exchange(lock, HC_AWAITED) == HC_FREE;
}

static inline void hc_lock(hc_word *lock) {
    if (!hc_try_lock(lock)) {
        while (!hc_lock_within(lock, INT64_MAX)) {
        }
    }
}

static inline void hc_unlock(hc_word *lock) {
    if (hc_exchange(lock, HC_FREE) == HC_AWAITED) {
        hc_futex_wake(lock);
    }
}

#endif
