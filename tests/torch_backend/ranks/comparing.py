"""What the checks of calls.py share. Importing it makes two groups of the same ranks: Gloo's and hcomm's."""

import datetime
import threading
import warnings

import torch
import torch.distributed as dist

import hcomm.torch
from hcomm._communicator import state_of

warnings.simplefilter("ignore", FutureWarning)  # The coalesced forms are deprecated.
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
GLOO, HCOMM = dist.group.WORLD, dist.new_group(backend="hcomm", timeout=datetime.timedelta(seconds=60))
QUEUE = state_of(hcomm.torch.communicator(HCOMM)).queue
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"


def data(*shape, dtype=torch.float32, rank=RANK, salt=0):
    """Small whole numbers, so that no order of reduction rounds."""
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(100 * salt + rank)).to(dtype)


def each_rank(make):
    return [make(rank) for rank in range(SIZE)]


def total(*shape, **keywords):
    return sum(each_rank(lambda rank: data(*shape, rank=rank, **keywords)))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compare(function, make_arguments, *, only_on=None, **keywords):
    """Blocking, and then through a Work and its future."""
    function(*(expected := make_arguments()), group=GLOO, **keywords)
    function(*(blocking := make_arguments()), group=HCOMM, **keywords)
    work = function(*(queued := make_arguments()), group=HCOMM, async_op=True, **keywords)
    if isinstance(work, dist.Work):
        work.get_future().wait()
        assert work.is_completed()
    work.wait()
    if only_on in (None, RANK):
        same(blocking, expected)
        same(queued, expected)


def raises(error_type, words, function, *args, **keywords):
    try:
        function(*args, **keywords)
    except error_type as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"{error_type.__name__} was not raised")


def held_back(queue_calls):
    """What `queue_calls` queues cannot start until it has returned on every rank."""
    gate = threading.Event()
    QUEUE.submit(lambda _: gate.wait(60))
    queued = queue_calls()
    dist.barrier()
    gate.set()
    return queued
