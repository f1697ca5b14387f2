"""Starts `python -c` and `python -m` in milliseconds, by forking a process that has already imported what they need.

The server never uses gRPC, which does not survive a fork. The one in `multiprocessing` does not fit: its children skip
`atexit` and the interpreter's shutdown, and hcomm treats them differently from a program's main process.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys

import numpy as np

PYTHON = (sys.executable, "-u", "-X", "faulthandler")

_PRELOADED = ("harness.faults", "hcomm.cli", "numpy.random", "numpy.testing", "unittest.mock")
# These take up to two seconds, so they are preloaded only if one of the collected tests has imported them.
_PRELOADED_IF_USED = ("ml_dtypes", "hypothesis", "trustme")
# Nothing reads these variables at import, or before it. A change to any other needs a new interpreter.
_READ_LATE = ("HCOMM_", "HCCL_", "PYTEST_")
_MESSAGE_BYTES_MAX = 1 << 18
_DESCRIPTORS_MAX = 16


def _pidfd_open(pid):
    """conda-forge builds Python without `os.pidfd_open`. The call has this number on x86-64 and on aarch64."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class ForkServer:
    def __init__(self, log_path, env):
        self._log_path = log_path
        self._env = env
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, log_path.open("wb") as log:
            used = [name for name in _PRELOADED_IF_USED if name in sys.modules]
            command = [*PYTHON, "-c", f"import {__name__}; {__name__}.main()", *_PRELOADED, *used]
            self._popen = subprocess.Popen(command, env=env, stdin=theirs, stdout=log, stderr=log)

    def can_start(self, env):
        """Whether a child with those variables would behave as a new interpreter does."""
        changed = {name for name, _ in env.items() ^ self._env.items()}
        return "LD_PRELOAD" not in env and all(name.startswith(_READ_LATE) for name in changed)

    def start(self, args, *, env, stdin, stdout, stderr, pass_fds):
        sources = [stdin.fileno(), stdout.fileno(), stderr.fileno(), *pass_fds]
        return Child(self, self.ask(("fork", args, env, os.getcwd(), [0, 1, 2, *pass_fds]), sources))

    def ask(self, request, descriptors=()):
        # Each answer has a socket of its own, so threads and interrupted tests cannot take each other's.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                socket.send_fds(self._socket, [pickle.dumps(request)], [theirs.fileno(), *descriptors])
            answer = ours.recv(_MESSAGE_BYTES_MAX)
        assert answer, f"the fork server failed:\n{self._log_path.read_text()}"
        return int(answer)

    def close(self):
        self._socket.close()
        self._popen.kill()
        self._popen.wait()


class Child:
    """The part of `subprocess.Popen` that the harness uses. Its pid stays its own until `poll` has seen it exit."""

    def __init__(self, server, pid):
        self.pid = pid
        self._server = server
        self._pidfd = open(_pidfd_open(pid), "rb", buffering=0)  # noqa: SIM115
        self._exit_code = None

    def poll(self, timeout_s=0):
        if self._exit_code is None:
            exited = select.poll()
            exited.register(self._pidfd, select.POLLIN)
            if exited.poll(None if timeout_s is None else timeout_s * 1000):
                self._exit_code = self._server.ask(("reap", self.pid))
                self._pidfd.close()
        return self._exit_code

    def wait(self, timeout_s=None):
        if self.poll(timeout_s) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout_s)
        return self._exit_code

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def main():
    """The server's program. Only a child gets past `_serve`, and it ends as any Python program does."""
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # A child's collections would otherwise write to, and so copy, most of the server's pages.
    option, target, *arguments = _serve()
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def _serve():
    # After Ctrl-C, the test's process still needs us to reap the children.
    interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _MESSAGE_BYTES_MAX, _DESCRIPTORS_MAX)
            if not request:
                sys.exit()
            answer, *sources = descriptors
            match pickle.loads(request):
                case "reap", pid:
                    _answer(answer, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                case "fork", args, env, directory, targets:
                    if os.fork() == 0:
                        break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGINT, interrupt_handler)
    _answer(answer, os.getpid())
    os.close(answer)
    _move_descriptors(sources, targets)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(directory)
    np.random.seed()  # Python's own `random` does this by itself.
    return args


def _answer(descriptor, number):
    with contextlib.suppress(BrokenPipeError):  # The test has timed out.
        os.write(descriptor, b"%d" % number)


def _move_descriptors(sources, targets):
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(targets) + 1) for source in sources]
    for source in sources:
        os.close(source)
    for copy, target in zip(copies, targets, strict=True):
        os.dup2(copy, target)
        os.close(copy)
