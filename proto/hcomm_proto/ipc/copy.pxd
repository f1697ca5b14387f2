cdef extern from "hcomm_proto/ipc/copy.h" nogil:
    void copy "hc_copy"(char* target, const char* source, size_t size_bytes, bint streams)
    void prefetch "hc_prefetch"(const char* source, size_t size_bytes)
