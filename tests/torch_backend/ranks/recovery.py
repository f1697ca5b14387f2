"""Jobs that lose and gain ranks: `recovery.py members DAEMON...`, or `recovery.py sample FILE`.

The ranks are forked from this process, so that torch is imported once. It prints their exit codes. A process's `name`
is the rank that it began with.
"""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import unittest

import torch
import torch.distributed as dist

import hcomm
from hcomm.torch import communicator, grow, join, shrink

FOUNDERS = NEWCOMER = 6
TIMEOUT = datetime.timedelta(seconds=40)
FORK = multiprocessing.get_context("fork")
raises = unittest.TestCase().assertRaisesRegex

root_infos = FORK.SimpleQueue()
# By how many are alive. They meet outside hcomm before a fault, which could otherwise break a slower rank's last call.
meetings = {count: FORK.Barrier(count, timeout=TIMEOUT.total_seconds()) for count in (3, 4, 5, 6)}


def kill(name, victim, alive):
    meetings[alive].wait()
    if name == victim:
        os.kill(os.getpid(), signal.SIGKILL)


def check_group(name, names, group=None):
    gc.collect()  # Whatever the group needs must not depend on the old one.
    assert (dist.get_rank(group), dist.get_world_size(group)) == (names.index(name), len(names))
    dist.all_reduce(total := torch.arange(3) + 10**name, group=group)
    assert total.tolist() == [sum(10**each + position for each in names) for position in range(3)]
    dist.all_gather_object(gathered := [None] * len(names), {"name": name}, group=group)
    assert gathered == [{"name": each} for each in names]
    dist.broadcast_object_list(objects := [f"from {name}"], group=group, group_src=len(names) - 1)
    assert objects == [f"from {names[-1]}"]


def check_world(name, names, previous_ranks, backend=None):
    assert communicator().previous_ranks == previous_ranks
    check_group(name, names)
    ends = dist.new_group([0, len(names) - 1], TIMEOUT, backend)
    if name in (names[0], names[-1]):
        check_group(name, [names[0], names[-1]], ends)


def refuse_bad_input():
    gloo = dist.new_group(backend="gloo")
    for call, complaint in [
        (lambda: shrink(exclude=[FOUNDERS]), "exclude entry"),
        (lambda: shrink(exclude=[dist.get_rank()]), "excludes itself"),
        (lambda: shrink(exclude=1), "list of ranks"),
        (lambda: shrink(timeout=-1), "timeout"),
        (lambda: shrink([1]), "no such group"),
        (lambda: shrink(gloo), "uses gloo"),
        (lambda: join(communicator().root_info), "default group already"),
    ]:
        with raises(hcomm.InvalidArgumentError, complaint) as caught:
            call()
        assert isinstance(caught.exception, RuntimeError)
    dist.barrier(gloo)  # A refused shrink has left the other groups alone.


def lose_the_host_of_the_store(name):
    def step(model):
        net.zero_grad()
        model(torch.full((2,), float(name**2))).sum().backward()

    net, pair = torch.nn.Linear(2, 1), dist.new_group([1, 2], TIMEOUT)
    step(model := torch.nn.parallel.DistributedDataParallel(net))
    step(model)
    kill(name, 0, alive=6)
    with raises(hcomm.PeerLostError, "") as caught:
        dist.barrier(pair) if name == 1 else step(model)  # Rank 2 never comes to that barrier.
    assert name == 1 or caught.exception.ranks == (0,)
    assert shrink() is dist.group.WORLD
    step(torch.nn.parallel.DistributedDataParallel(net))  # The old wrapper is still there, in the middle of its step.
    assert torch.allclose(net.weight.grad, torch.tensor((1 + 4 + 9 + 16 + 25) / 5))
    with raises(hcomm.ClosedError, ""):  # It must not train on without the others.
        step(model)
    with raises(hcomm.InvalidArgumentError, "no such group"):
        communicator(pair)
    check_world(name, [1, 2, 3, 4, 5], [1, 2, 3, 4, 5], backend="gloo")
    shorten_the_timeout_of_the_connected_store()


def shorten_the_timeout_of_the_connected_store():
    store = dist.distributed_c10d._get_default_store()
    assert not store.check(["never set"])
    store.set_timeout(datetime.timedelta(milliseconds=50))
    with raises(dist.DistStoreError, "after 50 ?ms"):
        store.get("never set")
    store.set_timeout(TIMEOUT)


def lose_a_rank_of_a_subgroup(name):
    trio = dist.new_group([1, 2, 3], TIMEOUT)
    kill(name, 3, alive=5)
    with raises(hcomm.PeerLostError, "rank 2"):
        dist.new_group(timeout=TIMEOUT)
    if name in (2, 4):
        pair = shrink(trio)
        assert dist.get_process_group_ranks(pair) == [1, 3] and dist.get_world_size() == 5
        check_group(name, [2, 4], pair)
    meetings[4].wait()
    shrink()
    check_world(name, [1, 2, 4, 5], [0, 1, 3, 4])


def admit_the_newcomer(name):
    world = dist.group.WORLD
    assert grow() is world
    with raises(hcomm.CommTimeoutError, "0 waiting"):
        grow(1, timeout=0.05)
    check_group(name, [1, 2, 4, 5])
    if name == 5:
        root_infos.put(str(communicator().root_info))
    assert grow(1) is dist.group.WORLD is not world


def go_on_with_the_newcomer(name):
    check_world(name, [1, 2, 4, 5, NEWCOMER], [0, 1, 2, 3, None])
    meetings[5].wait()
    if name == 1:  # It is left out alive, and comes back as a member of a subgroup.
        with raises(hcomm.PeerLostError, ""):
            shrink()
        dist.destroy_process_group()
        join(root_infos.get())
        check_group(name, [4, 5, 1])
    else:
        shrink(exclude=[0])
        check_world(name, [2, 4, 5, NEWCOMER], [1, 2, 3, 4])
        pair = dist.new_group([1, 2], TIMEOUT)
        if name == 4:
            root_infos.put(str(communicator(pair).root_info))
        if name in (4, 5):
            check_group(name, [4, 5, 1], trio := grow(1, pair))
            assert dist.get_process_group_ranks(trio) == [1, 2, 4]
        check_world(name, [2, 4, 5, NEWCOMER], [1, 2, 3, 4])
        use_shrink_group(name)
    dist.destroy_process_group()


def use_shrink_group(name):
    net = torch.nn.Linear(2, 1)
    (model := torch.nn.parallel.DistributedDataParallel(net))(torch.ones(2)).sum().backward(inputs=[net.bias])
    kill(name, 4, alive=4)
    if torch.__version__ < "2.14":
        with raises(TypeError, "does not support shrinking"):
            dist.shrink_group([1])
        shrink()
    else:
        dist.shrink_group([1])
    assert dist.group.WORLD.name() == "hcomm"
    successor = torch.nn.parallel.DistributedDataParallel(model.module)  # Once freed, it would reduce nothing.
    successor(torch.full((2,), 3.0 * name)).sum().backward()
    assert torch.allclose(net.weight.grad, torch.tensor(2.0 + 5 + NEWCOMER)), net.weight.grad
    check_world(name, [2, 5, NEWCOMER], [0, 2, 3])
    meetings[3].wait()
    shrink()  # With nobody lost.
    check_world(name, [2, 5, NEWCOMER], [0, 1, 2])
    meetings[3].wait()
    if name == 5:
        communicator().destroy()
    elif name == 2 and torch.__version__ >= "2.14":
        with raises(hcomm.PeerLostError, "not told to exclude rank 1"):
            dist.shrink_group([2])


def member(name, *daemons):
    with raises(hcomm.InvalidArgumentError, "init_process_group first"):
        shrink()
    if name == NEWCOMER:
        del os.environ["HCOMM_TOKEN"]  # Root info is all that it needs.
        assert join(root_infos.get()) is dist.group.WORLD
    else:
        if 0 < name <= len(daemons):  # These become rank 0 in turn.
            os.environ["HCOMM_DAEMON"] = daemons[name - 1]
        dist.init_process_group("hcomm", rank=name, world_size=FOUNDERS, timeout=TIMEOUT)
        refuse_bad_input()
        lose_the_host_of_the_store(name)
        lose_a_rank_of_a_subgroup(name)
        admit_the_newcomer(name)
    go_on_with_the_newcomer(name)


def sample(rank, path):
    os.environ.update(HCOMM_RANK=str(rank), HCOMM_SIZE="3")
    runpy.run_path(path)


if __name__ == "__main__":
    import torch._dynamo  # Each rank would import it for DistributedDataParallel.

    faulthandler.enable()
    gc.freeze()
    target, count = {"members": (member, FOUNDERS + 1), "sample": (sample, 3)}[sys.argv[1]]
    processes = [FORK.Process(target=target, args=(name, *sys.argv[2:])) for name in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print("exit codes", [process.exitcode for process in processes])
