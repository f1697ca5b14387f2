"""`spawn`, from a test, a script and a notebook."""

import asyncio
import os
import signal
import sys
import textwrap
import threading
import time

import jupyter_client.manager
import numpy as np
import psutil
import pytest

import hcomm
from harness import DEADLINE_S, Setup, raises, wait_until
from hcomm import spawn

pytestmark = pytest.mark.timeout(4 * DEADLINE_S)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_and_output_come_by_rank_whatever_launcher_started_the_caller(cluster, monkeypatch, capsys):
    class Report:
        def __init__(self, **fields):
            vars(self).update(fields)

    def work(comm, x):
        print(f"é from {comm.rank}\nunfinished", end="")
        os.write(2, b"written \xff\n")
        with hcomm.init() as alone:
            sizes = alone.size, comm.size
        x *= comm.rank + 1
        comm.stream().all_reduce(x)  # Nobody waits for it.
        threads = os.environ["OMP_NUM_THREADS"]
        return Report(rank=comm.rank, sizes=sizes, x=x, name=comm.name, threads=threads, draw=np.random.random())

    launched = {"HCOMM_RANK": "5", "HCOMM_SIZE": "8", "HCOMM_ROOT": cluster.free_address(), "RANK": "5"}
    launched |= {"WORLD_SIZE": "8", "PMI_RANK": "5", "PMI_SIZE": "8", "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"}
    launched |= {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8", "RANK_ID": "5", "RANK_SIZE": "8"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    x = np.arange(300_000)
    reports = spawn(work, 3, x, config=hcomm.Config(name="spawned"))
    for rank, report in enumerate(reports):
        assert (type(report), report.rank, report.sizes, report.name) == (Report, rank, (1, 3), "spawned")
        np.testing.assert_array_equal(report.x, 6 * x)
        assert 1 <= int(report.threads) <= max(len(os.sched_getaffinity(0)) // 3, 1)
    assert len({report.draw for report in reports}) == 3
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[{r}] {text}" for r in range(3) for text in ("unfinished", f"é from {r}")]
    assert sorted(err.splitlines()) == [f"[{rank}] written \ufffd" for rank in range(3)]


def test_ranks_use_a_separate_daemon_and_the_threads_that_the_user_chose(cluster, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    (config,) = cluster.configs(Setup(1, "tcp", "remote"))
    results = spawn(lambda comm: (comm.all_reduce(comm.rank + 1), os.environ["OMP_NUM_THREADS"]), 2, config=config)
    assert results == [(3, "7")] * 2


def test_the_first_cause_is_raised_and_a_busy_rank_is_killed(tmp_path):
    class OwnError(Exception):
        pass

    def work(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        if comm.rank == 2:
            threading.Thread(target=time.sleep, args=[1000]).start()
            comm.abort("giving up")
            wait_until(lambda: (tmp_path / "failed").exists())
            raise OwnError("no such batch")
        if comm.rank == 1:
            time.sleep(1000)
        try:
            comm.barrier()
        except hcomm.PeerLostError as error:
            (tmp_path / "failed").touch()
            raise RuntimeError("a step failed") from error

    with pytest.raises(OwnError, match="no such batch") as caught:
        spawn(work, 3)
    (note,) = caught.value.__notes__
    assert note.startswith("Raised on rank 2:\nTraceback")
    assert 'raise OwnError("no such batch")' in note
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.glob("[0-9]*")] == [False] * 3


def raise_unpicklable():
    raise ValueError(threading.Lock())


@pytest.mark.parametrize(
    "end, error_type, text",
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), hcomm.PeerLostError, "rank 1 was killed by signal 9"),
        (lambda: os._exit(0), hcomm.PeerLostError, "rank 1 exited with code 0"),
        (lambda: sys.exit(3), hcomm.HcommError, "rank 1 raised SystemExit: 3"),
        (raise_unpicklable, hcomm.HcommError, "rank 1 raised ValueError: <unlocked"),
    ],
    ids=["killed", "os._exit", "sys.exit", "unpicklable"],
)
def test_a_rank_that_ends_with_no_exception_to_pass_on_is_named(end, error_type, text):
    def work(comm):
        comm.barrier()
        return end() if comm.rank == 1 else comm.barrier()

    with pytest.raises(error_type, match=text) as caught:
        spawn(work, 2)
    assert (type(caught.value), caught.value.ranks) == (error_type, (1,))


def test_bad_arguments_and_results_are_refused():
    with raises(hcomm.InvalidArgumentError, "callable"):
        spawn(2, print)
    with raises(hcomm.InvalidArgumentError, "async def"):
        spawn(asyncio.sleep, 2)
    with raises(hcomm.InvalidArgumentError, "n_ranks"):
        spawn(print, 1.5)
    with pytest.raises(hcomm.InvalidArgumentError):
        spawn(print, 0)
    with raises(hcomm.InvalidArgumentError, "hcomm.Config"):
        spawn(print, 1, config={})
    with raises(hcomm.InvalidArgumentError, "cannot be pickled"):
        spawn(print, 1, threading.Lock())
    with raises(hcomm.InvalidArgumentError, "result cannot be pickled"):
        spawn(lambda comm: threading.Lock(), 1)


SENDS_ITS_OWN_CLASSES = """
import dataclasses, enum, functools, hcomm
class Point: pass
earlier = Point()
class Color(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    x: int
def double(x): return 2 * x
def run():
    class Local(int): pass
    def work(unused, comm):
        return comm.all_gather_object((Point(comm.rank), Color.RED, Local(7), double))[1 - comm.rank], earlier
    (point, color, local, function), _ = hcomm.spawn(functools.partial(work, None), 2)[0]
    print(point == Point(1), color is Color.RED, type(local) is Local, function(4))
run()
"""
LOADS_BY_PATH = """
import sys, types
module = sys.modules["by.path"] = types.ModuleType("by.path")
exec(sys.argv[1], vars(module))
"""


@pytest.mark.parametrize("loader", [[], [LOADS_BY_PATH]], ids=["__main__", "loaded by path"])
def test_ranks_send_each_other_objects_of_classes_that_they_could_not_import(cluster, loader):
    process = cluster.python("-c", *loader, SENDS_ITS_OWN_CLASSES)
    assert (process.wait(), process.stdout) == (0, "True True True 8\n"), process.stderr


def test_a_module_that_ranks_cannot_import_is_sent_and_one_that_spawns_on_import_is_refused(cluster, tmp_path):
    (tmp_path / "eager.py").write_text("from hcomm import spawn\ndef work(comm): pass\nspawn(work, 1)\n")
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import sys, types
        from hcomm import spawn
        module = sys.modules["by_path"] = types.ModuleType("by_path")
        exec("def work(comm): return comm.all_gather_object(comm.rank)", vars(module))
        print(spawn(module.work, 2))
        import eager
        """)
    )
    process = cluster.python(script)
    assert (process.wait(), process.stdout) == (1, "[[0, 1], [0, 1]]\n")
    assert "InvalidArgumentError: spawn was called by a module" in process.stderr
    process.forget_stderr()


ENDLESS = """
import os, signal, subprocess, time
from hcomm import spawn

def work(comm):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids = comm.all_gather_object(f"{os.getpid()} {os.getppid()} {subprocess.Popen(['sleep', '1000']).pid}")
    if comm.rank == 0:
        print(*pids)
    time.sleep(1000)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    spawn(work, 2)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_the_callers_end_is_that_of_all_ranks_and_their_children(cluster, number):
    caller = cluster.python("-c", ENDLESS)
    wait_until(lambda: caller.stdout.endswith("\n"))
    pids = [int(word) for word in caller.stdout.split()[1:]]
    assert len(pids) == 6
    psutil.Process(pids[1]).parent().send_signal(number)
    assert caller.wait() == (0 if number == signal.SIGINT else -number)
    assert caller.stdout.endswith("interrupted\n") == (number == signal.SIGINT)
    wait_until(lambda: all(map(has_ended, pids)))


def test_a_notebook_shows_output_and_tracebacks_and_can_be_interrupted(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = jupyter_client.manager.KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    client = manager.client()

    def run(cell, on_text=lambda text: None):
        texts = []

        def note(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_text(texts[-1])

        reply = client.execute_interactive(cell, output_hook=note, stop_on_error=False, timeout=DEADLINE_S)
        return reply["content"], "".join(texts)

    try:
        client.start_channels()
        client.wait_for_ready(DEADLINE_S)
        run("import os, time\nfrom hcomm import spawn\nscale = 10")
        run("def work(comm, bad):\n    print('hello')\n    return comm.all_reduce(scale // (comm.rank != bad))")

        reply, _ = run("spawn(work, 2, 1)")
        assert reply["ename"] == "ZeroDivisionError"
        assert all(text in "".join(reply["traceback"]) for text in ("Raised on rank 1", "comm.rank != bad"))

        endless = "spawn(lambda comm: (print(os.getpid()), time.sleep(1000)), 1)"
        reply, text = run(endless, lambda _: manager.interrupt_kernel())
        assert reply["ename"] == "KeyboardInterrupt"
        assert not psutil.pid_exists(int(text.split()[1]))

        reply, text = run("print(spawn(work, 2, None))")
        assert sorted(text.splitlines()) == ["[0] hello", "[1] hello", "[20, 20]"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
