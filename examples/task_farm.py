"""Rank 0 hands tasks of uneven length to whichever worker is free. Each task is a row of the Mandelbrot set.

Run it with `hcomm run -n 4 examples/task_farm.py`.
"""

import numpy as np

import hcomm

ROWS, COLUMNS, STEPS_MAX = 400, 256, 60
TASK, STOP = 1, 2  # Tags.


def tasks() -> list[dict]:
    return [{"row": row, "imaginary": float(y)} for row, y in enumerate(np.linspace(-2, 2, ROWS))]


def compute(task: dict) -> tuple[int, np.ndarray]:
    """The row's number, and for how many steps each of its points stays near 0."""
    c = np.linspace(-2, 1, COLUMNS) + 1j * task["imaginary"]
    z, steps = np.zeros_like(c), np.zeros(COLUMNS, np.int32)
    for _ in range(STEPS_MAX):
        if not (is_near := np.abs(z) <= 2).any():
            break
        z = np.where(is_near, z * z + c, z)
        steps += is_near
    return task["row"], steps


def manage(comm: hcomm.Communicator) -> np.ndarray:
    image, waiting, idle = np.empty((ROWS, COLUMNS), np.int32), tasks(), list(range(1, comm.size))
    for _ in range(ROWS):
        while waiting and idle:
            comm.send_object(waiting.pop(), idle.pop(), tag=TASK)
        (row, steps), worker, _ = comm.recv_object()
        image[row] = steps
        idle.append(worker)
    for worker in idle:
        comm.send_object(None, worker, tag=STOP)
    return image


def work(comm: hcomm.Communicator) -> None:
    while (message := comm.recv_object(0, tag=None)).tag == TASK:
        comm.send_object(compute(message.value), 0)


def compute_serially() -> np.ndarray:
    return np.stack([compute(task)[1] for task in tasks()])


if __name__ == "__main__":
    with hcomm.init() as comm:
        if comm.size < 2:
            raise SystemExit("this needs a worker, so run it on at least 2 ranks")
        if comm.rank:
            work(comm)
        else:
            np.testing.assert_array_equal(manage(comm), compute_serially())
            print(f"{comm.size - 1} workers computed {ROWS} rows, and the image matches the serial result")
