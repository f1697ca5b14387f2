# The system calls that Cython has no declarations for.

from libc.stdint cimport int64_t, uint64_t
from posix.time cimport timespec
from posix.uio cimport iovec


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
        POLLOUT
        POLLRDHUP

    struct pollfd:
        int fd
        short events
        short revents

    int poll(pollfd* watched, unsigned long count, int limit_ms)
    int ppoll(pollfd* watched, unsigned long count, const timespec* limit, const void* signals)


cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_DONTWAIT
        MSG_NOSIGNAL
        MSG_PEEK

    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen

    ssize_t send(int socket, const void* data, size_t size_bytes, int flags)
    ssize_t recv(int socket, void* into, size_t size_bytes, int flags)
    ssize_t sendmsg(int socket, const msghdr* message, int flags)


cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_read(int descriptor, uint64_t* count)
    int eventfd_write(int descriptor, uint64_t count)


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef extern from "Python.h" nogil:
    unsigned long PyThread_get_thread_ident()


cdef extern from "hcomm_proto/ipc/sync.h" nogil:
    timespec to_timespec "hc_timespec"(int64_t duration_ns)
