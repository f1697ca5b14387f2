"""The environment variables of spawned ranks."""

import os
import re

from hcomm_proto.ipc.cores import threads_per_rank

# These give the caller's place in its own job. A rank that called `init` with them would claim that place.
_LAUNCHER_VARIABLE = re.compile(
    r"HCOMM_(RANK|SIZE|ROOT|RUN_ID)|RANK_(ID|SIZE|TABLE_FILE)|JOB_COMPLETION_INDEX|SLURM_(PROCID|STEP_NUM_TASKS)"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|MPI_LOCAL(NRANKS|RANKID)|(TORCHELASTIC|OMPI_COMM_WORLD|PMIX?)_\w+"
)


def of_ranks(n_ranks: int) -> dict[str, str]:
    """This process's variables, without a launcher's, and with a share of the cores for each rank's threads."""
    # OpenBLAS, MKL and BLIS all read this one, unless their own is set.
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(n_ranks))}
    inherited = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)}
    return defaults | inherited | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
