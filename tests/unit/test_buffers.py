"""Buffers that are made in every epoch give their memory back."""

import psutil

from hcomm_proto.collective.buffers import private_buffer

SIZE_BYTES = 8 << 20


def test_a_freed_buffer_leaves_the_process_even_after_others_of_its_size():
    process = psutil.Process()
    for _ in range(3):  # malloc gives back only the first.
        buffer = private_buffer(SIZE_BYTES)
        buffer[:] = 1
        held_bytes = process.memory_info().rss
        del buffer
        assert held_bytes - process.memory_info().rss > SIZE_BYTES // 2
