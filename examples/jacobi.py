"""Solve Laplace's equation on a square by Jacobi's method, with a strip of rows on each rank.

Run it with `hcomm run -n 4 examples/jacobi.py`.
"""

import numpy as np

import hcomm

POINTS, TOLERANCE = 128, 2e-4
DOWN, UP = 0, 1  # Tags.


def first_grid() -> np.ndarray:
    """The top edge is warm in its middle, and the other edges are cold."""
    grid = np.zeros((POINTS, POINTS))
    grid[0] = np.sin(np.linspace(0, np.pi, POINTS))
    return grid


def own_strip(grid: np.ndarray, rank: int, size: int) -> np.ndarray:
    """A rank's rows, with one more on each side: its halo."""
    rows = np.array_split(np.arange(1, len(grid) - 1), size)[rank]
    return grid[rows[0] - 1 : rows[-1] + 2].copy()


def sweep(strip: np.ndarray) -> float:
    """Sets each inner point to the mean of its neighbours, and gives the largest change."""
    means = (strip[:-2, 1:-1] + strip[2:, 1:-1] + strip[1:-1, :-2] + strip[1:-1, 2:]) / 4
    change = float(np.abs(means - strip[1:-1, 1:-1]).max())
    strip[1:-1, 1:-1] = means
    return change


def solve(comm: hcomm.Communicator, grid: np.ndarray) -> np.ndarray | None:
    """Gives rank 0 the inner rows of the solution."""
    strip, halo = own_strip(grid, comm.rank, comm.size), []
    if comm.rank > 0:
        halo += [hcomm.Recv(strip[0], comm.rank - 1, DOWN), hcomm.Send(strip[1], comm.rank - 1, UP)]
    if comm.rank < comm.size - 1:
        halo += [hcomm.Recv(strip[-1], comm.rank + 1, UP), hcomm.Send(strip[-2], comm.rank + 1, DOWN)]
    while comm.all_reduce(sweep(strip), op="max") > TOLERANCE:
        comm.batch_send_recv(halo)
    strips = comm.gather_v(strip[1:-1])
    return np.concatenate(strips) if strips else None


def solve_serially(grid: np.ndarray) -> np.ndarray:
    grid = grid.copy()
    while sweep(grid) > TOLERANCE:
        pass
    return grid[1:-1]


if __name__ == "__main__":
    with hcomm.init() as comm:
        solution = solve(comm, first_grid())
    if solution is not None:
        np.testing.assert_array_equal(solution, solve_serially(first_grid()))
        print(f"the solution's mean is {solution.mean():.4f}, and it matches the serial result")
