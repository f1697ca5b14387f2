"""Runs the recipes of docs/howto/frameworks.md, as the page has them, over hcomm and over Gloo."""

import json
import re
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "ranks"
BACKENDS = "hcomm", "gloo"
DEADLINE_S = 500

_SECTIONS = (CHECKOUT / "docs" / "howto" / "frameworks.md").read_text().split("\n## ")
# Each of the page's samples, with the heading that it is under.
SAMPLES = [
    (section.partition("\n")[0], source)
    for section in _SECTIONS
    for source in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
]
NEED_ONLY_TORCH = ["FSDP2", "Pipelining"]
REPLICATING = ["Lightning", "Accelerate", "Transformers"]
RAY_TRAIN, RAY_COLLECTIVES = "Ray Train", "Ray's collectives"


class Runner:
    """Runs programs in `directory` with another Python, under the command `prefix` and with `variables` set."""

    def __init__(self, cluster, python, directory, prefix=(), variables=None):
        self._cluster, self._directory = cluster, directory
        self._prefix = [*prefix, "sh", "-c", 'cd "$1" && shift 2 && exec "$0" "$@"', python, directory]
        self._variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1"}
        self._variables |= variables or {}

    def output_of(self, *args):
        process = self._cluster.python(*args, prefix=self._prefix, env=self._variables)
        assert process.wait(DEADLINE_S) == 0, process.stderr[-6000:]
        return process.stdout

    def compare_with_gloo(self, headings, *, torchrun=True):
        """Runs those recipes in one job. For each, it gives the results over hcomm, by rank."""
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        programs = [self._write(heading, backend) for heading in headings for backend in BACKENDS]
        self.output_of(*(launcher if torchrun else []), PROGRAMS / "run_recipes.py", *programs)
        return [[self._compared(heading, rank) for rank in range(2 if torchrun else 1)] for heading in headings]

    def _write(self, heading, backend):
        before, after = dict(SAMPLES)[heading].split('"hcomm"')
        (path := self._directory / f"{heading}-{backend}.py").write_text(f'{before}"{backend}"{after}')
        return f"{path}:{self._cluster.free_address().rpartition(':')[2]}"

    def _compared(self, heading, rank):
        paths = (self._directory / f"{heading}-{backend}-{rank}.json" for backend in BACKENDS)
        ours, theirs = (json.loads(path.read_text()) for path in paths)
        for name in ("loss", "weights"):
            where = f"{heading}: rank {rank}'s {name}"
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-7, equal_nan=False, err_msg=where)
        return ours
