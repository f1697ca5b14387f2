// Checks ring.h, with a thread at each end. It prints the name of each check that passes, and exits at the first fault.
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "hcomm_proto/ipc/ring.h"

#define CHECK(condition)                                            \
    do {                                                            \
        if (!(condition)) {                                         \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                                \
        }                                                           \
    } while (0)

enum { STREAMED_CELLS = 4000, ROUND_TRIPS = 300 };

// A sleep that lasts this long has missed its wake-up.
static const int64_t DEADLINE_NS = 20000000000;

typedef struct {
    hc_ring ring;
    bool sleeps_in_poll;
} end;

static _Alignas(128) char memory[HC_RING_BYTES];
static end first, second;

// Leaves both ends as they would be after `count` cells had gone each way.
static void start_at(uint32_t count, bool sleeps_in_poll) {
    static int sockets[2] = {-1, -1};
    close(sockets[0]);
    close(sockets[1]);
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    memset(memory, 0, sizeof(memory));
    for (int index = 0; index < 2; index++) {
        end *each = index ? &second : &first;
        each->sleeps_in_poll = sleeps_in_poll;
        hc_ring_init(&each->ring, memory, index == 0, sockets[index]);
        each->ring.written = each->ring.freed = each->ring.read = count;
        hc_store(&each->ring.ours->consumed, count);
        for (uint32_t age = 0; count && age < HC_CELLS; age++) {
            hc_store(&each->ring.ours->cells[(count - age - 1) % HC_CELLS].stamp, count - age);
        }
    }
}

static bool has(end *self, uint32_t wanted) {
    return wanted == HC_WANTS_CELLS ? hc_ring_peek(&self->ring) != NULL : hc_ring_reserve(&self->ring) != NULL;
}

// It never spins, so that every wait depends on a wake-up.
static void await(end *self, uint32_t wanted) {
    while (!has(self, wanted)) {
        hc_ring_arm(&self->ring, wanted | (self->sleeps_in_poll ? HC_IN_POLL : 0));
        if (!has(self, wanted)) {
            if (self->sleeps_in_poll) {
                struct pollfd watched = {self->ring.socket, POLLIN, 0};
                char byte;
                CHECK(poll(&watched, 1, DEADLINE_NS / 1000000) == 1 && recv(self->ring.socket, &byte, 1, 0) == 1);
            } else {
                CHECK(hc_ring_sleep(&self->ring, wanted, DEADLINE_NS));
            }
        }
        hc_ring_disarm(&self->ring);
    }
}

static size_t body_bytes_of(uint32_t number) { return number * 997 % (HC_CELL_BODY_BYTES + 1); }

static void put(end *self, uint32_t number) {
    await(self, HC_WANTS_ROOM);
    hc_cell *cell = hc_ring_reserve(&self->ring);
    memset(hc_ring_body_to_write(&self->ring), (char)number, body_bytes_of(number));
    memcpy(cell->head, &number, sizeof(number));
    hc_ring_publish(&self->ring);
}

static void take(end *self, uint32_t number, bool is_awaited) {
    await(self, HC_WANTS_CELLS);
    const hc_cell *cell = hc_ring_peek(&self->ring);
    uint32_t found;
    hc_snapshot(&found, cell->head, sizeof(found));
    CHECK(found == number);
    for (size_t index = 0; index < body_bytes_of(number); index++) {
        CHECK(hc_ring_body_to_read(&self->ring)[index] == (char)number);
    }
    hc_ring_consume(&self->ring, is_awaited);
}

static pthread_t in_thread(void *(*function)(void *)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, NULL) == 0);
    return thread;
}

static void check_a_full_ring(uint32_t count) {
    start_at(count, false);
    CHECK(!has(&second, HC_WANTS_CELLS));
    for (uint32_t number = 0; number < HC_CELLS; number++) {
        CHECK(has(&first, HC_WANTS_ROOM));
        put(&first, number);
    }
    CHECK(!has(&first, HC_WANTS_ROOM) && !has(&first, HC_WANTS_CELLS));

    // The writer hears at once of a cell that it awaits, and of the others by the time half of the ring is read.
    take(&second, 0, true);
    CHECK(has(&first, HC_WANTS_ROOM));
    put(&first, HC_CELLS);
    CHECK(!has(&first, HC_WANTS_ROOM));
    for (uint32_t number = 1; number <= HC_CELLS; number++) {
        take(&second, number, false);
        CHECK(number < HC_CELLS / 2 || has(&first, HC_WANTS_ROOM));
    }
    CHECK(!has(&second, HC_WANTS_CELLS));
}

static void check_false_counts(uint32_t count) {
    const uint32_t offsets[] = {HC_CELLS + 1, 2 * HC_CELLS + 1, 1u << 31, UINT32_MAX};
    start_at(count, false);
    for (uint32_t number = 0; number < HC_CELLS; number++) {
        put(&first, number);
    }
    for (size_t index = 0; index < sizeof(offsets) / sizeof(offsets[0]); index++) {
        hc_store(&second.ring.ours->consumed, count + offsets[index]);
        CHECK(!has(&first, HC_WANTS_ROOM) && first.ring.freed == count);
        hc_store(&first.ring.ours->cells[count % HC_CELLS].stamp, count + offsets[index]);
        CHECK(!has(&second, HC_WANTS_CELLS));
    }
}

static void *read_and_answer(void *unused) {
    for (uint32_t number = 0; number < STREAMED_CELLS; number++) {
        take(&second, number, number % 37 == 0);
    }
    for (uint32_t number = 0; number < ROUND_TRIPS; number++) {
        take(&second, number, false);
        put(&second, number + 1);
    }
    return unused;
}

static void check_traffic(uint32_t count, bool sleeps_in_poll) {
    start_at(count, sleeps_in_poll);
    pthread_t reader = in_thread(read_and_answer);
    for (uint32_t number = 0; number < STREAMED_CELLS; number++) {
        put(&first, number);
    }
    for (uint32_t number = 0; number < ROUND_TRIPS; number++) {
        put(&first, number);
        take(&first, number + 1, false);
    }
    CHECK(pthread_join(reader, NULL) == 0);
    CHECK(!has(&first, HC_WANTS_CELLS) && !has(&second, HC_WANTS_CELLS));
}

static void *sleep_once(void *unused) {
    int64_t start_ns = hc_now_ns();
    hc_ring_arm(&second.ring, HC_WANTS_CELLS);
    hc_ring_sleep(&second.ring, HC_WANTS_CELLS, DEADLINE_NS);
    CHECK(hc_now_ns() - start_ns < DEADLINE_NS);
    return unused;
}

static void check_that_a_sleep_is_ended_by(void (*function)(hc_ring *), hc_ring *ring) {
    start_at(0, false);
    pthread_t sleeper = in_thread(sleep_once);
    while (!hc_load(&second.ring.ours->sleep)) {
        sched_yield();
    }
    usleep(10000); // As a rule it is then in the kernel. The check holds either way.
    function(ring);
    CHECK(pthread_join(sleeper, NULL) == 0);
}

static void check_an_unanswered_sleep(void) {
    char byte;
    start_at(0, false);
    hc_ring_arm(&second.ring, HC_WANTS_ROOM);
    put(&first, 0); // That is not what it waits for.
    CHECK(!hc_ring_sleep(&second.ring, HC_WANTS_ROOM, 1000000));
    CHECK(recv(second.ring.socket, &byte, 1, MSG_DONTWAIT) == -1);
}

static void check_hanging_up(void) {
    char byte;
    check_that_a_sleep_is_ended_by(hc_ring_hang_up, &first.ring);
    start_at(0, false);
    put(&first, 5);
    hc_ring_hang_up(&first.ring);
    take(&second, 5, true);
    CHECK(!hc_ring_sleep(&second.ring, 0, 0) && recv(second.ring.socket, &byte, 1, MSG_DONTWAIT) == 0);
    sleep_once(NULL);
}

int main(void) {
    check_a_full_ring(0);
    check_false_counts(0);
    for (uint32_t before_wrap = 1; before_wrap <= 2 * HC_CELLS; before_wrap++) {
        check_a_full_ring(-before_wrap);
        check_false_counts(-before_wrap);
    }
    puts("counts");
    check_traffic(0, false);
    check_traffic(-(STREAMED_CELLS / 2), false);
    check_traffic(-(ROUND_TRIPS / 2), false);
    puts("futex");
    check_traffic(-(STREAMED_CELLS / 2), true);
    puts("poll");
    check_an_unanswered_sleep();
    check_that_a_sleep_is_ended_by(hc_ring_interrupt, &second.ring);
    check_hanging_up();
    puts("endings");
    return 0;
}
