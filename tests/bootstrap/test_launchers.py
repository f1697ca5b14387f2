"""`init()` under each launcher. torchrun and mpirun are real; Slurm and Kubernetes are their variables."""

import os
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml

import hcomm
from harness import TOKEN, wait_until
from hcomm._init import launchers

CHECKOUT = Path(__file__).parents[2]
EXAMPLE = CHECKOUT / "examples" / "all_reduce.py"


@pytest.fixture
def launch(cluster, tmp_path):
    """Starts any command on a node, in the checkout, with the tests' own `python`."""

    def launch(node, *command, **variables):
        path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
        shared = {"PATH": path, "TMPDIR": str(tmp_path), "HCOMM_CONNECT_TIMEOUT": "40"}
        become = "import os, sys; os.chdir(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"
        return cluster.python("-c", become, CHECKOUT, *command, prefix=node.prefix, env=shared | variables)

    return launch


def assert_sums_were_correct(size, *processes):
    assert [process.wait() for process in processes] == [0] * len(processes)
    reports = re.findall(r"rank (\d+) of (\d+): all 1,000,000 sums are correct", "".join(p.stdout for p in processes))
    assert sorted(reports) == [(str(rank), str(size)) for rank in range(size)]


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def torchrun(peers_python):
    return peers_python, "-m", "torch.distributed.run"


# Rank 0 comes late to the second attempt, so that rank 1 finds the first attempt's root info in the store.
FAILS_ONCE = f"""
import os, runpy, time
import torch.distributed
import hcomm

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    hcomm.init().barrier()
    print("the first attempt joined", flush=True)
    os._exit(1)
time.sleep(1.5 * (os.environ["RANK"] == "0"))
runpy.run_path({str(EXAMPLE)!r})
"""


def test_torchrun_on_one_node(network, launch, torchrun):
    node, _ = network.debian_pair()
    assert_sums_were_correct(2, launch(node, *torchrun, "--standalone", "--nproc-per-node=2", EXAMPLE))


def test_torchrun_on_two_nodes_needs_no_token(network, launch, torchrun):
    flags = "--nnodes=2", "--master-addr=node1", "--master-port=29500"
    agents = [
        launch(node, *torchrun, *flags, f"--node-rank={index}", f"--nproc-per-node={2 - index}", EXAMPLE)
        for index, node in enumerate(network.debian_pair())
    ]
    assert_sums_were_correct(3, *agents)


def test_torchrun_restarts_a_failed_attempt(network, launch, torchrun, tmp_path):
    script = write_program(tmp_path / "fails_once.py", FAILS_ONCE)
    node, _ = network.debian_pair()
    agent = launch(node, *torchrun, "--nproc-per-node=2", "--max-restarts=1", script)
    assert_sums_were_correct(2, agent)
    assert "the first attempt joined" in agent.stdout


@pytest.fixture
def mpirun(peers_python):
    return peers_python.with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"


def test_two_mpiruns_on_one_host_need_no_variable(network, launch, mpirun):
    node, _ = network.debian_pair()
    jobs = {size: launch(node, *mpirun, "-n", size, sys.executable, EXAMPLE) for size in (2, 3)}
    for size, job in jobs.items():
        assert_sums_were_correct(size, job)


def test_mpirun_on_two_hosts_needs_a_root_and_a_token(network, launch, mpirun, tmp_path):
    first, second = network.debian_pair()
    ssh = write_program(tmp_path / "enter-node2", f'#!/bin/sh\nshift\nexec {shlex.join(second.prefix)} sh -c "$*"\n')
    command = *mpirun, "--prtemca", "plm_ssh_agent", ssh, "--host", "node1:2,node2:1", "-n", 3

    job = launch(first, *command, sys.executable, EXAMPLE)
    assert job.wait() != 0
    assert "as under Open MPI, so init() also needs HCOMM_ROOT=HOST:PORT" in job.stderr

    exports = "-x", "HCOMM_ROOT=node1:29400", "-x", "HCOMM_TOKEN"
    assert_sums_were_correct(3, launch(first, *command, *exports, sys.executable, EXAMPLE, HCOMM_TOKEN=TOKEN))


def slurm_task(rank, size, nodes="node1", node_count=1, step=0):
    return {
        "SLURM_JOB_ID": "4711",
        "SLURM_STEP_ID": str(step),
        "SLURM_PROCID": str(rank),
        "SLURM_NTASKS": str(size),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NUM_NODES": str(node_count),
        "SLURM_STEP_NODELIST": nodes,
    }


def test_the_slurm_script_runs_its_ranks(network, launch, tmp_path):
    script = CHECKOUT / "deploy" / "slurm.sh"
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script.read_text(), re.MULTILINE))
    nodes = network.debian_pair(("node07", "node08"))
    assert int(options["nodes"]) == len(nodes)
    places = [node for node in nodes for _ in range(int(options["ntasks-per-node"]))]
    srun = ["#!/bin/bash -e", "while [[ $1 == --* ]]; do shift; done"]
    for rank, node in enumerate(places):
        variables = [f"{name}={value}" for name, value in slurm_task(rank, len(places), "node[07-08]", 2).items()]
        srun.append(f'{shlex.join([*node.prefix, "env", *variables])} "$@" & tasks+=($!)')
    write_program(tmp_path / "srun", "\n".join([*srun, 'for task in "${tasks[@]}"; do wait "$task"; done']))
    assert_sums_were_correct(len(places), launch(nodes[0], script, EXAMPLE))


def test_two_slurm_steps_on_one_node_need_no_token(cluster):
    steps = [[cluster.python(EXAMPLE, env=slurm_task(rank, 2, step=step)) for rank in range(2)] for step in range(2)]
    for tasks in steps:
        assert_sums_were_correct(2, *tasks)


def test_the_kubernetes_manifest_runs_its_ranks(network, launch):
    service, job = yaml.safe_load_all((CHECKOUT / "deploy" / "kubernetes.yaml").read_text())
    name, size, pod = job["metadata"]["name"], job["spec"]["completions"], job["spec"]["template"]["spec"]
    labels = {"batch.kubernetes.io/job-name": name, "batch.kubernetes.io/controller-uid": str(uuid.uuid4())}
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == ("Indexed", size)
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pod["subdomain"])
    assert service["spec"]["selector"].items() <= labels.items()

    def value_of(entry):
        match entry:
            case {"valueFrom": {"secretKeyRef": {"key": "token"}}}:
                return TOKEN
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return labels[re.fullmatch(r"metadata\.labels\['(.*)'\]", path)[1]]
        return entry["value"]

    (container,) = pod["containers"]
    variables = {entry["name"]: value_of(entry) for entry in container["env"]}
    assert variables["HCOMM_TOKEN"] == TOKEN
    assert variables["HCOMM_RUN_ID"] == labels["batch.kubernetes.io/controller-uid"]

    switch = network.node("switch")
    switch.run("ip link add name pods up type bridge")
    nodes = [network.node(f"{name}-{index}", f"192.0.2.{index + 1}") for index in range(size)]
    for index, node in enumerate(nodes):
        network.cable(f"eth{index}", node, node.address, switch, f"198.51.100.{index + 1}")
        switch.run(f"ip link set eth{index} master pods")
    pods = [
        launch(node, *container["command"], **variables, JOB_COMPLETION_INDEX=str(index))
        for index, node in enumerate(nodes)
    ]
    # As in a cluster, rank 0's name resolves only after it has started.
    wait_until(lambda: ":29400" in nodes[0].listening() or not pods[0].alive)
    for node in nodes:
        node.teach(f"{name}-0.{pod['subdomain']}", nodes[0].address)
    assert_sums_were_correct(size, *pods)


@pytest.fixture
def environment(monkeypatch):
    """Replaces this process's variables."""
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


BY_PRECEDENCE = [
    {"HCOMM_RANK": "1"},
    {"RANK": "2", "WORLD_SIZE": "12"},
    {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "13"},
    {"PMI_RANK": "4", "PMI_SIZE": "14", "MPI_LOCALNRANKS": "2"},
    slurm_task(5, 15),
    {"JOB_COMPLETION_INDEX": "6"},
]


@pytest.mark.parametrize("first", range(len(BY_PRECEDENCE)))
def test_the_first_source_of_a_rank_wins(environment, first):
    variables = {name: value for source in BY_PRECEDENCE[first:] for name, value in source.items()}
    rank = first + 1
    environment(variables | {"HCOMM_ROOT": "node1:7"} | ({"HCOMM_SIZE": str(10 + rank)} if rank in (1, 6) else {}))
    assert launchers.find(None, None, None)[:3] == (rank, 10 + rank, "node1:7")
    assert launchers.find(0, 3, "node2:8")[:3] == (0, 3, "node2:8")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("n[08-11]", "n08"), ("n[3,5-6],m1", "n3"), ("login,n[1-2]", "login"), ("r[1-2]n[03,07]", "r1n03")],
)
def test_a_slurm_step_meets_on_its_first_node(environment, nodes, first):
    environment(slurm_task(1, 2, nodes, 2))
    assert launchers.find(None, None, None).root.partition(":")[0] == first


def test_each_slurm_step_and_restart_is_a_run_of_its_own(environment):
    run_ids = set()
    for change in ({}, {"SLURM_JOB_ID": "4712"}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}):
        environment(slurm_task(1, 2) | change)
        run_ids.add(launchers.find(None, None, None).run_id)
    assert len(run_ids) == 4


def test_a_slurm_step_that_offers_pmi_still_knows_its_root(environment):
    environment(slurm_task(1, 2, "node[1-2]", 2) | {"PMI_RANK": "1", "PMI_SIZE": "2"})
    assert launchers.find(None, None, None).root.startswith("node1:")


PTY_STEP = slurm_task(0, 4) | {"SLURM_PTY_PORT": "40000", "PMI_RANK": "0", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("task", "size"),
    [
        ("setsid --ctty --wait bash --norc +o history -ic", 1),
        ("setsid --ctty --wait bash -c", 4),
        ("setsid --wait bash -mc", 4),
    ],
    ids=["the-shell", "a-script-under-pty", "a-step-started-from-the-shell"],
)
def test_the_shell_of_srun_pty_is_not_a_job_but_real_tasks_are(task, size):
    report = shlex.join([sys.executable, "-c", "from hcomm._init.launchers import find; print(find(*[None] * 3).size)"])
    command = [*task.split(), f"SLURM_TASK_PID=$$ {report}; true"]
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as terminal:
        variables = {"PATH": os.environ["PATH"], **PTY_STEP}
        stream = terminal if "--ctty" in task else subprocess.DEVNULL
        shown = subprocess.check_output(command, env=variables, stdin=stream, stderr=stream, timeout=60)
    assert int(shown) == size


def test_in_the_shell_of_srun_pty_other_launchers_still_count(environment, monkeypatch):
    environment(PTY_STEP | {"HCOMM_ROOT": "127.0.0.1:7700"})
    monkeypatch.setattr(os, "isatty", lambda _: False)
    assert launchers.find(None, None, None)[:2] == (0, 4)  # A task in a container, of a step started from the shell.
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.delenv("HCOMM_ROOT")
    assert launchers.find(None, None, None)[:3] == (0, 1, None)
    environment(PTY_STEP | {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"})
    assert launchers.find(None, None, None)[:2] == (1, 2)
    environment(PTY_STEP | slurm_task(2, 3))
    assert launchers.find(None, None, None)[:2] == (2, 3)


def test_a_batch_script_outside_srun_is_one_rank(environment):
    environment({"SLURM_JOB_ID": "4711", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"})
    assert launchers.find(None, None, None)[:3] == (0, 1, None)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "{}", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"},
        {"PMI_RANK": "{}", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"},
    ],
    ids=["torch-without-an-agent", "mpich"],
)
def test_variables_alone_are_enough_on_one_host(cluster, network, variables):
    node = network.node("node1")
    environments = [{name: value.format(rank) for name, value in variables.items()} for rank in range(2)]
    assert_sums_were_correct(2, *(cluster.python(EXAMPLE, prefix=node.prefix, env=env) for env in environments))


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ("HCOMM_RANK=0", "needs HCOMM_SIZE .* and HCOMM_ROOT"),
        ("HCOMM_RANK=0 HCOMM_SIZE=2", "needs HCOMM_ROOT"),
        ("HCOMM_SIZE=2 HCOMM_ROOT=localhost:1", "needs HCOMM_RANK"),
        ("RANK=0", "needs WORLD_SIZE"),
        ("WORLD_SIZE=2", "needs RANK"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", "needs MASTER_ADDR and MASTER_PORT, or HCOMM_ROOT"),
        ("RANK=first WORLD_SIZE=2", "RANK='first' must be a whole number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000", "MASTER_PORT"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1 TORCHELASTIC_USE_AGENT_STORE=True", "rank=2"),
        ("OMPI_COMM_WORLD_RANK=0", "needs OMPI_COMM_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_SIZE=2", "needs OMPI_COMM_WORLD_RANK"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1", "needs HCOMM_ROOT"),
        ("PMI_RANK=0 PMI_SIZE=2", "needs HCOMM_ROOT"),
        ("SLURM_STEP_NUM_TASKS=2", "needs SLURM_PROCID"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "needs HCOMM_ROOT"),
        ("JOB_COMPLETION_INDEX=0", "needs HCOMM_SIZE"),
        ("JOB_COMPLETION_INDEX=0 HCOMM_SIZE=2", "needs HCOMM_ROOT"),
    ],
)
def test_with_only_some_variables_the_error_names_the_rest(environment, variables, complaint):
    environment(pair.split("=") for pair in variables.split())
    with pytest.raises(hcomm.InvalidArgumentError, match=complaint):
        hcomm.init()
