/* What no library can beat on this machine: bare loops between two processes, with no checks and no framing.
 *
 * Each line of output has a name, a size in bytes and a median time in nanoseconds, separated by tabs.
 * With --cache-line it measures only a cache line's round trip, which takes a few milliseconds.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/futex.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
/* A copy between cores passes through a ring of slots, so that one core fills a slot while the other empties one. */
#define SLOTS 4
#define SLOT_BYTES_MAX (512 * KIB)
#define SAMPLES_MIN 5
#define SAMPLES_MAX 1000
#define TIMEOUT_S 60

/* Processors fetch cache lines in pairs, so each counter has two lines to itself. */
typedef struct {
    _Alignas(128) atomic_uint value;
} Counter;

typedef struct {
    Counter ball, filled, emptied, samples_started, samples_ended;
    atomic_bool is_over;
    _Alignas(4096) char slots[SLOTS][SLOT_BYTES_MAX];
} Shared;

/* One of the two processes. The leader keeps the time. */
typedef struct {
    bool leads;
    Shared *shared;
    unsigned count; /* Of the steps or slots so far. Both processes count alike. */
    char *input, *output;
    size_t nbytes;
    int socket;
} Side;

typedef struct {
    const char *name;
    void (*step)(Side *);
    bool on_one_core;
    int events_per_step; /* The time of a step is divided by this: a round trip on one core is two switches. */
} Floor;

static int cores[2];

static void require(bool succeeded, const char *what) {
    if (!succeeded) {
        perror(what);
        exit(1);
    }
}

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static unsigned load(Counter *counter) { return atomic_load_explicit(&counter->value, memory_order_acquire); }

static void store(Counter *counter, unsigned value) {
    atomic_store_explicit(&counter->value, value, memory_order_release);
}

static void spin_until(Counter *counter, unsigned value) {
    while ((int)(load(counter) - value) < 0) {
    }
}

static void yield_until(Counter *counter, unsigned value) {
    while (load(counter) != value) sched_yield();
}

static void sleep_until(Counter *counter, unsigned value) {
    for (unsigned seen; (seen = load(counter)) != value;)
        syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, NULL, NULL, 0);
}

static void store_and_wake(Counter *counter, unsigned value) {
    store(counter, value);
    syscall(SYS_futex, &counter->value, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* The leader makes a counter odd, and the follower answers by making it even. */
static inline void ping_pong(Side *side, void (*post)(Counter *, unsigned), void (*await)(Counter *, unsigned)) {
    Counter *ball = &side->shared->ball;
    side->count += 2;
    if (side->leads) {
        post(ball, side->count - 1);
        await(ball, side->count);
    } else {
        await(ball, side->count - 1);
        post(ball, side->count);
    }
}

static void ping_pong_spinning(Side *side) { ping_pong(side, store, spin_until); }
static void ping_pong_yielding(Side *side) { ping_pong(side, store, yield_until); }
static void ping_pong_sleeping(Side *side) { ping_pong(side, store_and_wake, sleep_until); }

/* The leader's input reaches the follower's output by way of shared memory. */
static void copy_across(Side *side, void *(*stage)(void *, const void *, size_t)) {
    Shared *shared = side->shared;
    size_t slot_bytes = side->nbytes / SLOTS < SLOT_BYTES_MAX ? side->nbytes / SLOTS : SLOT_BYTES_MAX;
    for (size_t offset = 0; offset < side->nbytes; offset += slot_bytes) {
        char *slot = shared->slots[side->count++ % SLOTS];
        if (side->leads) {
            spin_until(&shared->emptied, side->count - SLOTS);
            stage(slot, side->input + offset, slot_bytes);
            store(&shared->filled, side->count);
        } else {
            spin_until(&shared->filled, side->count);
            memcpy(side->output + offset, slot, slot_bytes);
            store(&shared->emptied, side->count);
        }
    }
    spin_until(&shared->emptied, side->count);
}

/* A slot is too small for the C library to choose non-temporal stores by itself. */
static void copy_across_plainly(Side *side) { copy_across(side, memcpy); }

#ifdef __SSE2__
static void *copy_non_temporally(void *target, const void *source, size_t nbytes) {
    for (size_t index = 0; index < nbytes / sizeof(__m128i); index++)
        _mm_stream_si128((__m128i *)target + index, _mm_load_si128((const __m128i *)source + index));
    _mm_sfence();
    return target;
}

static void copy_across_non_temporally(Side *side) { copy_across(side, copy_non_temporally); }
#endif

/* Both cores copy at once, as the ranks of a collective do, so they compete for the cache and for memory. */
static void copy_locally(Side *side) { memcpy(side->output, side->input, side->nbytes); }

static size_t bytes_moved(ssize_t result) {
    require(result > 0 || (result < 0 && errno == EAGAIN), "loopback TCP");
    return result > 0 ? (size_t)result : 0;
}

/* It polls, since sleeping would add a wake-up to the time. */
static void transfer(Side *side, size_t send_bytes, size_t receive_bytes) {
    for (size_t sent = 0, received = 0; sent < send_bytes || received < receive_bytes;) {
        if (sent < send_bytes)
            sent += bytes_moved(send(side->socket, side->input + sent, send_bytes - sent, MSG_DONTWAIT));
        if (received < receive_bytes)
            received +=
                bytes_moved(recv(side->socket, side->output + received, receive_bytes - received, MSG_DONTWAIT));
    }
}

static void tcp_exchange(Side *side) { transfer(side, side->nbytes, side->nbytes); }

/* The follower answers with one byte, so that the time includes what was still in the socket's buffers. */
static void tcp_stream(Side *side) {
    if (side->leads) {
        transfer(side, side->nbytes, 1);
    } else {
        transfer(side, 0, side->nbytes);
        transfer(side, 1, 0);
    }
}

static void connect_on_loopback(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    require(bind(listener, generic, length) == 0 && listen(listener, 1) == 0, "listening on loopback");
    require(getsockname(listener, generic, &length) == 0, "getsockname");
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    require(connect(ends[0], generic, length) == 0, "connecting on loopback");
    ends[1] = accept(listener, NULL, NULL);
    for (int end = 0; end < 2; end++)
        require(setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
    close(listener);
}

/* Large arrays get huge pages, as NumPy's do. */
static void *mapped(size_t nbytes, int sharing) {
    void *memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    if (nbytes >= 4 * MIB) madvise(memory, nbytes, MADV_HUGEPAGE);
    return memory;
}

static void pin_to(int core) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(core, &set);
    require(sched_setaffinity(0, sizeof set, &set) == 0, "sched_setaffinity");
}

static int compare_doubles(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* A sample has enough steps that reading the clock does not show. */
static void run_sample(const Floor *floor, Side *side, int steps) {
    for (int step = 0; step < steps; step++) floor->step(side);
}

static double lead(const Floor *floor, Side *side, int steps, double duration_ns) {
    Shared *shared = side->shared;
    double times_ns[SAMPLES_MAX], deadline_ns = 0;
    unsigned count = 0;
    for (; count < SAMPLES_MAX && (count < SAMPLES_MIN || now_ns() < deadline_ns); count++) {
        store(&shared->samples_started, count + 1);
        double start_ns = now_ns();
        run_sample(floor, side, steps);
        times_ns[count] = (now_ns() - start_ns) / steps / floor->events_per_step;
        (floor->on_one_core ? yield_until : spin_until)(&shared->samples_ended, count + 1);
        if (count == 0) deadline_ns = now_ns() + duration_ns; /* The first sample waits for the follower to start. */
    }
    atomic_store(&shared->is_over, true);
    store(&shared->samples_started, count + 1);
    qsort(times_ns, count, sizeof(double), compare_doubles);
    return times_ns[count / 2];
}

static void follow(const Floor *floor, Side *side, int steps) {
    Shared *shared = side->shared;
    for (unsigned sample = 1;; sample++) {
        (floor->on_one_core ? yield_until : spin_until)(&shared->samples_started, sample);
        if (atomic_load(&shared->is_over)) return;
        run_sample(floor, side, steps);
        store(&shared->samples_ended, sample);
    }
}

static void measure(Floor floor, size_t nbytes, double duration_ns) {
    int ends[2], status, steps = nbytes < KIB ? 100 : nbytes < MIB ? 10 : 1;
    connect_on_loopback(ends);
    Side side = {.shared = mapped(sizeof(Shared), MAP_SHARED), .nbytes = nbytes};
    pid_t leader = getpid(), follower = fork();
    require(follower >= 0, "fork");
    side.leads = follower != 0;
    /* Neither process may spin for ever if the other is gone. */
    alarm(TIMEOUT_S);
    if (!side.leads) require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == leader, "following the leader");
    pin_to(cores[!side.leads && !floor.on_one_core]);
    side.socket = ends[side.leads];
    if (nbytes) {
        side.input = memset(mapped(nbytes, MAP_PRIVATE), 1, nbytes);
        side.output = memset(mapped(nbytes, MAP_PRIVATE), 2, nbytes);
    }
    if (!side.leads) {
        follow(&floor, &side, steps);
        _exit(nbytes && memcmp(side.input, side.output, nbytes) != 0);
    }
    double time_ns = lead(&floor, &side, steps, duration_ns);
    if (waitpid(follower, &status, 0) != follower || status != 0) {
        fprintf(stderr, "%s: the follower failed, or got the wrong bytes\n", floor.name);
        exit(1);
    }
    printf("%s\t%zu\t%.1f\n", floor.name, nbytes, time_ns);
    fflush(stdout);
    if (nbytes) {
        munmap(side.input, nbytes);
        munmap(side.output, nbytes);
    }
    munmap(side.shared, sizeof(Shared));
    close(ends[0]);
    close(ends[1]);
}

static void find_two_cores(void) {
    cpu_set_t allowed;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    int found = 0;
    for (int core = 0; core < CPU_SETSIZE && found < 2; core++)
        if (CPU_ISSET(core, &allowed)) cores[found++] = core;
    if (found < 2) {
        fputs("the floors need two cores\n", stderr);
        exit(1);
    }
}

int main(int argc, char **argv) {
    const double duration_ns = 50e6;
    const Floor cache_line = {"cache line, round trip", ping_pong_spinning, false, 1};
    const Floor exchange = {"loopback TCP, both ways at once", tcp_exchange, false, 1};
    const Floor with_sizes[] = {
        {"copy within each core, both at once", copy_locally, false, 1},
        {"copy between cores, plain stores", copy_across_plainly, false, 1},
#ifdef __SSE2__
        {"copy between cores, non-temporal stores", copy_across_non_temporally, false, 1},
#endif
        {"loopback TCP, one way", tcp_stream, false, 1},
        exchange,
    };
    const size_t sizes[] = {64 * KIB, MIB, 16 * MIB, 128 * MIB};

    find_two_cores();
    if (argc > 1 && strcmp(argv[1], "--cache-line") == 0) {
        measure(cache_line, 0, duration_ns / 10);
        return 0;
    }
    measure(cache_line, 0, duration_ns);
    measure((Floor){"context switch by yield", ping_pong_yielding, true, 2}, 0, duration_ns);
    measure((Floor){"context switch by futex", ping_pong_sleeping, true, 2}, 0, duration_ns);
    measure((Floor){"waking another core by futex", ping_pong_sleeping, false, 2}, 0, duration_ns);
    for (size_t floor = 0; floor < sizeof with_sizes / sizeof *with_sizes; floor++)
        for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++)
            measure(with_sizes[floor], sizes[size], duration_ns);
    measure(exchange, 8, duration_ns);
    /* Once more, to show whether the cores still share what they shared at the start. */
    measure(cache_line, 0, duration_ns);
    return 0;
}
