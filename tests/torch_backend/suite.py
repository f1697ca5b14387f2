"""torch's own distributed tests, with hcomm as the backend: `make test-torch-suite`, or name some as arguments."""

import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


def run_by_size(names):
    """torch reads the number of ranks when its tests are imported, so each number takes a process."""
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    ranks = dict(line.split() for line in lines if not line.startswith("#"))
    exit_codes = []
    for size in sorted({ranks[name] for name in names or ranks}):
        with tempfile.TemporaryDirectory() as directory:
            for name in ("barrier", "test_dir"):
                os.mkdir(os.path.join(directory, name))
            variables = {"BACKEND": "hcomm", "WORLD_SIZE": size, "TEMP_DIR": directory, "OMP_NUM_THREADS": "1"}
            variables["INIT_METHOD"] = f"file://{directory}/store"  # For the test that makes a second default group.
            command = [sys.executable, __file__, *(name for name in names or ranks if ranks[name] == size)]
            exit_codes.append(subprocess.run(command, env=os.environ | variables).returncode)
    return any(exit_codes)


if os.environ.get("BACKEND") != "hcomm":
    sys.exit(run_by_size(sys.argv[1:]))

from torch.testing._internal.distributed import distributed_test  # noqa: E402

import hcomm.torch  # noqa: E402


class Rank(multiprocessing.get_context("forkserver").Process):
    """Takes the environment along, as a spawned process would: each test sets a TEMP_DIR of its own."""

    def start(self):
        self.variables = dict(os.environ)
        super().start()

    def run(self):
        os.environ.update(self.variables)
        super().run()


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(Rank)


if __name__ == "__main__":
    # Every test starts its ranks afresh. Forked from one process that has imported torch, they start at once.
    multiprocessing.set_forkserver_preload([distributed_test.__name__, hcomm.torch.__name__])
    multiprocessing.forkserver.ensure_running()  # Now, since each test's setUp changes INIT_METHOD.
    for name in sys.argv[1:]:
        getattr(Suite, name).__unittest_skip__ = False  # torch reserves some for Gloo or MPI, by the backend's name.
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(map(Suite, sys.argv[1:])))
    sys.exit(not result.wasSuccessful() or bool(result.skipped))
