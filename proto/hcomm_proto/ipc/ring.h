// A two-way queue of cells in memory that two processes share. Each direction has one writer and one reader.
//
// The other process can write anything anywhere in that memory. So each end keeps its own counts, takes no index from
// the memory, and leaves it to its user to copy a cell's fields out before checking them.
#ifndef HCOMM_RING_H
#define HCOMM_RING_H

#include <sched.h>
#include <string.h>
#include <sys/socket.h>

#include "hcomm_proto/ipc/sync.h"

enum { HC_CELLS = 16, HC_CELL_HEAD_BYTES = 56, HC_CELL_BODY_BYTES = 8192 };

enum { HC_BUFFERS = 2, HC_BUFFER_BYTES = 128 << 10 };

// What a sleeping end waits for, and whether it sleeps in poll() and so needs a byte on the socket to wake up.
enum { HC_WANTS_CELLS = 1, HC_WANTS_ROOM = 2, HC_IN_POLL = 4 };

// The stamp and the head share a cache line, so a message that fits the head reaches its reader in one transfer.
typedef struct {
    _Alignas(128) hc_word stamp; // How many cells had been written, with this one. It is stored last.
    uint32_t buffer;             // One more than the number of the buffer that comes with this cell, or 0.
    char head[HC_CELL_HEAD_BYTES];
} hc_cell;

// All that one end writes. Cores fetch lines in pairs, so words that change at different times are 128 bytes apart.
typedef struct {
    _Alignas(128) hc_word consumed; // How many of the other end's cells it has finished with.
    _Alignas(128) hc_word sleep;    // What it waits for. The other end clears this to wake it.
    hc_word cpu;                    // One more than the number of the core that it last wrote from.
    hc_word has_hung_up;
    // The bodies lie apart, so that small messages all use one page. That spares a process which shares its core many
    // misses in the TLB.
    hc_cell cells[HC_CELLS];
    char bodies[HC_CELLS][HC_CELL_BODY_BYTES];
} hc_side;

// After the two sides come buffers for payloads, which the ends pass back and forth.
enum { HC_RING_BYTES = 2 * sizeof(hc_side) + HC_BUFFERS * HC_BUFFER_BYTES };

// One end, in private memory. Counts wrap round.
typedef struct {
    hc_side *ours, *theirs;
    char *buffers;
    uint32_t written, freed, read, cpu;
    int socket;
} hc_ring;

// `memory` has HC_RING_BYTES, which are zero at first. Exactly one of the two ends is the first.
static inline void hc_ring_init(hc_ring *ring, void *memory, bool is_first, int socket) {
    hc_side *sides = memory;
    *ring = (hc_ring){
        .ours = &sides[!is_first], .theirs = &sides[is_first], .buffers = (char *)&sides[2], .socket = socket};
}

// Wakes the other end if it sleeps for one of these reasons. Otherwise it makes no system call.
static inline void hc_ring_notify(hc_ring *ring, uint32_t reasons) {
    hc_fence();
    if (!(hc_load(&ring->theirs->sleep) & reasons)) {
        return;
    }
    if (hc_exchange(&ring->theirs->sleep, 0) & HC_IN_POLL) {
        // A full socket has woken it already, and a closed one is noticed by whoever needs the other end.
        (void)send(ring->socket, "\1", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    } else {
        hc_futex_wake(&ring->theirs->sleep);
    }
}

// Brings `freed` up to date. A count that goes back, or past what was written, is ignored.
static inline void hc_ring_count_freed(hc_ring *ring) {
    uint32_t consumed = hc_load(&ring->theirs->consumed);
    if (consumed - ring->freed <= ring->written - ring->freed) {
        ring->freed = consumed;
    }
}

// The cell to fill next, or NULL if the ring is full.
static inline hc_cell *hc_ring_reserve(hc_ring *ring) {
    if (ring->written - ring->freed == HC_CELLS) {
        hc_ring_count_freed(ring);
    }
    return ring->written - ring->freed == HC_CELLS ? NULL : &ring->ours->cells[ring->written % HC_CELLS];
}

// That of the reserved cell.
static inline char *hc_ring_body_to_write(hc_ring *ring) { return ring->ours->bodies[ring->written % HC_CELLS]; }

static inline void hc_ring_publish(hc_ring *ring) {
    hc_store(&ring->ours->cells[ring->written % HC_CELLS].stamp, ring->written + 1);
    ring->written++;
    uint32_t cpu = (uint32_t)sched_getcpu() + 1;
    if (cpu != ring->cpu) {
        hc_store(&ring->ours->cpu, ring->cpu = cpu);
    }
    hc_ring_notify(ring, HC_WANTS_CELLS);
}

// The next cell to read, or NULL if it has not come.
static inline const hc_cell *hc_ring_peek(const hc_ring *ring) {
    const hc_cell *cell = &ring->theirs->cells[ring->read % HC_CELLS];
    return hc_load(&cell->stamp) == ring->read + 1 ? cell : NULL;
}

// That of the peeked cell.
static inline const char *hc_ring_body_to_read(const hc_ring *ring) {
    return ring->theirs->bodies[ring->read % HC_CELLS];
}

// Copies fields out of a cell. Without the barrier, the compiler could read the cell again after they were checked.
static inline void hc_snapshot(void *fields, const void *shared, size_t size_bytes) {
    memcpy(fields, shared, size_bytes);
    __asm__ volatile("" : : "r"(fields) : "memory");
}

// Moves on to the next cell. Unless the writer is waiting for this one, it is told only every half ring.
static inline void hc_ring_consume(hc_ring *ring, bool is_awaited) {
    ring->read++;
    if (is_awaited || ring->read % (HC_CELLS / 2) == 0) {
        hc_store(&ring->ours->consumed, ring->read);
        hc_ring_notify(ring, HC_WANTS_ROOM);
    }
}

// If so, spinning would only keep the other end from running.
static inline bool hc_ring_shares_core(const hc_ring *ring) {
    return hc_load(&ring->theirs->cpu) == (uint32_t)sched_getcpu() + 1;
}

// To sleep without missing a wake-up: arm, look at the ring once more, sleep, and disarm.
static inline void hc_ring_arm(hc_ring *ring, uint32_t reasons) {
    hc_store(&ring->ours->sleep, reasons);
    hc_fence();
}

static inline bool hc_ring_has_hung_up(const hc_ring *ring) { return hc_load(&ring->theirs->has_hung_up); }

// False if it is time to look at the socket: the other end may have hung up, or died and so said nothing.
static inline bool hc_ring_sleep(hc_ring *ring, uint32_t reasons, int64_t limit_ns) {
    return !hc_ring_has_hung_up(ring) && hc_futex_wait(&ring->ours->sleep, reasons, limit_ns);
}

static inline void hc_ring_disarm(hc_ring *ring) { hc_store(&ring->ours->sleep, 0); }

// Ends this end's own sleep, from another thread.
static inline void hc_ring_interrupt(hc_ring *ring) {
    if (hc_exchange(&ring->ours->sleep, 0)) {
        hc_futex_wake(&ring->ours->sleep);
    }
}

// From any thread. Cells that were written before can still be read.
static inline void hc_ring_hang_up(hc_ring *ring) {
    shutdown(ring->socket, SHUT_RDWR);
    hc_store(&ring->ours->has_hung_up, 1);
    hc_ring_notify(ring, HC_WANTS_CELLS | HC_WANTS_ROOM);
}

#endif
