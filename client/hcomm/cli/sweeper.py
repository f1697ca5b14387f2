"""A process that clears up after a launcher, even one that was killed.

It reads process group ids from standard input. When that closes, which the launcher's death also brings about, it
kills the groups and removes the directory named by its argument. It is run as a script with the standard library
alone, so that it is small and starts at once.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(int(group), signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
