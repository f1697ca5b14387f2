"""A Ray driver whose three actors make every call of `ray.util.collective`, over hcomm and over Gloo."""

import numpy as np
import ray
import torch
from ray.util import collective
from ray.util.collective.types import ReduceOp

import hcomm
import hcomm.ray

SIZE = 3


def every_call(rank, group, convert, shape):
    """All the tensors that the calls leave."""

    def values(salt=0):
        return convert(np.random.default_rng([rank, salt]).integers(1, 9, shape).astype(np.float32))

    left = []
    for op in ReduceOp:
        collective.allreduce(summed := values(), group, op)
        collective.reduce(reduced := values(), 1, group, op)
        collective.reducescatter(part := values(), [values(1 + index) for index in range(SIZE)], group, op)
        left += [summed, reduced, part]
    copied = values()
    collective.broadcast(torch.nn.Parameter(copied) if torch.is_tensor(copied) else copied, 2, group)
    collective.allgather(gathered := [values(1 + index) for index in range(SIZE)], values(), group)
    collective.barrier(group)
    message = values()
    if rank == 2:
        collective.send(message, 0, group)
    if rank == 0:
        collective.recv(message, 2, group)
    return [tensor.tolist() for tensor in (*left, copied, *gathered, message)]


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, rank):
        self.rank = rank
        hcomm.ray.register()
        hcomm.ray.register()

    def join(self, backend, group):
        collective.init_collective_group(SIZE, self.rank, backend, group)

    def call(self, group):
        kinds = [(convert, shape) for convert in (np.asarray, torch.tensor) for shape in ((2, 5), ())]
        return [every_call(self.rank, group, *kind) for kind in kinds]

    def make_again(self, group):
        """No rank may take the root info of the group that had the name before."""
        for _ in range(5):
            collective.destroy_collective_group(group)
            self.join("hcomm", group)
        return hcomm.get_comm_handle_by_group(f"ray-{group}").rank

    def pass_uneven_parts(self, group):
        try:
            collective.reducescatter(np.ones(2), [np.ones(1 + index) for index in range(SIZE)], group)
        except hcomm.InvalidArgumentError as error:
            return str(error)

    def find_lost(self, group):
        try:
            collective.barrier(group)
        except hcomm.PeerLostError as error:
            return error.ranks


def on_each(actors, method, *args):
    return ray.get([getattr(actor, method).remote(*args) for actor in actors])


ray.init(num_cpus=1)
workers = [Worker.remote(rank) for rank in range(SIZE)]
on_each(workers, "join", "gloo", "theirs")
expected = on_each(workers, "call", "theirs")

on_each(workers, "join", "hcomm", "ours")
assert on_each(workers, "make_again", "ours") == list(range(SIZE))
assert all("one shape and dtype" in text for text in on_each(workers, "pass_uneven_parts", "ours"))
assert on_each(workers, "call", "ours") == expected

hcomm.ray.register()
collective.create_collective_group(workers, SIZE, list(range(SIZE)), "hcomm", "declared")
assert on_each(workers, "call", "declared") == expected

ray.kill(workers.pop())
assert on_each(workers, "find_lost", "ours") == [(2,), (2,)]
print("all is well")
