"""The ways to lay a job out, and the sets of them that tests run over."""

import itertools
import os
from typing import NamedTuple

import pytest

LINKS = ("shm", "tcp", "grpc")  # Fastest first.
HOSTINGS = ("embedded", "unix", "remote")  # The last two are a separate daemon, by its Unix socket or by TCP.
SIZES = (2, 3, 5, 8)


class Setup(NamedTuple):
    """`link` and `hosting` may also be "mixed", which makes them differ by rank."""

    size: int
    link: str = "auto"
    hosting: str = "embedded"

    def __str__(self):
        return f"{self.size}-{self.link}-{self.hosting}"

    def link_of(self, rank):
        return ("shm", "tcp", "auto", "grpc")[rank % 4] if self.link == "mixed" else self.link

    def hosting_of(self, rank):
        return ("unix", "embedded", "remote")[rank % 3] if self.hosting == "mixed" else self.hosting

    def link_between(self, *ranks):
        return max((self.link_of(rank).replace("auto", "shm") for rank in ranks), key=LINKS.index)


def setups(*chosen):
    return pytest.mark.parametrize("setup", chosen, ids=str)


_alone = [Setup(1, hosting=hosting) for hosting in HOSTINGS]
_grid = list(itertools.product(enumerate(SIZES), enumerate((*LINKS, "mixed")), enumerate((*HOSTINGS, "mixed"))))

every_setup = setups(*_alone, *(Setup(size, link, hosting) for (_, size), (_, link), (_, hosting) in _grid))

# A Latin square: any two of size, link and hosting meet in every way. TEST_EVERY_SETUP=1 widens it to all three.
covering_setups = (
    every_setup
    if os.environ.get("TEST_EVERY_SETUP")
    else setups(*_alone, *(Setup(size, link, host) for (i, size), (j, link), (k, host) in _grid if i == (j + k) % 4))
)

each_hosting = setups(*(Setup(3, hosting=hosting) for hosting in HOSTINGS))

# Each link, and each way to a daemon, once.
each_path = setups(*(Setup(3, link) for link in LINKS), Setup(3, "shm", "unix"), Setup(3, "tcp", "remote"))
