"""Sort numbers that are spread over the ranks, so that each ends with one range of them.

Run it with `hcomm run -n 4 examples/sample_sort.py`.
"""

import numpy as np

import hcomm

SAMPLES_PER_RANK = 64


def keys_of(rank: int) -> np.ndarray:
    """Ranks have different numbers of keys, which are far from evenly spread."""
    return np.random.default_rng(rank).exponential(size=400_000 + 10_000 * rank)


def samples_of(ordered: np.ndarray) -> np.ndarray:
    return ordered[np.linspace(0, len(ordered) - 1, SAMPLES_PER_RANK).astype(int)]


def cut(ordered: np.ndarray, samples: np.ndarray) -> list[np.ndarray]:
    """A run of the keys for each rank. Every rank has the same samples, and so cuts at the same values."""
    splitters = np.sort(samples, axis=None)[SAMPLES_PER_RANK::SAMPLES_PER_RANK]
    return np.split(ordered, np.searchsorted(ordered, splitters))


def sort(comm: hcomm.Communicator, keys: np.ndarray) -> tuple[int, np.ndarray]:
    """Gives this rank's range of the sorted keys, and where it starts among all of them."""
    ordered = np.sort(keys)
    runs = comm.all_to_all_v(cut(ordered, comm.all_gather(samples_of(ordered))))
    own = np.concatenate(runs)
    own.sort()
    return comm.scan(len(own), exclusive=True), own


def sort_serially(size: int) -> np.ndarray:
    return np.sort(np.concatenate([keys_of(rank) for rank in range(size)]))


if __name__ == "__main__":
    with hcomm.init() as comm:
        start, own = sort(comm, keys_of(comm.rank))
        expected = sort_serially(comm.size)
        np.testing.assert_array_equal(own, expected[start : start + len(own)])
        assert comm.all_reduce(len(own)) == len(expected)
        print(f"rank {comm.rank} has {len(own):,} keys from place {start:,}, and matches the serial result")
