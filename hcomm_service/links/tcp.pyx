"""The tcp link: frames end to end on a non-blocking socket. Large payloads go from and to the caller's arrays."""

from libc.errno cimport EAGAIN, EINTR, EPIPE, errno
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memmove, memset, strerror
from posix.mman cimport MADV_DONTNEED, madvise
from posix.uio cimport iovec

from hcomm_proto.ipc.copy cimport copy
from hcomm_proto.ipc.ring cimport WANTS_CELLS
from hcomm_proto.ipc.sync cimport load, store
from hcomm_proto.ipc.system cimport MSG_DONTWAIT, MSG_NOSIGNAL, POLLIN, POLLOUT, msghdr, recv, sendmsg
from hcomm_proto.ipc.system cimport send as socket_send
from hcomm_service.links.link cimport LEND, PENDING, READY, Mode

import fcntl
import os
import socket
import struct
import termios
from contextlib import suppress

# Up to these sizes, copying a payload next to its header costs less than a second buffer or a second system call.
cdef enum:
    JOINED_SEND_BYTES_MAX = 2 << 10
    JOINED_RECEIVE_BYTES_MAX = 16 << 10
    # The buffer is filled from here, so that a payload is as a rule aligned to a cache line.
    FIRST_BYTE = 8
    HEADER_BYTES = 56

cdef const char* CONNECTION_CLOSED = "its connection was closed"

JOINED_BYTES_MAX = (JOINED_SEND_BYTES_MAX, JOINED_RECEIVE_BYTES_MAX)

cdef uintptr_t PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


cdef void free_with_pages(char* buffer, size_t size_bytes) noexcept nogil:
    """malloc would keep the pages, and the next epoch's links would touch others."""
    cdef uintptr_t start = (<uintptr_t>buffer + PAGE_BYTES - 1) & ~(PAGE_BYTES - 1)
    cdef uintptr_t stop = (<uintptr_t>buffer + size_bytes) & ~(PAGE_BYTES - 1)
    if buffer and start < stop:
        madvise(<void*>start, stop - start, MADV_DONTNEED)
    free(buffer)


cdef class TcpLink(Link):
    """A link over a connected TCP socket, which it owns."""

    def __init__(self, int peer, group, connection):
        Link.__init__(self, peer, "tcp", group.backlog, group.frame_bytes_max)
        self._capacity_bytes = FIRST_BYTE + sizeof(Header) + max(self.frame_bytes_max, <size_t>JOINED_RECEIVE_BYTES_MAX)
        self._received = <char*>malloc(self._capacity_bytes)
        if not self._received:
            raise MemoryError
        self._start = self._stop = FIRST_BYTE
        self._connection, self.descriptor = connection, connection.fileno()

    def __dealloc__(self):
        free_with_pages(self._received, self._capacity_bytes)
        for index in range(UNSENT_FRAMES_MAX):
            free_with_pages(self._unsent[index].buffer, self.frame_bytes_max)

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        cdef size_t sent_bytes = 0, skipped_bytes
        cdef Status status = self.flush() if self.is_backlogged else READY
        cdef uint32_t count = load(&self._unsent_count)
        if self.send_failure:
            return self.fail_sending(self.send_failure)
        if count == UNSENT_FRAMES_MAX:
            return PENDING
        if status == READY:
            status = self._write(header, payload, &sent_bytes)
            if status != PENDING:
                return status
        cdef Unsent* frame = &self._unsent[(self._first_unsent + count) % UNSENT_FRAMES_MAX]
        frame.header, frame.payload, frame.sent_bytes = header[0], payload, sent_bytes
        if mode != LEND and header.payload_bytes:
            frame.buffer = frame.buffer or <char*>malloc(self.frame_bytes_max)
            if not frame.buffer:
                return self.fail_sending("this rank is out of memory")
            skipped_bytes = max(sent_bytes, sizeof(Header)) - sizeof(Header)
            memcpy(frame.buffer + skipped_bytes, payload + skipped_bytes, header.payload_bytes - skipped_bytes)
            frame.payload = frame.buffer
        store(&self._unsent_count, count + 1)
        self.set_backlogged(True)
        return READY

    cdef Status flush(self) noexcept nogil:
        cdef Unsent* frame
        while load(&self._unsent_count):
            frame = &self._unsent[self._first_unsent]
            if not self.send_failure and self._write(&frame.header, frame.payload, &frame.sent_bytes) == PENDING:
                return PENDING
            self._first_unsent = (self._first_unsent + 1) % UNSENT_FRAMES_MAX
            store(&self._unsent_count, load(&self._unsent_count) - 1)
        if self.send_failure:
            return self.fail_sending(self.send_failure)
        self.set_backlogged(False)
        return READY

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        if self._is_peeked:
            return READY
        # Reading ahead saves a system call for a small frame, but would cost a large one a copy.
        cdef size_t ahead_bytes = JOINED_RECEIVE_BYTES_MAX if expected_payload_bytes <= JOINED_RECEIVE_BYTES_MAX else 0
        cdef Status status = self._buffer(sizeof(Header), sizeof(Header) + ahead_bytes)
        if status != READY:
            return status
        memcpy(&self.header, self._received + self._start, sizeof(Header))
        if self.header.payload_bytes > self.frame_bytes_max:
            return self.fail("it sent a frame that does not belong on this link")
        self._is_peeked, self._delivered_bytes = True, 0
        return READY

    cdef Status view(self, const char** payload) noexcept nogil:
        cdef size_t frame_bytes = sizeof(Header) + self.header.payload_bytes
        cdef Status status = self._buffer(frame_bytes, frame_bytes)
        payload[0] = self._received + self._start + sizeof(Header)
        return status

    cdef Status read_into(self, char* target, bint streams) noexcept nogil:
        cdef size_t size_bytes = self.header.payload_bytes
        cdef size_t buffered_bytes = min(self._stop - self._start - sizeof(Header), size_bytes)
        cdef Status status
        if self._delivered_bytes < buffered_bytes:
            copy(target, self._received + self._start + sizeof(Header), buffered_bytes, False)
            self._delivered_bytes = buffered_bytes
        while self._delivered_bytes < size_bytes:
            status = self._read(
                target + self._delivered_bytes, size_bytes - self._delivered_bytes, &self._delivered_bytes
            )
            if status != READY:
                return status
        return self.release()

    cdef Status release(self) noexcept nogil:
        self._is_peeked = False
        self._start += sizeof(Header) + self.header.payload_bytes
        if self._start >= self._stop:  # Beyond it if the rest of the payload went straight to its target.
            self._start = self._stop = FIRST_BYTE
        return READY

    cdef short arm(self, uint32_t wants) noexcept nogil:
        cdef bint needs_room = self.is_backlogged and not self.send_failure
        return (POLLIN if wants & WANTS_CELLS and not self.has_ended else 0) | (POLLOUT if needs_room else 0)

    def poison(self):
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._is_poisoned = True

    def finish(self):
        if load(&self._unsent_count) and not self._is_poisoned:  # The lane's own thread is seeing to them.
            return False
        try:
            self._connection.shutdown(socket.SHUT_WR)  # Our FIN hurries the peer's delayed acknowledgement.
        except OSError:
            return True
        return self._is_all_acknowledged()

    def has_lost_frames(self):
        return bool(self.send_failure != NULL or load(&self._unsent_count) or not self._is_all_acknowledged())

    def cut_reason(self):
        if self.last_failure and self.last_failure != CONNECTION_CLOSED:
            return self.last_failure.decode()
        # A reset is reported only once, perhaps to a write. After the peer's own close, a write meets a broken pipe.
        if self.send_failure and self.send_failure.decode() != os.strerror(EPIPE):
            return self.send_failure.decode()
        return "its connection was closed in the middle of a frame" if self._stop > self._start else ""

    def _is_all_acknowledged(self):
        """The kernel's count outlasts a reset. Our FIN counts as one byte."""
        return struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))[0] <= 1

    def close(self):
        self.descriptor = -1
        self._connection.close()

    cdef Status _write(self, const Header* header, const char* payload, size_t* sent_bytes) noexcept nogil:
        """Writes as much as the socket takes of a frame, from `sent_bytes` on. READY when that is all of it."""
        cdef char joined[HEADER_BYTES + JOINED_SEND_BYTES_MAX]
        cdef size_t header_sent_bytes = min(sent_bytes[0], sizeof(Header))
        cdef size_t payload_sent_bytes = sent_bytes[0] - header_sent_bytes
        cdef iovec pieces[2]
        cdef msghdr message
        cdef ssize_t count_bytes
        if not sent_bytes[0] and header.payload_bytes <= JOINED_SEND_BYTES_MAX:
            memcpy(joined, header, sizeof(Header))
            copy(joined + sizeof(Header), payload, header.payload_bytes, False)
            count_bytes = socket_send(
                self.descriptor, joined, sizeof(Header) + header.payload_bytes, MSG_DONTWAIT | MSG_NOSIGNAL
            )
        else:
            pieces[0].iov_base = <char*>header + header_sent_bytes
            pieces[0].iov_len = sizeof(Header) - header_sent_bytes
            pieces[1].iov_base = <void*>(<size_t>payload + payload_sent_bytes)
            pieces[1].iov_len = header.payload_bytes - payload_sent_bytes
            memset(&message, 0, sizeof(message))
            message.msg_iov, message.msg_iovlen = pieces, 2
            count_bytes = sendmsg(self.descriptor, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
        if count_bytes < 0:
            return PENDING if errno == EAGAIN or errno == EINTR else self.fail_sending(strerror(errno))
        sent_bytes[0] += count_bytes
        return READY if sent_bytes[0] == sizeof(Header) + header.payload_bytes else PENDING

    cdef Status _buffer(self, size_t needed_bytes, size_t wanted_bytes) noexcept nogil:
        """READY once `needed_bytes` from `_start` on have come. It reads no further than `wanted_bytes`."""
        cdef Status status = READY
        if self._stop - self._start >= needed_bytes:
            return READY
        if self._start + wanted_bytes > self._capacity_bytes:
            memmove(self._received + FIRST_BYTE, self._received + self._start, self._stop - self._start)
            self._start, self._stop = FIRST_BYTE, FIRST_BYTE + self._stop - self._start
        while status == READY and self._stop - self._start < needed_bytes:
            status = self._read(self._received + self._stop, self._start + wanted_bytes - self._stop, &self._stop)
        return status

    cdef Status _read(self, char* into, size_t size_bytes, size_t* count_bytes) noexcept nogil:
        """Adds what it has read to `count_bytes`. READY if that is anything."""
        cdef ssize_t read_bytes = recv(self.descriptor, into, size_bytes, MSG_DONTWAIT)
        if read_bytes > 0:
            count_bytes[0] += read_bytes
            return READY
        if read_bytes < 0 and (errno == EAGAIN or errno == EINTR):
            return PENDING
        self.has_ended = True
        return self.fail(strerror(errno)) if read_bytes else self.fail(CONNECTION_CLOSED)
