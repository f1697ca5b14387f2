"""A connection that is encrypted with TLS 1.3, by OpenSSL and without the GIL.

OpenSSL would make a system call or two for each record of 16 KiB. So it is given a BIO, its word for a source and sink
of bytes, that works on two buffers here. Each system call then moves a batch of records. OpenSSL's own read-ahead is no
substitute, because it moves all that is left in its buffer after each record.

The buffers exist only once the handshake is over, so a caller without a certificate gets none.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport malloc
from libc.string cimport memcpy
from posix.uio cimport iovec

from hcomm_proto.ipc.system cimport POLLIN, POLLOUT
from hcomm_service.links.connection cimport Connection
from hcomm_service.links.link cimport CLOSED, PENDING, READY, Status
from hcomm_service.links.openssl cimport OpenSsl, TlsContext
from hcomm_service.links.pages cimport free_with_pages

from hcomm_proto.errors import AuthError
from hcomm_proto.net import certificates

cdef enum:
    BIO_CTRL_FLUSH = 11
    BIO_FLAGS_READ = 1
    BIO_FLAGS_WRITE = 2
    BIO_FLAGS_SHOULD_RETRY = 8
    BIO_TYPE_SOURCE_SINK = 0x400
    SSL_KEY_UPDATE_NOT_REQUESTED = 0

cdef enum:
    RECORD_BYTES = 16 << 10
    # What encryption adds to a record, and a key update before it, with room to spare.
    OVERHEAD_BYTES_MAX = 1024
    # A batch stays in the core's own cache, and the peer decrypts one while the next is encrypted. It has room
    # for a short record more, since a frame is often a power of two and a header.
    BATCH_BYTES = 8 * RECORD_BYTES + 4 * OVERHEAD_BYTES_MAX


cdef struct Buffers:
    char outgoing[BATCH_BYTES]
    char incoming[BATCH_BYTES]
    # Where the pieces of one record are joined.
    char joined[RECORD_BYTES]


# Both are set once, by the first connection.
cdef const OpenSsl* openssl = NULL
cdef void* bio_method = NULL


@cython.final
@cython.no_gc_clear
cdef class TlsConnection(Connection):
    """Call `try_handshake` until it is done, before anything else.

    It sends no closing alert. The link has its own record for the end, and takes any other end as a failure. Its memory
    is freed with the object and not by `close`, so that no mistake in the order of closing can cause a crash.
    """

    cdef TlsContext _context
    cdef void* _session
    cdef Buffers* _buffers
    # The parts of the buffers that the socket, and OpenSSL, have yet to take.
    cdef size_t _outgoing_start, _outgoing_stop, _incoming_start, _incoming_stop
    # The poll event that OpenSSL cannot go on without, or 0. A call that fails with none has failed for good.
    cdef short _awaited
    # Why OpenSSL has failed for good. It must not be called again.
    cdef const char* _tls_failure
    cdef uint64_t _records_with_key

    def __init__(self, socket, TlsContext context not None, *, bint is_dialler):
        Connection.__init__(self, socket)
        if not context.handle or self._session:
            raise ValueError("a connection is set up once, from a context that has been")
        _prepare_bio_method(context.openssl)
        self._context, self._session = context, openssl.SSL_new(context.handle)
        cdef bytes name = certificates.CERTIFIED_NAME.encode()
        cdef bint is_made = self._session != NULL and (not is_dialler or openssl.SSL_set1_host(self._session, name))
        cdef void* bio = openssl.BIO_new(bio_method) if is_made else NULL
        if not bio:
            self._tls_failure = context.take_error()
            raise MemoryError
        openssl.BIO_set_data(bio, <void*>self)
        openssl.BIO_set_init(bio, True)
        openssl.SSL_set_bio(self._session, bio, bio)
        if is_dialler:
            openssl.SSL_set_connect_state(self._session)
        else:
            openssl.SSL_set_accept_state(self._session)

    def __dealloc__(self):
        if self._session and not self._context.is_inherited():
            openssl.SSL_free(self._session)
        free_with_pages(self._buffers, sizeof(Buffers))

    def try_handshake(self):
        """Returns the poll event to wait for before calling again, or 0 when it is done.

        Like the other methods, it raises AuthError if either end has refused the other's certificate, and otherwise
        ConnectionResetError. In TLS 1.3 a dialler learns that it was refused only when it next reads.
        """
        if self._session and not self._buffers and not self._tls_failure:
            self._awaited = 0
            if openssl.SSL_do_handshake(self._session) == 1:
                self._buffers, self._awaited = <Buffers*>malloc(sizeof(Buffers)), POLLIN
                if not self._buffers:
                    raise MemoryError
            elif self._awaited:
                return self._awaited
            else:
                self._fail()
        self._is_ready(self._state())
        return 0

    cdef Status write(self, const iovec* pieces, int piece_count, size_t* count_bytes) noexcept nogil:
        cdef size_t total_bytes = 0, taken_bytes = 0, record_bytes
        cdef int index
        cdef Status status = self.drain()
        for index in range(piece_count):
            total_bytes += pieces[index].iov_len
        while status == READY and taken_bytes < total_bytes:
            while taken_bytes < total_bytes:
                record_bytes = min(total_bytes - taken_bytes, <size_t>RECORD_BYTES)
                if self._outgoing_stop + record_bytes + OVERHEAD_BYTES_MAX > <size_t>BATCH_BYTES:
                    break
                if not self._encrypt(pieces, &taken_bytes, record_bytes):
                    return self._fail()
            status = self.drain()
        if status == CLOSED or not taken_bytes:
            return status
        count_bytes[0] += taken_bytes
        return READY

    cdef Status drain(self) noexcept nogil:
        cdef iovec piece
        cdef Status status = self._state()
        if status == READY and self._outgoing_stop:
            piece = iovec(&self._buffers.outgoing[self._outgoing_start], self._outgoing_stop - self._outgoing_start)
            status = Connection.write(self, &piece, 1, &self._outgoing_start)
            self.has_unsent = self._outgoing_start < self._outgoing_stop
            if not self.has_unsent:
                self._outgoing_start = self._outgoing_stop = 0
        return PENDING if status == READY and self.has_unsent else status

    cdef Status read(self, char* into, size_t size_bytes, size_t* count_bytes) noexcept nogil:
        cdef size_t filled_bytes = 0, record_bytes = 0
        cdef bint is_socket_empty = False
        cdef Status status = self._state()
        while status == READY and filled_bytes < size_bytes:
            if self._awaited and is_socket_empty:
                status = PENDING
            elif self._awaited:
                self._incoming_start = self._incoming_stop = 0
                status = Connection.read(self, self._buffers.incoming, BATCH_BYTES, &self._incoming_stop)
                is_socket_empty = self._incoming_stop < <size_t>BATCH_BYTES
                self._awaited = 0 if status == READY else POLLIN
            elif openssl.SSL_read_ex(self._session, into + filled_bytes, size_bytes - filled_bytes, &record_bytes):
                filled_bytes += record_bytes
                if self._incoming_start == self._incoming_stop and not openssl.SSL_pending(self._session):
                    self._awaited = POLLIN
            elif not self._awaited:
                status = self._fail()
        count_bytes[0] += filled_bytes
        return READY if filled_bytes else status  # The next call finds a failure again.

    cdef bint _is_ready(self, Status status) except -1:
        cdef long verdict
        if status == CLOSED and self._tls_failure and self._session:
            if verdict := openssl.SSL_get_verify_result(self._session):
                raise AuthError(certificates.explain_refusing(openssl.X509_verify_cert_error_string(verdict).decode()))
            if certificates.is_refusal(alert := self._tls_failure.decode()):
                raise AuthError(certificates.explain_being_refused(self._context.tls.own_fault() or alert))
        return Connection._is_ready(self, status)

    cdef Status _state(self) noexcept nogil:
        """READY if records can be sent and received."""
        if self._buffers and not self._tls_failure:
            return READY
        self.failure = self._tls_failure if self._tls_failure else <const char*>"its TLS handshake is not over"
        return CLOSED

    cdef Status _fail(self) noexcept nogil:
        self._tls_failure = self._context.take_error()
        if not self._buffers and self.failure and not openssl.SSL_get_verify_result(self._session):
            self._tls_failure = self.failure  # The socket has failed, in the handshake.
        return self._state()

    cdef bint _encrypt(self, const iovec* pieces, size_t* offset_bytes, size_t size_bytes) noexcept nogil:
        """Adds one record to the batch, with `size_bytes` of the pieces from `offset_bytes` on, and advances that."""
        cdef size_t skipped_bytes = offset_bytes[0], joined_bytes = 0, part_bytes = 0
        while skipped_bytes >= pieces.iov_len:
            skipped_bytes -= pieces.iov_len
            pieces += 1
        cdef const char* plain = <const char*>pieces.iov_base + skipped_bytes
        if pieces.iov_len - skipped_bytes < size_bytes:  # A copy costs less than a record for the header alone.
            plain = self._buffers.joined
            while joined_bytes < size_bytes:
                part_bytes = min(pieces.iov_len - skipped_bytes, size_bytes - joined_bytes)
                memcpy(&self._buffers.joined[joined_bytes], <const char*>pieces.iov_base + skipped_bytes, part_bytes)
                joined_bytes, skipped_bytes = joined_bytes + part_bytes, 0
                pieces += 1
        if self._records_with_key >= self._context.records_per_key:
            self._records_with_key = 0
            if not openssl.SSL_key_update(self._session, SSL_KEY_UPDATE_NOT_REQUESTED):
                return False
        self._records_with_key += 1
        if not openssl.SSL_write_ex(self._session, plain, size_bytes, &part_bytes):
            return False
        offset_bytes[0] += part_bytes
        return True

    # OpenSSL calls these two. In the handshake they use the socket, and afterwards the buffers.

    cdef int _take_encrypted(self, void* bio, const char* data, size_t size_bytes) noexcept nogil:
        cdef iovec piece = iovec(<char*>data, size_bytes)
        cdef size_t count_bytes = 0
        if not self._buffers:
            if Connection.write(self, &piece, 1, &count_bytes) == PENDING:
                self._ask_to_retry(bio, POLLOUT)
        elif size_bytes <= BATCH_BYTES - self._outgoing_stop:
            memcpy(&self._buffers.outgoing[self._outgoing_stop], data, size_bytes)
            self._outgoing_stop, count_bytes = self._outgoing_stop + size_bytes, size_bytes
        return <int>count_bytes if count_bytes else -1

    cdef int _give_encrypted(self, void* bio, char* into, size_t size_bytes) noexcept nogil:
        cdef size_t count_bytes = 0
        if not self._buffers:
            if Connection.read(self, into, size_bytes, &count_bytes) == PENDING:
                self._ask_to_retry(bio, POLLIN)
        elif self._incoming_start < self._incoming_stop:
            count_bytes = min(size_bytes, self._incoming_stop - self._incoming_start)
            memcpy(into, &self._buffers.incoming[self._incoming_start], count_bytes)
            self._incoming_start += count_bytes
        else:
            self._ask_to_retry(bio, POLLIN)
        return <int>count_bytes if count_bytes else -1

    cdef void _ask_to_retry(self, void* bio, short event) noexcept nogil:
        self._awaited = event
        openssl.BIO_set_flags(bio, BIO_FLAGS_SHOULD_RETRY | (BIO_FLAGS_READ if event == POLLIN else BIO_FLAGS_WRITE))


cdef void* _enter_bio(void* bio) noexcept nogil:
    """Forgets why the BIO's last call failed, and gives its connection."""
    openssl.BIO_clear_flags(bio, BIO_FLAGS_SHOULD_RETRY | BIO_FLAGS_READ | BIO_FLAGS_WRITE)
    return openssl.BIO_get_data(bio)


cdef int _bio_write(void* bio, const char* data, int size_bytes) noexcept nogil:
    cdef void* connection = _enter_bio(bio)
    return (<TlsConnection>connection)._take_encrypted(bio, data, size_bytes) if size_bytes > 0 else 0


cdef int _bio_read(void* bio, char* into, int size_bytes) noexcept nogil:
    cdef void* connection = _enter_bio(bio)
    return (<TlsConnection>connection)._give_encrypted(bio, into, size_bytes) if size_bytes > 0 else 0


cdef long _bio_control(void* _bio, int command, long _number, void* _pointer) noexcept nogil:
    return command == BIO_CTRL_FLUSH


cdef int _prepare_bio_method(const OpenSsl* functions) except -1:
    global openssl, bio_method
    if not bio_method:
        openssl, bio_method = functions, functions.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "hcomm")
        if not bio_method:
            raise MemoryError
        openssl.BIO_meth_set_write(bio_method, _bio_write)
        openssl.BIO_meth_set_read(bio_method, _bio_read)
        openssl.BIO_meth_set_ctrl(bio_method, _bio_control)
    return 0
