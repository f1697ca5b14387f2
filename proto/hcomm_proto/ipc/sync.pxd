# sync.h, and letting go of the GIL in the middle of a function.

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint32_t


cdef extern from "hcomm_proto/ipc/sync.h" nogil:
    ctypedef struct Word "hc_word":
        pass

    uint32_t load "hc_load"(const Word* word)
    void store "hc_store"(Word* word, uint32_t value)
    uint32_t exchange "hc_exchange"(Word* word, uint32_t value)
    uint32_t add "hc_add"(Word* word, uint32_t amount)
    bint replace "hc_replace"(Word* word, uint32_t expected, uint32_t value)
    void fence "hc_fence"()
    void pause "hc_pause"()
    int64_t now_ns "hc_now_ns"()
    bint futex_wait "hc_futex_wait"(Word* word, uint32_t value, int64_t limit_ns)
    void futex_wake "hc_futex_wake"(Word* word)
    bint try_lock "hc_try_lock"(Word* lock)
    void lock "hc_lock"(Word* lock)
    void unlock "hc_unlock"(Word* lock)

    const int64_t FOR_EVER_NS "(INT64_MAX / 2)"


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)


# A small call keeps the GIL, since a busy Python thread would not give it back for 5 ms. It lets go only when it turns
# out that it has to wait, which a `with nogil` block cannot say.
cdef struct Gil:
    bint is_held
    PyThreadState* saved


cdef inline void drop_gil(Gil* gil) noexcept nogil:
    if gil.is_held:
        gil.is_held = False
        gil.saved = PyEval_SaveThread()


cdef inline void restore_gil(Gil* gil) noexcept nogil:
    """Takes the GIL back if `drop_gil` released it. Only a caller that started with the GIL may call this."""
    if not gil.is_held:
        PyEval_RestoreThread(gil.saved)
        gil.is_held = True


cdef inline int64_t to_ns(double duration_s) noexcept nogil:
    return <int64_t>(duration_s * 1e9) if duration_s * 1e9 < FOR_EVER_NS else FOR_EVER_NS
