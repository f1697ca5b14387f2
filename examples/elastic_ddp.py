"""Trains a classifier while one rank is killed and a newcomer takes its place, with no restart and no checkpoint.

python examples/elastic_ddp.py
"""

import hashlib
import multiprocessing
import os
import signal
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import hcomm.torch

RANKS, STEPS, FATAL_STEP, GROW_STEP = 3, 200, 50, 100


def spirals(step):
    """Points on two intertwined spirals, and which one each is on. They differ by step and by rank."""
    torch.manual_seed(step * RANKS + dist.get_rank())
    radius, label = torch.rand(64, 1), torch.randint(2, (64,))
    angle = torch.pi * (2 * radius + label[:, None])
    return 3 * radius * torch.cat([angle.cos(), angle.sin()], dim=1), label


class Replica:
    def __init__(self, is_doomed=False):
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.02)
        self.step, self.is_doomed = 0, is_doomed

    def run(self):
        while True:
            try:
                self.catch_up()
                self.train(until=GROW_STEP)
                if missing := RANKS - dist.get_world_size():
                    hcomm.torch.grow(missing)  # A job that need not wait calls `grow()` every so many steps.
                    continue
                self.train(until=STEPS)
                break
            except hcomm.PeerLostError as error:
                hcomm.torch.shrink()
                print(f"lost ranks {list(error.ranks)} in step {self.step}")
        weights = nn.utils.parameters_to_vector(self.net.parameters()).detach().numpy()
        print(f"rank {dist.get_rank()} ends with weights {hashlib.sha256(weights).hexdigest()[:16]}")
        dist.destroy_process_group()

    def catch_up(self):
        """A step may have finished on some ranks only, and a newcomer has done none. All copy the furthest rank."""
        steps = hcomm.torch.communicator().all_gather(self.step)
        state = [self.step, self.net.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, src=int(steps.argmax()))
        self.step = state[0]
        self.net.load_state_dict(state[1])
        self.optimizer.load_state_dict(state[2])

    def train(self, until):
        model = nn.parallel.DistributedDataParallel(self.net)  # It belongs to one group, so it is made anew.
        while self.step < until:
            if self.is_doomed and self.step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            points, labels = spirals(self.step)
            loss = nn.functional.cross_entropy(model(points), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            if self.step % 20 == 0 and dist.get_rank() == 0:
                print(f"step {self.step} on {dist.get_world_size()} ranks: loss {loss.item():.4f}", flush=True)
            self.step += 1


def founder(rank, store, root_infos):
    dist.init_process_group("hcomm", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    root_infos.put(str(hcomm.torch.communicator().root_info))
    Replica(is_doomed=rank == 0).run()


def newcomer(root_info):
    replica = Replica()  # Before it joins, since the others then wait for it.
    hcomm.torch.join(root_info)
    replica.run()


if __name__ == "__main__":  # This is a cluster manager's work.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hcomm.torch", "torch._dynamo"])  # Slow imports happen once, for all ranks.
    with tempfile.TemporaryDirectory() as directory:
        root_infos = context.SimpleQueue()
        ranks = [context.Process(target=founder, args=(r, f"{directory}/store", root_infos)) for r in range(RANKS)]
        for process in ranks:
            process.start()
        root_info = root_infos.get()
        ranks[0].join()  # It is killed.
        ranks[0] = context.Process(target=newcomer, args=(root_info,))
        ranks[0].start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))
