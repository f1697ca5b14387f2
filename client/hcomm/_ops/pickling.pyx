"""Turns the objects of the `_object` calls into bytes, and back. Nothing else in a communicator unpickles."""

cimport cython
cimport numpy as cnp

import copyreg
import pickle
from types import SimpleNamespace

from hcomm_proto.errors import InvalidArgumentError

cnp.import_array()

# Copying a smaller array into the pickle costs less than sending it by itself.
cdef Py_ssize_t APART_BYTES_MIN = 32 << 10
# A pickler's memo never shrinks, and is cleared after each use. So one that has made a longer pickle is not used again.
cdef Py_ssize_t REUSED_BYTES_MAX = 2 << 10
cdef int PROTOCOL = 5
cdef object loads = pickle.loads


class _Pickler(pickle.Pickler):
    """Unlike its base, it can be given a `reducer_override`."""


@cython.final
@cython.internal
cdef class Writer:
    """A pickler and what it writes. Making one takes longer than pickling a small object, so it is used again."""

    cdef object dump, clear_memo
    # A short pickle is written as one piece, which then needs no list.
    cdef bytes last_piece
    cdef list earlier_pieces, apart
    # The `PickleBuffer` of the large array that is being pickled.
    cdef object array_buffer

    def __init__(self):
        pickler = _Pickler(SimpleNamespace(write=self.write), PROTOCOL, buffer_callback=self.is_kept_inside)
        pickler.reducer_override = self.reduce_large_array
        self.dump, self.clear_memo, self.earlier_pieces, self.apart = pickler.dump, pickler.clear_memo, [], []

    def write(self, piece, /):
        if self.last_piece is not None:
            self.earlier_pieces.append(self.last_piece)
        self.last_piece = piece if type(piece) is bytes else pickle.PickleBuffer(piece).raw().tobytes()

    def reduce_large_array(self, obj, /):
        """Reduces it as pickle would, to learn which buffer is its own."""
        if not cnp.PyArray_CheckExact(obj) or cnp.PyArray_NBYTES(obj) < APART_BYTES_MIN:
            return NotImplemented
        if type(obj) in copyreg.dispatch_table:
            return NotImplemented
        reduced = obj.__reduce_ex__(PROTOCOL)
        self.array_buffer = reduced[1][0]
        return reduced

    def is_kept_inside(self, buffer, /):
        """A buffer that is left out arrives as a memoryview and not as bytes. Only an array is known not to care."""
        if buffer is not self.array_buffer:
            return True
        self.apart.append(buffer.raw())
        return False

    cdef close(self):
        """Frees the pickler and all that it holds. Its callbacks refer to this object, which makes a cycle."""
        self.dump = self.clear_memo = None


# It is None while in use, since another thread or the object's own code may pickle meanwhile.
cdef Writer idle_writer = None


cpdef pickled(obj, str name):
    """Returns the pickle. If that leaves out large arrays, it returns a list: the pickle, and the memory of each."""
    global idle_writer
    cdef Writer writer = idle_writer
    idle_writer = None
    if writer is None:
        writer = Writer()
    try:
        writer.dump(obj)
        data = b"".join([*writer.earlier_pieces, writer.last_piece]) if writer.earlier_pieces else writer.last_piece
    except BaseException as error:
        writer.close()
        if not isinstance(error, Exception):
            raise
        raise InvalidArgumentError(f"{name}, a {type(obj).__name__}, cannot be pickled: {error}") from error
    if writer.array_buffer is not None or writer.earlier_pieces or len(<bytes>data) > REUSED_BYTES_MAX:
        writer.close()
        return [data, *writer.apart] if writer.apart else data
    writer.clear_memo()
    writer.last_piece, idle_writer = None, writer
    return data


cpdef unpickled(data, apart, sender):
    """Returns the object again. Its large arrays use the buffers in `apart`, without a copy."""
    try:
        return loads(data) if apart is None else loads(data, buffers=apart)
    except Exception as error:
        raise InvalidArgumentError(
            f"the object from rank {sender} cannot be unpickled here: {error!r:.300}; every rank must be able to "
            "import its classes",
            [sender],
        ) from error
