"""A rank that runs every check of the modules beside it, and then makes calls as its process ends."""

import atexit
import os
import threading
import time
import traceback


@atexit.register  # Before hcomm registers anything, so this runs after that.
def in_an_exit_handler():
    dist.all_reduce(blocking := data(3), group=HCOMM)
    dist.all_reduce(queued := data(3), group=HCOMM, async_op=True).get_future().wait()
    same([blocking, queued], [total(3)] * 2)
    # This one ends only while the interpreter exits.
    QUEUE.submit(lambda _: time.sleep(1))
    dist.all_reduce(data(3), group=HCOMM, async_op=True).get_future().then(lambda _: None)
    print("all is well")


import groups  # noqa: E402
import memory  # noqa: E402
import results  # noqa: E402
import torch.distributed as dist  # noqa: E402
from comparing import HCOMM, QUEUE, data, same, total  # noqa: E402


def after_the_main_thread():
    threading.main_thread().join()
    groups.callbacks()


for check in (*results.CHECKS, *memory.CHECKS, *groups.CHECKS):
    try:
        check()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # The exit handler would wait for the other ranks.
threading.Thread(target=after_the_main_thread).start()
