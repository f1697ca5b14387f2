"""A rank that runs what torch builds on a process group, with hcomm as the only backend. It never imports hcomm."""

import contextlib
import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK, SIZE = int(os.environ["HCOMM_RANK"]), int(os.environ["HCOMM_SIZE"])
DIRECTORY, TCP_ADDRESS = sys.argv[1:]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.used, self.unused = torch.nn.Linear(8, 4), torch.nn.Linear(3, 3)
        self.table = torch.nn.Embedding(10, 4, sparse=True)

    def forward(self, inputs):
        return (self.used(inputs) + self.table((inputs[:, 0] * 9).long())).square().mean()


def batch(rank, step):
    return torch.rand(5, 8, generator=torch.Generator().manual_seed(10 * step + rank))


def averaging_in_a_callback(_, bucket):
    """The second collective is made, and waited for, inside a future's callback."""

    def divide(future):
        count = torch.ones(1)
        dist.all_reduce(count, group=SIDE_GROUP)
        return future.value()[0] / count.item()

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(divide)


def data_parallel(hook):
    model, alone = Model(), Model()
    if hook:
        model.table.sparse = alone.table.sparse = False
    model = DistributedDataParallel(model, find_unused_parameters=True)
    if hook:
        model.register_comm_hook(None, hook)
    loader = torch.utils.data.DataLoader([batch(RANK, step) for step in range(4)], batch_size=None, num_workers=2)
    for step, inputs in enumerate(loader):
        with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            model(inputs).backward()
        for rank in range(SIZE):
            (alone(batch(rank, step)) / SIZE).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


def zero_redundancy():
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 1))
    model = DistributedDataParallel(copy.deepcopy(alone))
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    plain = torch.optim.Adam(alone.parameters(), lr=0.1)
    for step in range(3):
        model(batch(RANK, step)).mean().backward()
        alone(torch.cat([batch(rank, step) for rank in range(SIZE)])).mean().backward()
        sharded.step()
        plain.step()
    assert_close(list(model.parameters()), list(alone.parameters()))
    sharded.consolidate_state_dict()
    assert RANK or len(sharded.state_dict()["state"]) == 4


def meshes():
    mesh, whole = init_device_mesh("cpu", (SIZE,)), torch.arange(20.0 * SIZE).reshape(2 * SIZE, 10)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert_close((rows.T @ rows).full_tensor(), whole.T @ whole)
    assert_close(rows.redistribute(mesh, [Shard(1)]).redistribute(mesh, [Replicate()]).to_local(), whole)
    assert_close(
        DTensor.from_local(whole, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).full_tensor(), whole * SIZE
    )
    assert_close(functional.all_reduce(whole, "avg", mesh) + 0, whole)
    assert_close(functional.all_to_all_single(torch.full((SIZE,), RANK), None, None, mesh) + 0, torch.arange(SIZE))
    grid = init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("outer", "inner"))
    assert_close(distribute_tensor(whole, grid["inner"], [Shard(1)]).full_tensor(), whole)

    checkpoint.save({"rows": rows}, checkpoint_id=f"{DIRECTORY}/checkpoint")
    state = {"rows": distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)])}
    checkpoint.load(state, checkpoint_id=f"{DIRECTORY}/checkpoint")
    assert_close(state["rows"].full_tensor(), whole)


def checkpoints():
    torch.manual_seed(0)
    weights, path = torch.nn.Linear(5, 3).state_dict(), f"{DIRECTORY}/in-the-background"
    checkpoint.async_save(weights, checkpoint_id=path).result()
    checkpoint.load(loaded := torch.nn.Linear(5, 3).state_dict(), checkpoint_id=path)
    model = fully_shard(torch.nn.Linear(5, 3), mesh=init_device_mesh("cpu", (SIZE,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if RANK else dict(loaded), options=options)
    assert_close({name: value.full_tensor() for name, value in model.state_dict().items()}, dict(weights))


def timeouts_of_stores():
    """Each rank tries to make a group that nobody else comes to."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for store in (dist.FileStore(f"{DIRECTORY}/store-{RANK}", 2), dist.HashStore(), server):
        try:
            dist.init_process_group("hcomm", None, datetime.timedelta(seconds=0.5), 2, RANK, store)
        except RuntimeError as error:
            assert isinstance(error, TimeoutError) and error.ranks == (1 - RANK,), error
        else:
            raise AssertionError("a group of two was made with one rank")


def failure_in_backward(hook):
    model = DistributedDataParallel(torch.nn.Linear(8, 1), process_group=(group := dist.new_group()))
    if hook:
        model.register_comm_hook(group, hook)
    loss = model(batch(RANK, 0)).sum()
    if RANK == 1:
        group.abort()
        return
    try:
        loss.backward()
    except RuntimeError as error:
        assert type(error).__name__ == "PeerLostError" and error.ranks == (1,), error
    else:
        raise AssertionError("backward did not raise")


assert "hcomm" not in sys.modules  # Or every `import torch` would be slower.
dist.init_process_group("hcomm", f"file://{DIRECTORY}/store", rank=RANK, world_size=SIZE)
SIDE_GROUP = dist.new_group()
data_parallel(None)
data_parallel(averaging_in_a_callback)
zero_redundancy()
meshes()
checkpoints()
dist.destroy_process_group()
timeouts_of_stores()

dist.init_process_group("hcomm", f"tcp://{TCP_ADDRESS}", rank=RANK, world_size=SIZE)
failure_in_backward(None)
failure_in_backward(fp16_compress_hook)
dist.destroy_process_group()
print("all is well")
