"""torch's own distributed tests, with hcomm as the backend. Run it with `make test-torch-suite`.

Each test starts its ranks afresh, and imports this file in them.
"""

import atexit
import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

# Each line has a test that is open to any backend on the CPU, and the number of ranks that it needs.
NAMES = Path(__file__).with_suffix(".txt")
RANKS = dict(line.split() for line in NAMES.read_text().splitlines() if not line.startswith("#"))

if __name__ == "__main__":
    os.environ |= {"BACKEND": "hcomm", "WORLD_SIZE": "3", "TEMP_DIR": tempfile.mkdtemp(), "GLOO_SOCKET_IFNAME": "lo"}
    atexit.register(shutil.rmtree, os.environ["TEMP_DIR"])
    for name in ("barrier", "test_dir"):
        os.mkdir(os.path.join(os.environ["TEMP_DIR"], name))

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend  # noqa: E402

import hcomm.torch  # noqa: E402, F401


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        os.environ["WORLD_SIZE"] = RANKS[self._testMethodName]
        super().setUp()
        self._spawn_processes()


if __name__ == "__main__":
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(map(Suite, sys.argv[1:] or RANKS)))
    sys.exit(not result.wasSuccessful() or bool(result.skipped))
