cdef extern from "hcomm_proto/ipc/copy.h" nogil:
    void copy "hc_copy"(char* target, const char* source, size_t size_bytes, bint streams)
    void prefetch "hc_prefetch"(const char* source, size_t size_bytes)


cdef enum:
    # An output this large will not stay in cache, so fetching its lines only to overwrite them is a waste.
    STREAMED_OUTPUT_BYTES_MIN = 8 << 20
