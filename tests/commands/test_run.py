"""`hcomm run`, with real processes and signals."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from hcomm.cli.launcher import REPORT_GRACE_S
from hcomm_proto.ipc.cores import find_quota

HCOMM = [sys.executable, "-m", "hcomm"]
PRELUDE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['HCOMM_RANK'])\n"
DEADLINE_S = 60


@pytest.fixture
def job_tmp(tmp_path):
    """The jobs' TMPDIR, too long for a plain Unix socket path."""
    path = tmp_path / ("t" * 150)
    path.mkdir()
    return path


@pytest.fixture
def start(tmp_path, job_tmp):
    """Starts `hcomm run OPTIONS script ARGS`. Afterwards, nothing of any job may be left."""
    launchers = []

    def default_signals():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)

    def start(source, *options, args=(), env=(), **popen):
        script = tmp_path / f"script{len(launchers)}.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("HCOMM_", "PYTHONUNBUF"))}
        launchers.append(
            subprocess.Popen(
                [*HCOMM, "run", *options, script, *args],
                env={**clean, "TMPDIR": str(job_tmp), **dict(env)},
                cwd=tmp_path,
                preexec_fn=default_signals,
                bufsize=0,
                **{**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), "start_new_session": True, **popen},
            )
        )
        return launchers[-1]

    def processes():
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TMPDIR") == str(job_tmp)]

    yield start
    try:
        wait_until(lambda: not processes(), 10)
        assert not list(job_tmp.iterdir())
    finally:
        for process in processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for launcher in launchers:
            with launcher:
                pass


def wait_until(condition, timeout_s=DEADLINE_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finish(launcher, stdin=None):
    stdout, stderr = launcher.communicate(stdin, timeout=DEADLINE_S)
    return launcher.returncode, sorted((stdout or b"").splitlines()), (stderr or b"").decode()


def read_lines(launcher, count):
    return sorted(launcher.stdout.readline() for _ in range(count))


def hcomm(*args, **keywords):
    return subprocess.run([*HCOMM, *args], capture_output=True, text=True, timeout=DEADLINE_S, **keywords)


def test_the_example_checks_its_sums():
    result = hcomm("run", "-n", "4", Path(__file__).parents[2] / "examples/all_reduce.py")
    assert (result.returncode, result.stderr) == (0, "")
    expected = [f"[{rank}] rank {rank} of 4: all 1,000,000 sums are correct" for rank in range(4)]
    assert sorted(result.stdout.splitlines()) == expected


def test_two_jobs_at_once_each_join_twice_with_and_without_daemons(start):
    source = """
        import hcomm
        for turn in (1, 2):
            with hcomm.init() as comm:
                print(int(comm.all_reduce(turn * (comm.rank + 1))), os.environ.get("HCOMM_DAEMON", "none")[-6:])
    """
    embedded, separate = start(source, "-n", "2"), start(source, "-n", "2", "--daemons")
    assert finish(embedded) == (0, [b"[0] 3 none", b"[0] 6 none", b"[1] 3 none", b"[1] 6 none"], "")
    assert finish(separate) == (0, [b"[0] 3 0.sock", b"[0] 6 0.sock", b"[1] 3 1.sock", b"[1] 6 1.sock"], "")


def test_ranks_get_their_arguments_and_streams(start):
    source = "print(sys.argv[1:], repr(sys.stdin.read())); print('size', os.environ['HCOMM_SIZE'], file=sys.stderr)"
    code, stdout, stderr = finish(start(source, "-n", "2", args=["-n", "--help", "a b"]), b"typed")
    assert (code, stdout) == (0, [b"[0] ['-n', '--help', 'a b'] 'typed'", b"[1] ['-n', '--help', 'a b'] ''"])
    assert sorted(stderr.splitlines()) == ["[0] size 2", "[1] size 2"]


def test_each_job_has_its_own_token_unless_one_is_set(start):
    source = "print(os.environ['HCOMM_TOKEN'])"
    jobs = [start(source, "-n", "2", env=env) for env in ({}, {}, {"HCOMM_TOKEN": "mine"})]
    [first], [second], [given] = ({line[4:] for line in finish(job)[1]} for job in jobs)
    assert first != second
    assert len(first) >= 32
    assert given == b"mine"


def test_modules_and_other_programs(tmp_path):
    (tmp_path / "greet.py").write_text("import sys; print(__name__, sys.argv[1])")
    assert hcomm("run", "-n", "1", "-m", "greet", "-x", cwd=tmp_path).stdout == "[0] __main__ -x\n"
    assert hcomm("run", "-n", "1", "sh", "-c", "echo $HCOMM_SIZE").stdout == "[0] 1\n"


def test_lines_written_in_pieces_do_not_mix(start):
    source = """
        for line in range(200):
            for piece in (b"\\xff", str(rank).encode() * 30_000, b"-%d" % line, b"\\n"):
                os.write(1, piece)
        os.write(1, b"no newline")
    """
    code, stdout, _ = finish(start(source, "-n", "3"))
    lines = [b"[%d] \xff%s-%d" % (rank, b"%d" % rank * 30_000, line) for rank in range(3) for line in range(200)]
    assert code == 0
    assert stdout == sorted(lines + [b"[%d] no newline" % rank for rank in range(3)])


def test_huge_lines_arrive_whole_under_the_right_label(start):
    code, stdout, _ = finish(start("print('ab'[rank] * 20_000_000)", "-n", "2"))
    assert code == 0
    for label, letter in ((b"[0] ", b"a"), (b"[1] ", b"b")):
        assert b"".join(line[4:] for line in stdout if line.startswith(label)) == letter * 20_000_000


def test_a_prompt_appears_before_its_line_ends(start):
    launcher = start("print('hello', input('name? '))", "-n", "1")
    assert launcher.stdout.read(100) == b"[0] name? "
    assert finish(launcher, b"you\n") == (0, [b"hello you"], "")


def test_a_closed_pipe_ends_the_job_quietly(start):
    launcher = start("for _ in range(6000): print('more'); time.sleep(0.01)", "-n", "2")
    launcher.stdout.readline()
    launcher.stdout.close()
    assert launcher.wait(30) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == b""


def test_output_that_cannot_be_written_is_a_failure(start):
    with open("/dev/full", "wb") as full:
        code, _, stderr = finish(start("print('lost')", "-n", "1", stdout=full))
    assert code == 1
    assert "No space left on device" in stderr


def test_a_failure_stops_stubborn_ranks_and_their_children(start):
    source = """
        if rank == 1:
            while not os.path.exists("stubborn"):
                time.sleep(0.01)
            sys.exit(7)
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 100"])
        signal.signal(signal.SIGTERM, lambda *_: print("not leaving"))
        open("stubborn", "w").close()
        time.sleep(100)
    """
    expected_stderr = "hcomm: rank 1 exited with code 7\nhcomm: stopping rank 0\n"
    assert finish(start(source, "-n", "2")) == (7, [b"[0] not leaving"], expected_stderr)


def test_the_peers_of_a_killed_rank_report_it(start):
    source = """
        import hcomm
        with hcomm.init() as comm:
            comm.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            comm.barrier()
    """
    code, _, stderr = finish(start(source, "-n", "2"))
    assert code == 128 + signal.SIGKILL
    assert "hcomm: rank 1 was killed by signal 9" in stderr
    assert any(line.startswith("[0] ") and "PeerLostError" in line for line in stderr.splitlines())


def test_the_rank_at_fault_is_blamed_even_if_its_peer_exits_sooner(start):
    source = """
        import hcomm, psutil
        comm = hcomm.init()
        peer = psutil.Process(int(comm.all_gather_object(os.getpid())[0]))
        if rank == 0:
            comm.barrier()
        comm.abort("bad data")
        while peer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        os._exit(5)
    """
    code, _, stderr = finish(start(source, "-n", "2"))
    assert code == 5
    assert stderr.endswith("hcomm: first failure: rank 1 exited with code 5\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_each_rank_once(start, number):
    source = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("waiting")
        signal.sigwait([{number}])
        print("twice" if signal.sigtimedwait([{number}], 0.3) else "once")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [{number}])
        signal.signal({number}, signal.SIG_DFL)
        signal.raise_signal({number})
    """
    launcher = start(source, "-n", "2")
    read_lines(launcher, 2)
    os.killpg(launcher.pid, number)  # As a terminal does.
    assert finish(launcher) == (128 + number, [b"[0] once", b"[1] once"], "")


def pause(launcher, process_count):
    """Presses Ctrl-Z, and waits until the launcher and that many of its processes have stopped."""
    os.killpg(launcher.pid, signal.SIGTSTP)
    top = psutil.Process(launcher.pid)
    wait_until(lambda: top.status() == psutil.STATUS_STOPPED)
    wait_until(lambda: [each.status() for each in top.children(True)].count(psutil.STATUS_STOPPED) == process_count)


# As a shell starts it. In a session of its own, the launcher's group would be orphaned, and could not be stopped.
AS_A_SHELL_JOB = {"start_new_session": False, "process_group": 0}


def test_ctrl_z_stops_ranks_daemons_and_children_and_they_go_on_unharmed(start):
    source = """
        import hcomm
        subprocess.Popen(["sleep", "100"])
        with hcomm.init() as comm:
            comm.barrier()
            print("up")
            if rank == 0:
                input()
            print(comm.all_reduce(rank + 1))
    """
    launcher = start(source, "-n", "2", "--daemons", **AS_A_SHELL_JOB)
    read_lines(launcher, 2)
    for _ in range(2):
        pause(launcher, 6)
        launcher.send_signal(signal.SIGCONT)
        children = psutil.Process(launcher.pid).children(recursive=True)
        wait_until(lambda children=children: all(each.status() != psutil.STATUS_STOPPED for each in children))
    assert finish(launcher, b"\n") == (0, [b"[0] 3", b"[1] 3"], "")


def test_a_pause_does_not_use_up_a_grace_period(start):
    source = """
        if rank == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
            open("ready", "w").close()
            signal.sigwait([signal.SIGCONT])
            time.sleep(0.2)
            print("reported")
        else:
            while not os.path.exists("ready"):
                time.sleep(0.01)
            sys.exit(7)
    """
    launcher = start(source, "-n", "2", **AS_A_SHELL_JOB)
    assert launcher.stderr.readline() == b"hcomm: rank 1 exited with code 7\n"
    pause(launcher, 1)
    time.sleep(REPORT_GRACE_S + 0.5)
    launcher.send_signal(signal.SIGCONT)
    assert finish(launcher)[:2] == (7, [b"[0] reported"])


def test_a_launcher_that_is_killed_while_paused_leaves_nothing(start, job_tmp):
    launcher = start("print('up'); time.sleep(100)", "-n", "2", **AS_A_SHELL_JOB)
    read_lines(launcher, 2)
    pause(launcher, 2)
    launcher.kill()
    wait_until(lambda: not list(job_tmp.iterdir()))


def test_a_debugger_runs_on_the_rank_that_has_stdin(start):
    source = "breakpoint() if rank == 1 else sys.exit(len(sys.stdin.read()))\nprint('went on')"
    launcher = start(source, "-n", "2", "--stdin", "1", env={"PYTHONBREAKPOINT": ""})
    shown = b""
    while not shown.endswith(b"[1] (Pdb) "):
        more = launcher.stdout.read(1000)
        assert more, shown
        shown += more
    assert finish(launcher, b"p rank + 41\nc\n") == (0, [b"42", b"[1] (Pdb) went on"], "")


def test_ranks_get_their_share_of_threads_and_with_bind_of_cpus(start):
    source = "print(os.environ['OMP_NUM_THREADS'], *sorted(os.sched_getaffinity(0)))"
    cpus = sorted(os.sched_getaffinity(0))
    jobs = [
        start(source, "-n", "2", *options, env={"OMP_NUM_THREADS": threads})
        for options, threads in [([], ""), ([], "7"), (["--bind"], "")]
    ]
    free, chosen, bound = ([[int(word) for word in line.split()[1:]] for line in finish(job)[1]] for job in jobs)
    usable = min(len(cpus), quota.cores) if (quota := find_quota()) else len(cpus)
    assert free == [[max(1, usable // 2), *cpus]] * 2
    assert chosen == [[7, *cpus]] * 2
    assert sorted(bound[0][1:] + bound[1][1:]) == (cpus if len(cpus) > 1 else cpus * 2)
    assert all(1 <= threads <= len(own) for threads, *own in bound)


def test_a_second_signal_kills(start):
    launcher = start("signal.signal(signal.SIGINT, lambda *_: print('no')); print('up'); time.sleep(100)", "-n", "1")
    read_lines(launcher, 1)
    launcher.send_signal(signal.SIGINT)
    assert read_lines(launcher, 1) == [b"[0] no\n"]
    time.sleep(0.6)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(20) == 128 + signal.SIGKILL


def test_a_killed_launcher_leaves_nothing(start, job_tmp):
    launcher = start("subprocess.Popen(['sleep', '100']); print('up'); time.sleep(100)", "-n", "2", "--daemons")
    read_lines(launcher, 2)
    [directory] = job_tmp.iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700
    assert len(psutil.Process(launcher.pid).children(recursive=True)) >= 6
    launcher.kill()
    wait_until(lambda: not directory.exists())


def test_a_child_that_left_the_job_does_not_hold_the_launcher(start):
    launcher = start("print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)", "-n", "1")
    code, [line], _ = finish(launcher)
    os.kill(int(line[4:]), signal.SIGKILL)
    assert code == 0


def test_a_daemon_that_cannot_start_fails_the_job(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, sys\nif 'daemon' in sys.orig_argv: os._exit(3)")
    launcher = start("print('ran')", "-n", "1", "--daemons", env={"PYTHONPATH": str(tmp_path)})
    assert finish(launcher) == (3, [], "hcomm: daemon 0 exited with code 3\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", "2", "--stdin", "2", "true"], "--stdin 2 is out of range"),
        (["-n", "0", "true"], "0 is not in the range"),
        (["-n", "2", "missing.py"], "'missing.py' is neither a file"),
    ],
)
def test_bad_arguments_are_named(args, message):
    result = hcomm("run", *args)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("failing, allowed, code, lines", [(1, 1, 0, 2), (2, 1, 7, 0), (3, 3, 7, 0)])
def test_survivors_go_on_up_to_max_failures(start, failing, allowed, code, lines):
    source = f"""
        if rank < {failing}:
            sys.exit(7)
        time.sleep({3 if lines else DEADLINE_S})  # Longer than a failed job's ranks are given.
        print("done")
    """
    exit_code, stdout, _ = finish(start(source, "-n", "3", "--max-failures", str(allowed)))
    assert (exit_code, len(stdout)) == (code, lines)
