/* Carries IPv4 packets between TUN devices, and holds each for a fixed time. It ends when its stdin does.
 *
 * Arguments: the delay in nanoseconds, and then the descriptor of each device. The first device gets the packets for
 * addresses that end in 1, the second those that end in 2, and so on. Each packet starts with a virtio header, which
 * is passed on as it is, so the kernel computes no checksum.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/virtio_net.h>
#include <netinet/ip.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define DEVICES_MAX 4
#define NS_PER_S 1000000000
/* Enough for 5 GiB/s at a delay of 50 ms. While it is full, packets wait in their devices. */
#define QUEUE_BYTES ((size_t)256 << 20)
#define PACKET_BYTES_MAX (sizeof(struct virtio_net_hdr) + IP_MAXPACKET)
#define ENTRY_BYTES_MAX (sizeof(struct entry) + PACKET_BYTES_MAX + _Alignof(struct entry))
/* A packet may be this late, so that one wake-up serves several. */
#define SLACK_NS 200000

struct entry {
    int64_t due_ns;
    int device;
    uint32_t nbytes;
    unsigned char packet[];
};

/* All packets have the same delay, so one queue keeps them in the order in which they are due. An entry that starts
 * near the end runs on into spare room, so none is split. */
static unsigned char *queue;
static size_t taken_bytes, given_bytes;
static struct pollfd inputs[1 + DEVICES_MAX], *const devices = inputs + 1;
static int device_count;
static int64_t delay_ns;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_S + now.tv_nsec;
}

static struct entry *entry_at(size_t position) { return (struct entry *)(queue + position % QUEUE_BYTES); }

static size_t size_of(const struct entry *entry) {
    return (sizeof *entry + entry->nbytes + _Alignof(struct entry) - 1) & -_Alignof(struct entry);
}

static bool has_room(void) { return taken_bytes - given_bytes + ENTRY_BYTES_MAX <= QUEUE_BYTES; }

/* Returns whether the device had a packet. One that is not IPv4, or is for no device, is dropped. */
static bool take(int device) {
    struct entry *entry = entry_at(taken_bytes);
    ssize_t nbytes = read(device, entry->packet, PACKET_BYTES_MAX);
    if (nbytes < (ssize_t)(sizeof(struct virtio_net_hdr) + sizeof(struct iphdr))) return false;
    const unsigned char *header = entry->packet + sizeof(struct virtio_net_hdr);
    int last_octet = header[offsetof(struct iphdr, daddr) + 3];
    if (header[0] >> 4 == IPVERSION && last_octet >= 1 && last_octet <= device_count) {
        *entry = (struct entry){now_ns() + delay_ns, devices[last_octet - 1].fd, (uint32_t)nbytes};
        taken_bytes += size_of(entry);
    }
    return true;
}

/* Returns whether a packet was due. */
static bool give(void) {
    struct entry *entry = entry_at(given_bytes);
    if (given_bytes == taken_bytes || entry->due_ns > now_ns()) return false;
    if (write(entry->device, entry->packet, entry->nbytes) < 0 && errno != EIO) { /* EIO: the device is down. */
        perror("write");
        exit(1);
    }
    given_bytes += size_of(entry);
    return true;
}

static void wait_for_work(void) {
    int64_t left_ns = given_bytes == taken_bytes ? NS_PER_S : entry_at(given_bytes)->due_ns - now_ns();
    if (left_ns < 0) left_ns = 0;
    struct timespec timeout = {left_ns / NS_PER_S, left_ns % NS_PER_S};
    ppoll(inputs, has_room() ? 1 + device_count : 1, &timeout, NULL);
}

int main(int argc, char **argv) {
    device_count = argc - 2;
    if (device_count < 2 || device_count > DEVICES_MAX) {
        fprintf(stderr, "usage: %s DELAY_NS, and 2 to %d descriptors\n", argv[0], DEVICES_MAX);
        return 2;
    }
    delay_ns = atoll(argv[1]);
    inputs[0] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
    for (int i = 0; i < device_count; i++) devices[i] = (struct pollfd){atoi(argv[2 + i]), POLLIN, 0};
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    if ((queue = mmap(NULL, QUEUE_BYTES + ENTRY_BYTES_MAX, PROT_READ | PROT_WRITE, flags, -1, 0)) == MAP_FAILED) {
        perror("mmap");
        return 1;
    }
    prctl(PR_SET_TIMERSLACK, SLACK_NS);
    while (!inputs[0].revents) {
        wait_for_work();
        /* One packet of each device in turn, so that a burst from one holds up neither the others nor what is due. */
        for (bool is_busy = true; is_busy;) {
            is_busy = false;
            for (int i = 0; i < device_count; i++) {
                if (devices[i].revents && !(has_room() && take(devices[i].fd))) devices[i].revents = 0;
                is_busy |= devices[i].revents != 0;
                give();
            }
        }
        for (int i = 0; i < 16 && give(); i++) {
        }
    }
    return 0;
}
