"""Reading other threads' stacks must never harm the process."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from hcomm_proto.threads import describe_threads


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.0001)


def read_stacks_of_threads_that_end():
    """Each collection lets other threads run, as a finalizer that closes a socket does."""
    stop, thresholds = threading.Event(), gc.get_threshold()

    def start_threads():
        while not stop.is_set():
            (thread := threading.Thread(target=descend, args=(200,))).start()
            thread.join()

    gc.set_threshold(20)
    gc.callbacks.append(lambda *_: time.sleep(0.0001))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start_threads)
        seen_count = 0
        while seen_count < 30:
            seen_count += any(stack.omitted_count > 100 for stack in describe_threads([], with_stacks=True).stacks)
        stop.set()
    gc.callbacks.pop()
    gc.set_threshold(*thresholds)
    return gc.isenabled()


def test_a_collection_cannot_free_a_frame_that_is_being_read(cluster):
    assert cluster.call(read_stacks_of_threads_that_end)
