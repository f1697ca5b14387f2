"""Workers fetch weights and deliver updates while rank 0 computes: `hcomm run -n 3 examples/parameter_server.py`."""

import numpy as np

import hcomm

FEATURES, STEPS, RATE = 1000, 40, 0.3
WEIGHTS_READY, UPDATE_READY = 0, 1


def wish_of(worker: int) -> np.ndarray:
    """Each worker pulls the weights towards a point of its own, so they should end at the mean of those."""
    return np.random.default_rng(worker).standard_normal(FEATURES)


with hcomm.init() as comm:
    service, workers = comm.one_sided, range(1, comm.size)
    is_owner = comm.rank == 0
    weights, updates = comm.empty(FEATURES), comm.empty((comm.size, FEATURES))
    weights[:] = updates[:] = 0
    weights_window = service.exchange(service.register(weights, read_only=True) if is_owner else None)[0]
    updates_window = service.exchange(service.register(updates) if is_owner else None)[0]
    goal = np.mean([wish_of(worker) for worker in workers], axis=0)

    for _ in range(STEPS):
        if is_owner:
            for worker in workers:
                service.notify(worker, WEIGHTS_READY)
            distance = np.linalg.norm(weights - goal)  # Gets and puts are served meanwhile.
            for _ in workers:
                service.wait(UPDATE_READY)
            weights += RATE * updates[1:].mean(axis=0)
        else:
            service.wait(WEIGHTS_READY, 0)
            service.get(weights, weights_window)
            distance = np.linalg.norm(weights - goal)
            service.put(wish_of(comm.rank) - weights, updates_window, comm.rank * FEATURES, notify=UPDATE_READY)

    np.testing.assert_allclose(distance, np.linalg.norm(goal) * (1 - RATE) ** (STEPS - 1), rtol=1e-6)
    print(f"rank {comm.rank}: the weights are correct, {distance:.1e} from the goal")
