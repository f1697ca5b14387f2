"""A training step's gradient exchange as one plan. Run it with `hcomm run -n 3 examples/planned_step.py`."""

import numpy as np

import hcomm

SHAPES = [(256, 256), (256,), (256, 32), (32,), (32, 10), (10,)]
STEPS = 5


def gradients_of(rank: int, step: int) -> list[np.ndarray]:
    random = np.random.default_rng([rank, step])
    return [random.standard_normal(shape, np.float32) for shape in SHAPES]


with hcomm.init() as comm, comm.plan("gradients") as plan:
    gradients = [comm.empty(shape, np.float32) for shape in SHAPES]
    for gradient in gradients:
        plan.all_reduce(gradient, op="avg")  # The five small ones will travel as one.

    for step in range(STEPS):
        for gradient, computed in zip(gradients, gradients_of(comm.rank, step), strict=True):
            gradient[...] = computed
        plan.run()

        everyones = zip(*(gradients_of(rank, step) for rank in range(comm.size)), strict=True)
        for gradient, each_ranks in zip(gradients, everyones, strict=True):
            np.testing.assert_allclose(gradient, np.mean(each_ranks, axis=0), atol=1e-5)
    print(f"rank {comm.rank}: the gradients of {STEPS} steps are correct")
