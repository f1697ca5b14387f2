from libc.stdint cimport uint64_t

ctypedef int (*BioWrite)(void* bio, const char* data, int size_bytes) noexcept nogil
ctypedef int (*BioRead)(void* bio, char* into, int size_bytes) noexcept nogil
ctypedef long (*BioControl)(void* bio, int command, long number, void* pointer) noexcept nogil


# The functions that hcomm calls. They are the same in every OpenSSL from 1.1.1 on, and all their objects are opaque.
cdef struct OpenSsl:
    void (*BIO_clear_flags)(void* bio, int flags) noexcept nogil
    void* (*BIO_get_data)(void* bio) noexcept nogil
    void* (*BIO_meth_new)(int kind, const char* name) noexcept nogil
    int (*BIO_meth_set_ctrl)(void* method, BioControl control) noexcept nogil
    int (*BIO_meth_set_read)(void* method, BioRead read) noexcept nogil
    int (*BIO_meth_set_write)(void* method, BioWrite write) noexcept nogil
    void* (*BIO_new)(void* method) noexcept nogil
    void (*BIO_set_data)(void* bio, void* data) noexcept nogil
    void (*BIO_set_flags)(void* bio, int flags) noexcept nogil
    void (*BIO_set_init)(void* bio, int is_ready) noexcept nogil
    void (*ERR_clear_error)() noexcept nogil
    unsigned long (*ERR_peek_last_error)() noexcept nogil
    const char* (*ERR_reason_error_string)(unsigned long error) noexcept nogil
    long (*SSL_CTX_ctrl)(void* context, int command, long number, void* pointer) noexcept nogil
    void (*SSL_CTX_free)(void* context) noexcept nogil
    void* (*SSL_CTX_get0_param)(void* context) noexcept nogil
    int (*SSL_CTX_load_verify_locations)(void* context, const char* path, const char* directory) noexcept nogil
    void* (*SSL_CTX_new)(void* method) noexcept nogil
    int (*SSL_CTX_set_ciphersuites)(void* context, const char* names) noexcept nogil
    int (*SSL_CTX_set_num_tickets)(void* context, size_t count) noexcept nogil
    void (*SSL_CTX_set_verify)(void* context, int mode, void* callback) noexcept nogil
    int (*SSL_CTX_use_PrivateKey_file)(void* context, const char* path, int encoding) noexcept nogil
    int (*SSL_CTX_use_certificate_chain_file)(void* context, const char* path) noexcept nogil
    int (*SSL_do_handshake)(void* session) noexcept nogil
    void (*SSL_free)(void* session) noexcept nogil
    long (*SSL_get_verify_result)(void* session) noexcept nogil
    int (*SSL_key_update)(void* session, int asks_peer) noexcept nogil
    void* (*SSL_new)(void* context) noexcept nogil
    int (*SSL_pending)(void* session) noexcept nogil
    int (*SSL_read_ex)(void* session, void* into, size_t size_bytes, size_t* count_bytes) noexcept nogil
    int (*SSL_set1_host)(void* session, const char* name) noexcept nogil
    void (*SSL_set_accept_state)(void* session) noexcept nogil
    void (*SSL_set_bio)(void* session, void* source, void* sink) noexcept nogil
    void (*SSL_set_connect_state)(void* session) noexcept nogil
    int (*SSL_write_ex)(void* session, const void* data, size_t size_bytes, size_t* count_bytes) noexcept nogil
    void* (*TLS_method)() noexcept nogil
    int (*X509_VERIFY_PARAM_set_flags)(void* parameters, unsigned long flags) noexcept nogil
    const char* (*X509_verify_cert_error_string)(long code) noexcept nogil


cdef class TlsContext:
    cdef readonly object tls
    cdef const OpenSsl* openssl
    cdef void* handle
    cdef uint64_t records_per_key
    cdef int _pid

    cdef bint is_inherited(self) noexcept nogil
    cdef const char* take_error(self) noexcept nogil
