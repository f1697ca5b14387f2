"""Lends processes to a test, and starts jobs on them."""

import contextlib
import re
import socket
import textwrap
import time
import uuid

import pytest

import hcomm
from harness.fork_server import ForkServer
from harness.processes import DEADLINE_S, Daemon, Process, Worker, environment
from harness.ranks import as_rank

TOKEN = "the-token-of-the-tests"

# Shorter than the deadline, so that a hang shows as hcomm's own error, which names a rank.
_TIMEOUTS = {"connect_timeout": DEADLINE_S / 2, "timeout": DEADLINE_S / 2}
_STRAY_ERROR = re.compile("Traceback|Exception ignored|never retrieved|never awaited|Task was destroyed|Fatal Python")


class Pool:
    """The processes that wait between tests."""

    def __init__(self, directory):
        self.directory = directory
        self.idle = {Worker: [], Daemon: []}
        self._servers = []
        self._token_file = directory / "token"
        self._token_file.write_text(TOKEN)

    def cluster(self):
        return Cluster(self)

    def server(self, turn):
        """Children of one server share a hash seed and their addresses, which could hide a bug. So two take turns."""
        if not self._servers:
            self._servers = [ForkServer(self.directory / f"fork-server-{name}.log", environment()) for name in "ab"]
        return self._servers[turn % 2]

    def take(self, kind, turn=0, *, fresh=False, **options):
        server = self.server(turn)
        if not fresh and not any(options.values()):
            for process in [each for each in reversed(self.idle[kind]) if each.server is server]:
                self.idle[kind].remove(process)
                if process.alive:
                    return process
                process.close()
        if kind is Worker:
            return Worker(self.directory, server=server, **options)
        path = self.directory / f"{uuid.uuid4().hex[:8]}.sock"
        flags = ["--socket", path, "--listen", "127.0.0.1:0", "--token-file", self._token_file]
        return Daemon(self.directory, flags, server=server, **options)

    def close(self):
        for processes in self.idle.values():
            for process in processes:
                process.close()
        for server in self._servers:
            server.close()


class Job:
    """Functions that run in workers, one for each rank. `daemons` maps a rank to its separate daemon, if it has one."""

    def __init__(self, workers, daemons=None):
        self.workers = workers
        self.daemons = daemons or {}

    def tell(self, value=None, ranks=None):
        for rank in self._ranks(ranks):
            self.workers[rank].tell(value)

    def hear(self, ranks=None):
        """What each of those ranks tells next."""
        return self._receive(ranks, "told")

    def results(self, ranks=None):
        """What each rank returns. An exception fails the test."""
        return self._receive(ranks, "returned")

    def outcomes(self, ranks=None):
        """What each rank returns or raises."""
        return self._receive(ranks, "returned", "raised", "died")

    def _ranks(self, ranks):
        return range(len(self.workers)) if ranks is None else ranks

    def _receive(self, ranks, *kinds):
        deadline = time.monotonic() + DEADLINE_S
        messages, problems = [], []
        for rank in self._ranks(ranks):
            messages.append(message := self.workers[rank].receive(deadline))
            if message is None:
                problems.append((1, f"Rank {rank} ({self.workers[rank].name}) did not answer"))
            elif message.kind not in kinds:
                is_echo = isinstance(message.value, hcomm.PeerLostError)
                details = repr(message.value) if is_echo and problems else message.details or repr(message.value)
                problems.append((2 * is_echo, f"Rank {rank} ({self.workers[rank].name}) {message.kind}: {details}"))
                deadline = min(deadline, time.monotonic() + 5)
        if None in messages:
            for process in {*(worker for worker in self.workers if worker.busy), *self.daemons.values()}:
                process.dump_stacks()
        if problems:
            pytest.fail("\n".join(text for _, text in sorted(problems)), pytrace=False)
        return [message.value for message in messages]


class Cluster:
    """One test's processes. Options are `fresh`, for a new process, and the `env` and `prefix` of `Process`."""

    def __init__(self, pool):
        self._pool = pool
        self._lent = []
        self._own = []
        self._sockets = contextlib.ExitStack()

    def worker(self, **options):
        self._lent.append(self._pool.take(Worker, self._count(Worker), **options))
        return self._lent[-1]

    def daemon(self, *flags, **options):
        """With no flags, it has both a Unix socket and a TCP port, and its token is `TOKEN`."""
        turn = self._count(Daemon) + 1  # So that a rank and its daemon differ too.
        if flags:
            self._own.append(Daemon(self._pool.directory, flags, server=self._pool.server(turn), **options))
            return self._own[-1]
        self._lent.append(self._pool.take(Daemon, turn, **options))
        return self._lent[-1]

    def python(self, *args, **options):
        self._own.append(Process(self._pool.directory, args, **options))
        return self._own[-1]

    def free_address(self):
        """A loopback address that refuses connections, and that only a server which asks for it can bind."""
        holder = self._sockets.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def configs(self, setup, **fields):
        """A `Config` for each rank, for a test that joins by itself."""
        daemons = self._daemons(setup, lambda rank: {})
        return [hcomm.Config(**_fields(setup, rank, daemons) | fields) for rank in range(setup.size)]

    def call(self, function, *args, **options):
        """The result of `function(*args)` in a worker."""
        return self.start_each(function, [args], **options).results()[0]

    def start_each(self, function, arguments, **options):
        """Starts `function(*args)` in a worker for each `args`."""
        workers = [self.worker(**options) for _ in arguments]
        for worker, args in zip(workers, arguments, strict=True):
            worker.start(function, *args)
        return Job(workers)

    def start(self, function, setup, *args, config=None, rank_config=None, rank_env=None, **options):
        """Starts `function(comm, *args)` on every rank.

        `config` holds fields of `Config`. `rank_config` and `rank_env` map a rank to fields and variables of its own.
        A rank's options apply to its daemon too.
        """

        def options_of(rank):
            return options | {"env": options.get("env", {}) | (rank_env or {}).get(rank, {})}

        ranks = range(setup.size)
        job = Job([self.worker(**options_of(rank)) for rank in ranks], self._daemons(setup, options_of))
        configs = [
            hcomm.Config(**_fields(setup, rank, job.daemons) | (config or {}) | (rank_config or {}).get(rank, {}))
            for rank in ranks
        ]
        job.workers[0].start(hcomm.get_root_info, configs[0])
        (root_info,) = job.results([0])
        for rank, worker in enumerate(job.workers):
            worker.start(as_rank, function, args, setup.size, root_info, rank, configs[rank])
        return job

    def run(self, function, setup, *args, **keywords):
        """The results of `start`. The job's processes are then free for the next one."""
        job = self.start(function, setup, *args, **keywords)
        results = job.results()
        self._give_back([*job.workers, *job.daemons.values()], passed=True)
        return results

    def scripts(self, source, setup, env=None):
        """Starts `source` as each rank's whole program, with the variables that `hcomm.init()` reads."""
        daemons = self._daemons(setup, lambda rank: {})
        shared = {"HCOMM_SIZE": str(setup.size), "HCOMM_ROOT": self.free_address(), "HCOMM_TOKEN": TOKEN}
        processes = []
        for rank in range(setup.size):
            own = {f"HCOMM_{name.upper()}": str(value) for name, value in _fields(setup, rank, daemons).items()}
            variables = shared | own | {"HCOMM_RANK": str(rank)} | (env or {})
            processes.append(self.python("-c", textwrap.dedent(source), env=variables))
        return processes

    def output(self):
        return "".join(f"[{each.name}]\n{text}\n" for each in self._lent + self._own if (text := each.new_stderr))

    def close(self, *, passed):
        self._sockets.close()
        for process in self._own:
            process.close()
        self._give_back(list(self._lent), passed=passed)

    def _count(self, kind):
        return sum(isinstance(process, kind) for process in self._lent + self._own)

    def _daemons(self, setup, options_of):
        ranks = (rank for rank in range(setup.size) if setup.hosting_of(rank) != "embedded")
        return {rank: self.daemon(**options_of(rank)) for rank in ranks}

    def _give_back(self, processes, *, passed):
        """An exception that a process only printed fails the test too."""
        stray = [f"[{each.name}]\n{text}" for each in processes if _STRAY_ERROR.search(text := each.new_stderr)]
        for process in reversed(processes):
            self._lent.remove(process)
            if passed and not stray and process.reusable and not getattr(process, "busy", False):
                process.forget_stderr()
                self._pool.idle[type(process)].append(process)
            else:
                process.close()
        if passed and stray:
            pytest.fail("\n".join(stray), pytrace=False)


def _fields(setup, rank, daemons):
    hosting = setup.hosting_of(rank)
    fields = {"link": setup.link_of(rank), **_TIMEOUTS}
    if hosting != "embedded":
        fields["daemon"] = daemons[rank].address(hosting)
    if hosting == "remote":
        fields["token"] = TOKEN
    return fields
