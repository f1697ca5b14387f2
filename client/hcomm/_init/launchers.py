"""Finds this process's place in its job from what the launcher left in the environment."""

import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.net.address import Address
from hcomm_proto.root_info import RootInfo
from hcomm_proto.topology.table import RankTable

# For jobs that name no port: below the ports that the kernel hands out, and below torch's.
JOB_PORTS = range(20000, 29400)
_LOOPBACK = "127.0.0.1"


class Store(NamedTuple):
    """The address of torchrun's store, and the name by which the other ranks reach rank 0's host."""

    address: Address
    root_host: str


class Launch(NamedTuple):
    """This process's place in a job, and where the ranks rendezvous. A job of one rank needs no root."""

    rank: int
    size: int
    root: RootInfo | str | Store | None
    run_id: str = ""


class TableLaunch(NamedTuple):
    """The same, for a job that a rank table describes."""

    table: RankTable | str | os.PathLike[str]
    rank: int
    size: int | None
    root: RootInfo | str | None


class _Launcher(NamedTuple):
    """The environment variables that one kind of launcher sets."""

    name: str
    rank_variable: str
    size_variable: str
    # Together they tell one run from the next at the same address.
    run_variables: tuple[str, ...]
    # From the size and the run's id. None if the launcher does not say.
    find_root: Callable[[int, str], str | Store | None]
    # Set only under this launcher, where the rank's variable is also set elsewhere.
    marker: str = ""
    # Whether srun may be what set the variables.
    may_be_srun: bool = False


def _torchrun_root(size: int, run_id: str) -> str | Store | None:
    host, port = _text("MASTER_ADDR").strip("[]"), _number("MASTER_PORT")
    if not host or port is None:
        return None
    if not 0 < port < 65536:
        raise InvalidArgumentError(f"MASTER_PORT={port} must be a port, from 1 to 65535")
    root_host = _LOOPBACK if _number("LOCAL_WORLD_SIZE") == size else host
    if _text("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return Store(Address(host, port), root_host)
    return str(Address(root_host, port + 1))  # torch.distributed may want the port itself.


def _mpi_root(size: int, run_id: str) -> str | None:
    on_one_host = size in (_number("OMPI_COMM_WORLD_LOCAL_SIZE"), _number("MPI_LOCALNRANKS"))
    # MPICH names no job, but one proxy starts all of a host's ranks.
    return _job_address(_LOOPBACK, run_id or str(os.getppid())) if on_one_host else None


def _slurm_root(size: int, run_id: str) -> str | None:
    if _number("SLURM_STEP_NUM_NODES") == 1:
        return _job_address(_LOOPBACK, run_id)
    # Task 0 is on the first node of a list such as "rack[1-2]-node[03,07-09],login".
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", _text("SLURM_STEP_NODELIST")).partition(",")[0]
    return _job_address(first_node, run_id) if first_node else None


_SLURM_RUN = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID",), _torchrun_root),
    _Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",), _mpi_root),
    _Launcher("MPICH", "PMI_RANK", "PMI_SIZE", (), _mpi_root, marker="MPI_LOCALNRANKS"),
    # A batch script has SLURM_PROCID too, but is one process.
    _Launcher(
        "Slurm",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        _SLURM_RUN,
        _slurm_root,
        marker="SLURM_STEP_NUM_TASKS",
        may_be_srun=True,
    ),
    # After Slurm, which may set these too, and knows the root.
    _Launcher("an MPI launcher", "PMI_RANK", "PMI_SIZE", (), _mpi_root, may_be_srun=True),
    _Launcher("an Indexed Job", "JOB_COMPLETION_INDEX", "HCOMM_SIZE", (), lambda size, run_id: None),
)


def find(rank: int | None, size: int | None, root: RootInfo | str | None) -> Launch | TableLaunch:
    """Fills in what `init` was not given: from hcomm's variables, then a launcher's, then HCCL's."""
    rank = _number("HCOMM_RANK") if rank is None else rank
    size = _number("HCOMM_SIZE") if size is None else size
    root = own_root() if root is None else root
    in_slurm_shell = _is_in_slurm_shell()
    possible = [each for each in _LAUNCHERS if not (in_slurm_shell and each.may_be_srun)]
    present = (each for each in possible if _text(each.rank_variable) and _text(each.marker or each.rank_variable))
    if rank is None and (launcher := next(present, None)):
        return _launched_by(launcher, size, root)
    if (rank is None or size is None or root is None) and (table := _text("RANK_TABLE_FILE")):
        if (rank := _number("RANK_ID") if rank is None else rank) is None:
            raise InvalidArgumentError("RANK_TABLE_FILE is set, so init() also needs RANK_ID")
        return TableLaunch(table, rank, _number("RANK_SIZE") if size is None else size, root)
    if rank is None and size is None and root is None:
        if _text("RANK_ID"):
            raise InvalidArgumentError("RANK_ID is set, so init() also needs RANK_TABLE_FILE")
        if _number("RANK_SIZE") not in (None, 1):
            raise InvalidArgumentError("RANK_SIZE is set, so init() also needs RANK_TABLE_FILE and RANK_ID")
        from_srun = {each.size_variable for each in _LAUNCHERS if each not in possible}
        for each in _LAUNCHERS:
            if each.size_variable not in from_srun and _number(each.size_variable) not in (None, 1):
                raise InvalidArgumentError(f"{each.size_variable} is set, so init() also needs {each.rank_variable}")
        return Launch(0, 1, None)
    if rank is None or size is None or (root is None and size != 1):
        values = {"rank": rank, "size": size, "root": root}
        missing = " and ".join(f"HCOMM_{name.upper()} (or {name}=)" for name, value in values.items() if value is None)
        given = " and ".join(name for name, value in values.items() if value is not None)
        raise InvalidArgumentError(f"init() has its {given}, but also needs {missing}")
    return Launch(rank, size, root, own_run_id())


def own_root() -> str | None:
    return _text("HCOMM_ROOT") or None


def own_run_id() -> str:
    return _text("HCOMM_RUN_ID")


def _is_in_slurm_shell() -> bool:
    """Whether this process was started from the shell of `srun --pty bash`, and so is not one of the step's tasks.

    SLURM_PTY_PORT alone does not tell: `srun --pty python` sets it too, and a step that is started from the shell
    inherits it. The shell is a task that has a terminal, and that gives each command a process group of its own.
    """
    if not _text("SLURM_PTY_PORT") or _text("SLURM_PROCID") != "0":
        return False
    try:
        status = Path(f"/proc/{_number('SLURM_TASK_PID')}/stat").read_bytes()
    except OSError:  # The task is out of sight, as from a container. The tasks of a later step have no terminal.
        return os.isatty(0)
    _state, _parent, group, _session, terminal = status.rpartition(b")")[2].split()[:5]
    return int(terminal) != 0 and int(group) != os.getpgrp()


def _launched_by(launcher: _Launcher, size: int | None, root: RootInfo | str | None) -> Launch:
    rank = _number(launcher.rank_variable)
    size = _number(launcher.size_variable) if size is None else size
    under = f"{launcher.rank_variable} is set, as under {launcher.name}, so init() also needs"
    if rank is None or size is None:
        raise InvalidArgumentError(f"{under} {launcher.size_variable}")
    run_id = own_run_id() or "/".join(filter(None, map(_text, launcher.run_variables)))
    if size == 1:
        return Launch(rank, size, root, run_id)
    if not (found := root or launcher.find_root(size, run_id)):
        variables = "MASTER_ADDR and MASTER_PORT, or " * (launcher.name == "torchrun")
        raise InvalidArgumentError(
            f"{under} {variables}HCOMM_ROOT=HOST:PORT on every rank, where HOST is rank 0's, and PORT is free there"
        )
    return Launch(rank, size, found, run_id)


def _job_address(host: str, job: str) -> str:
    return str(Address(host, JOB_PORTS[zlib.crc32(os.fsencode(job)) % len(JOB_PORTS)]))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str) -> int | None:
    try:
        return int(text) if (text := _text(variable)) else None
    except ValueError:
        raise InvalidArgumentError(f"{variable}={text!r} must be a whole number") from None
