"""A stream of bytes on a non-blocking socket. The tcp link uses one, and tls.pyx encrypts it."""

from libc.errno cimport EAGAIN, EINTR, errno
from libc.string cimport memset, strerror

from hcomm_proto.ipc.system cimport MSG_DONTWAIT, MSG_NOSIGNAL, msghdr, recv, send, sendmsg
from hcomm_service.links.link cimport CLOSED, PENDING, READY


cdef class Connection:
    """A connected socket, for one thread at a time. No method blocks.

    Each gives READY if it has moved any bytes, PENDING if it must wait for the socket, or CLOSED.
    """

    def __init__(self, socket):
        self.socket, self.descriptor = socket, socket.fileno()

    cdef Status write(self, const iovec* pieces, int piece_count, size_t* count_bytes) noexcept nogil:
        """Takes as much of the pieces as it can, and adds that to `count_bytes`."""
        cdef msghdr message
        cdef ssize_t sent_bytes
        if piece_count == 1:
            sent_bytes = send(self.descriptor, pieces.iov_base, pieces.iov_len, MSG_DONTWAIT | MSG_NOSIGNAL)
        else:
            memset(&message, 0, sizeof(message))
            message.msg_iov, message.msg_iovlen = <iovec*>pieces, piece_count
            sent_bytes = sendmsg(self.descriptor, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
        if sent_bytes >= 0:
            count_bytes[0] += sent_bytes
            return READY
        if errno == EAGAIN or errno == EINTR:
            return PENDING
        self.failure = strerror(errno)
        return CLOSED

    cdef Status drain(self) noexcept nogil:
        """READY once the socket has all that `write` has taken."""
        return READY

    cdef Status read(self, char* into, size_t size_bytes, size_t* count_bytes) noexcept nogil:
        """Reads up to `size_bytes`, and adds that to `count_bytes`. After PENDING, only the socket can bring more."""
        cdef ssize_t read_bytes = recv(self.descriptor, into, size_bytes, MSG_DONTWAIT)
        if read_bytes > 0:
            count_bytes[0] += read_bytes
            return READY
        if read_bytes < 0 and (errno == EAGAIN or errno == EINTR):
            return PENDING
        self.failure = <const char*>strerror(errno) if read_bytes else <const char*>"its connection was closed"
        return CLOSED

    def send_message(self, bytes message not None):
        """Sends a message of a handshake, which is too short to fill a new socket. Raises ConnectionResetError."""
        cdef iovec piece = iovec(<char*>message, len(message))
        cdef size_t count_bytes = 0
        if not self._is_ready(self.write(&piece, 1, &count_bytes)) or count_bytes < piece.iov_len or self.has_unsent:
            raise ConnectionResetError("it takes no data")

    def try_receive(self, size_t size_bytes):
        """Returns up to `size_bytes`, or None if nothing has come. Raises ConnectionResetError."""
        cdef bytearray message = bytearray(size_bytes)
        cdef size_t count_bytes = 0
        return bytes(message[:count_bytes]) if self._is_ready(self.read(message, size_bytes, &count_bytes)) else None

    def close(self):
        """No thread may be using it."""
        self.descriptor = -1
        self.socket.close()

    cdef bint _is_ready(self, Status status) except -1:
        if status == CLOSED:
            raise ConnectionResetError(self.failure.decode())
        return status == READY
