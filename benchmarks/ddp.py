"""A training step under DistributedDataParallel, with a batch so small that the gradient exchange matters."""

import contextlib
import functools
import statistics
import time

from benchmarks import job, libraries
from benchmarks.contenders import Contender

LAYERS, WIDTH = 6, 2048  # 25 million parameters.
BATCH = 8
RATIO_TARGET = 1.3
_WARM_UP_STEPS, _STEPS_PER_TURN = 2, 4


def median_steps_s(contenders: list[Contender], ranks: int, turns: int) -> tuple[dict[str, float], dict[str, float]]:
    """Also gives each contender's last loss."""
    times_s: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    losses = {}
    with contextlib.ExitStack() as running:
        jobs = [running.enter_context(job.started(contender, ranks)) for contender in contenders]
        for each in jobs:
            each.call(take_steps, _WARM_UP_STEPS)
        for _ in range(turns):
            for each in jobs:
                by_rank, last_losses = zip(*each.call(take_steps, _STEPS_PER_TURN), strict=True)
                times_s[each.contender.name] += map(max, zip(*by_rank, strict=True))
                losses[each.contender.name] = sum(last_losses)
    return {name: statistics.median(each) for name, each in times_s.items()}, losses


def take_steps(contender: Contender, count: int) -> tuple[list[float], float]:
    model, optimizer, inputs = _training(contender)
    libraries.joined(contender).barrier()
    times_s = []
    for _ in range(count):
        start_s = time.perf_counter()
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        times_s.append(time.perf_counter() - start_s)
    return times_s, loss.item()


@functools.cache
def _training(contender: Contender) -> tuple:
    import torch

    torch.manual_seed(libraries.joined(contender).rank)
    layers = (module for _ in range(LAYERS) for module in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    return model, torch.optim.SGD(model.parameters(), lr=1.0), torch.randn(BATCH, WIDTH)
