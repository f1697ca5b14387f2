"""Finds OpenSSL at run time, and sets it up for tcp links.

Python's `ssl` module needs the GIL for each record of 16 KiB, so links call OpenSSL directly. They use the copy that
`ssl` has loaded. Building then needs no headers, the wheel has no OpenSSL, and the system's updates apply.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.unistd cimport getpid

import _ssl
import ctypes
from contextlib import suppress

from hcomm_proto.errors import NotSupportedError

cdef enum:
    SSL_CTRL_MODE = 33
    SSL_CTRL_SET_SESS_CACHE_MODE = 44
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123
    SSL_FILETYPE_PEM = 1
    SSL_MODE_AUTO_RETRY = 4
    SSL_SESS_CACHE_OFF = 0
    SSL_VERIFY_PEER = 1
    SSL_VERIFY_FAIL_IF_NO_PEER_CERT = 2
    TLS1_3_VERSION = 0x0304
    X509_V_FLAG_PARTIAL_CHAIN = 0x80000

# The first is the fastest on a CPU that has instructions for AES.
cdef const char* CIPHERS = "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
# Where to look, in order. None is the program itself. The system's copy is for a Python that hides its own.
LIBRARIES = (getattr(_ssl, "__file__", None), "libssl.so.3", "libssl.so.1.1")

cdef OpenSsl functions
cdef bint is_loaded = False


cdef class TlsContext:
    """The certificates and rules for both ends of a connection. It makes the same checks as the control port does."""

    def __init__(self, tls, uint64_t records_per_key=1 << 23):
        """Raises NotSupportedError if there is no OpenSSL that will do. RFC 8446 allows a key 2**24.5 records."""
        cdef bytes ca, certificate, key
        _load()
        self.tls, self.openssl, self.records_per_key, self._pid = tls, &functions, records_per_key, getpid()
        self.handle = functions.SSL_CTX_new(functions.TLS_method())
        _check(self, self.handle != NULL)
        functions.SSL_CTX_set_verify(self.handle, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL)
        functions.SSL_CTX_ctrl(self.handle, SSL_CTRL_MODE, SSL_MODE_AUTO_RETRY, NULL)
        # No session is resumed, so each connection checks the certificates anew.
        functions.SSL_CTX_ctrl(self.handle, SSL_CTRL_SET_SESS_CACHE_MODE, SSL_SESS_CACHE_OFF, NULL)
        with tls.as_files() as paths:
            ca, certificate, key = [path.encode() for path in paths]
            _check(
                self,
                functions.SSL_CTX_set_num_tickets(self.handle, 0)
                and functions.SSL_CTX_ctrl(self.handle, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL)
                and functions.SSL_CTX_set_ciphersuites(self.handle, CIPHERS)
                and functions.X509_VERIFY_PARAM_set_flags(
                    functions.SSL_CTX_get0_param(self.handle), X509_V_FLAG_PARTIAL_CHAIN
                )
                and functions.SSL_CTX_load_verify_locations(self.handle, ca, NULL)
                and functions.SSL_CTX_use_certificate_chain_file(self.handle, certificate)
                and functions.SSL_CTX_use_PrivateKey_file(self.handle, key, SSL_FILETYPE_PEM),
            )

    def __dealloc__(self):
        if self.handle and not self.is_inherited():
            functions.SSL_CTX_free(self.handle)

    cdef bint is_inherited(self) noexcept nogil:
        """Whether this is a forked child. It must free nothing, since another thread may have been using it."""
        return self._pid != getpid()

    cdef const char* take_error(self) noexcept nogil:
        """Why a call has failed, as a static string. It empties the thread's errors, which `ssl` reads too."""
        cdef const char* reason = functions.ERR_reason_error_string(functions.ERR_peek_last_error())
        functions.ERR_clear_error()
        return reason if reason else <const char*>"its TLS session ended"


cdef int _check(TlsContext context, bint has_worked) except -1:
    if not has_worked:
        raise NotSupportedError(f"OpenSSL cannot set up TLS 1.3 with these files: {context.take_error().decode()}")
    return 0


def find_library():
    """Returns the first of LIBRARIES that has OpenSSL. Raises NotSupportedError."""
    for name in LIBRARIES:
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(name), "SSL_new"):
                return library
    raise NotSupportedError(
        "TLS on a tcp link needs OpenSSL as a shared library, but this Python has it built in and the system has no "
        "libssl.so.3; install that"
    )


cdef int _bind(library, str name, void* function) except -1:
    if not hasattr(library, name):
        raise NotSupportedError(f"TLS on a tcp link needs OpenSSL 1.1.1 or later, but the one here lacks {name}")
    cdef uintptr_t address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    memcpy(function, &address, sizeof(address))
    return 0


cdef int _load() except -1:
    global is_loaded
    if is_loaded:
        return 0
    library = find_library()
    _bind(library, "BIO_clear_flags", &functions.BIO_clear_flags)
    _bind(library, "BIO_get_data", &functions.BIO_get_data)
    _bind(library, "BIO_meth_new", &functions.BIO_meth_new)
    _bind(library, "BIO_meth_set_ctrl", &functions.BIO_meth_set_ctrl)
    _bind(library, "BIO_meth_set_read", &functions.BIO_meth_set_read)
    _bind(library, "BIO_meth_set_write", &functions.BIO_meth_set_write)
    _bind(library, "BIO_new", &functions.BIO_new)
    _bind(library, "BIO_set_data", &functions.BIO_set_data)
    _bind(library, "BIO_set_flags", &functions.BIO_set_flags)
    _bind(library, "BIO_set_init", &functions.BIO_set_init)
    _bind(library, "ERR_clear_error", &functions.ERR_clear_error)
    _bind(library, "ERR_peek_last_error", &functions.ERR_peek_last_error)
    _bind(library, "ERR_reason_error_string", &functions.ERR_reason_error_string)
    _bind(library, "SSL_CTX_ctrl", &functions.SSL_CTX_ctrl)
    _bind(library, "SSL_CTX_free", &functions.SSL_CTX_free)
    _bind(library, "SSL_CTX_get0_param", &functions.SSL_CTX_get0_param)
    _bind(library, "SSL_CTX_load_verify_locations", &functions.SSL_CTX_load_verify_locations)
    _bind(library, "SSL_CTX_new", &functions.SSL_CTX_new)
    _bind(library, "SSL_CTX_set_ciphersuites", &functions.SSL_CTX_set_ciphersuites)
    _bind(library, "SSL_CTX_set_num_tickets", &functions.SSL_CTX_set_num_tickets)
    _bind(library, "SSL_CTX_set_verify", &functions.SSL_CTX_set_verify)
    _bind(library, "SSL_CTX_use_PrivateKey_file", &functions.SSL_CTX_use_PrivateKey_file)
    _bind(library, "SSL_CTX_use_certificate_chain_file", &functions.SSL_CTX_use_certificate_chain_file)
    _bind(library, "SSL_do_handshake", &functions.SSL_do_handshake)
    _bind(library, "SSL_free", &functions.SSL_free)
    _bind(library, "SSL_get_verify_result", &functions.SSL_get_verify_result)
    _bind(library, "SSL_key_update", &functions.SSL_key_update)
    _bind(library, "SSL_new", &functions.SSL_new)
    _bind(library, "SSL_pending", &functions.SSL_pending)
    _bind(library, "SSL_read_ex", &functions.SSL_read_ex)
    _bind(library, "SSL_set1_host", &functions.SSL_set1_host)
    _bind(library, "SSL_set_accept_state", &functions.SSL_set_accept_state)
    _bind(library, "SSL_set_bio", &functions.SSL_set_bio)
    _bind(library, "SSL_set_connect_state", &functions.SSL_set_connect_state)
    _bind(library, "SSL_write_ex", &functions.SSL_write_ex)
    _bind(library, "TLS_method", &functions.TLS_method)
    _bind(library, "X509_VERIFY_PARAM_set_flags", &functions.X509_VERIFY_PARAM_set_flags)
    _bind(library, "X509_verify_cert_error_string", &functions.X509_verify_cert_error_string)
    is_loaded = True
    return 0
