"""Checks of what surrounds the calls: groups, timeouts, errors, futures and the profiler."""

import datetime
import gc
import os
import pickle
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from comparing import HAS_PYTHON_BACKENDS, HCOMM, RANK, SIZE, data, each_rank, held_back, raises, same, total

import hcomm

SECOND = datetime.timedelta(seconds=1)


def attributes():
    cpu = torch.device("cpu")
    assert (HCOMM.rank(), HCOMM.size(), HCOMM.name(), dist.get_backend(HCOMM)) == (RANK, SIZE, "hcomm", "hcomm")
    assert HCOMM._device_types == [cpu] and HCOMM._get_backend(cpu).name() == "hcomm"
    assert dist.distributed_c10d._resolve_process_group(HCOMM.group_name) is HCOMM
    assert dist.new_group(backend="cpu:gloo").name() == "gloo"  # Having hcomm installed changes nothing for others.


def properties():
    """torch 2.14 crashes on reading one that the backend does not override."""
    backend = HCOMM._get_backend(torch.device("cpu"))
    supported = {name for name in dir(backend) if "supports_" in name and getattr(backend, name) is True}
    assert supported <= {"supports_shrinking"}, supported
    if hasattr(type(backend), "options"):
        raises(RuntimeError, "options", lambda: backend.options)


def sharing_a_group():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = dist.new_group(backend="cpu:hcomm,cuda:gloo")
    if HAS_PYTHON_BACKENDS:
        assert [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")] == ["hcomm", "gloo"]
    else:
        assert "this one has no gloo" in str(caught[0].message)
    dist.all_reduce(blocking := data(3), group=group)
    dist.all_reduce(queued := data(3), group=group, async_op=True).get_future().wait()
    dist.all_gather_object(ranks := [None] * SIZE, RANK, group)
    send = dist.isend(data(2), (RANK + 1) % SIZE, group)
    dist.recv(received := torch.zeros(2), (RANK - 1) % SIZE, group)
    send.wait()
    same([blocking, queued, ranks, received], [total(3), total(3), each_rank(int), data(2, rank=(RANK - 1) % SIZE)])
    dist.destroy_process_group(group)


def torchs_own_checks():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group = dist.new_group(backend="hcomm")
    if HAS_PYTHON_BACKENDS:
        raises(hcomm.NotSupportedError, "DETAIL", dist.new_group, backend="cpu:hcomm,cuda:gloo")
        raises(RuntimeError, "NaN", dist.all_reduce, torch.tensor([torch.nan]), group=group)
    dist.set_debug_level(dist.DebugLevel.OFF)
    send = dist.isend(data(2), (RANK + 1) % SIZE, group)
    assert dist.recv(torch.zeros(2), group=group) == (RANK - 1) % SIZE and send.wait() and send.is_completed()
    dist.all_reduce(summed := data(3), group=group)
    same(summed, total(3))


def callbacks():
    def chain():
        """Forty callbacks wait at once, as PowerSGD's do in a model of many buckets."""
        *firsts, last = (dist.all_reduce(torch.ones(1), group=HCOMM, async_op=True).get_future() for _ in range(41))
        return [first.then(lambda _: last.wait()[0].item()) for first in firsts]

    assert torch.futures.wait_all(held_back(chain)) == [SIZE] * 40


def errors():
    group = dist.new_group(backend="hcomm")
    tensor = data(4, dtype=torch.int32 if RANK == 1 else torch.float32)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    raises(RuntimeError, "rank 1: all_reduce(int32", work.get_future().wait)
    assert work.is_completed() and work.exception().ranks == (1,)
    calls = [(work.wait,), (dist.all_reduce, tensor, dist.ReduceOp.SUM, group), (dist.recv, tensor, None, group)]
    for call in calls:
        error = pickle.loads(pickle.dumps(raises(RuntimeError, "rank 1: all_reduce(int32", *call)))
        assert isinstance(error, hcomm.MismatchError) and isinstance(error, dist.DistError) and error.ranks == (1,)


def timeouts():
    """Rank 0 alone makes these calls."""
    slow, shortened, for_one_call = (dist.new_group([0, 2], backend="hcomm") for _ in range(3))
    if RANK == 0:
        receive = dist.irecv(torch.zeros(1), 2, slow)
        raises(hcomm.CommTimeoutError, "it goes on", receive.wait, SECOND / 10)
        assert not receive.is_completed()
        shortened.set_timeout(SECOND / 2)
        raises(hcomm.CommTimeoutError, "0.5 s", dist.recv, torch.zeros(1), 2, shortened)
        assert raises(hcomm.CommTimeoutError, "0.5 s", dist.all_reduce, data(1), group=shortened).ranks == (1,)
        raises(hcomm.CommTimeoutError, "0.25 s", lambda: for_one_call.barrier(SECOND / 4).wait())
    dist.barrier()
    if RANK == 2:
        dist.send(torch.ones(1), 0, slow)
    if RANK == 0:
        assert receive.wait() and receive.result()[0].item() == 1


def profiler():
    def profile_calls():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            send = dist.isend(data(3), (RANK + 1) % SIZE, HCOMM)
            dist.recv(data(3), (RANK - 1) % SIZE, HCOMM)
            send.wait()
            late = [dist.broadcast(data(3), 0, HCOMM, async_op=True) for _ in range(50)]
        return profile.events(), late

    # The broadcasts end after the profile has stopped. A range that ended with them would overwrite the events.
    events, late = held_back(profile_calls)
    torch.futures.wait_all([work.get_future() for work in late])
    gc.collect()
    names = Counter(event.name for event in events if event.name.startswith("hcomm:"))
    assert names == {"hcomm:broadcast": 50, "hcomm:recv": 1, "hcomm:send": 1, "hcomm:wait": 2}, names
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(data(3), group=HCOMM)
    assert [event.name for event in profile.events() if event.name.startswith("hcomm:")] == ["hcomm:all_reduce"]


CHECKS = attributes, properties, sharing_a_group, torchs_own_checks, callbacks, errors, timeouts, profiler
