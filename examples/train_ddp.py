"""Train a small network with DistributedDataParallel: `torchrun --nproc-per-node 4 examples/train_ddp.py`."""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", choices=["hcomm", "gloo"], default="hcomm")
parser.add_argument("--steps", type=int, default=40)
arguments = parser.parse_args()

dist.init_process_group(arguments.backend)
torch.manual_seed(0)
true_weights = torch.randn(32, 1)
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

torch.manual_seed(1 + dist.get_rank())  # Each rank has data of its own.
for step in range(arguments.steps):
    inputs = torch.randn(64, 32)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs @ true_weights)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    total_loss = loss.detach()
    dist.all_reduce(total_loss)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {total_loss.item() / dist.get_world_size():.6f}")

dist.destroy_process_group()
