"""The torch.distributed backend. Ranks run in the environment that has torch; their programs are in ranks/."""

import re
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parents[1]
CHECKOUT = TESTS.parent
SUITE_SAMPLE = ["test_DistributedDataParallelCPU", "test_all_gather_coalesced_with_empty", "test_send_recv_any_source"]

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def python(cluster, peers_python):
    def start(*args, prefix=(), **variables):
        become = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
        return cluster.python("-c", become, peers_python, *args, prefix=prefix, env=variables)

    return start


def output_of(process):
    assert process.wait(300) == 0, process.stderr[-6000:]
    return process.stdout


def test_every_call_gives_what_gloo_gives(python, tmp_path):
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"
    job = python("-m", "torch.distributed.run", *flags, TESTS / "torch_backend" / "ranks" / "calls.py", tmp_path)
    assert output_of(job).count("all is well") == 3
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("hosting", [[], ["--daemons"]], ids=["embedded", "daemons"])
def test_ddp_zero_dtensor_and_checkpoints_work(python, cluster, tmp_path, hosting):
    program = TESTS / "torch_backend" / "ranks" / "training.py", tmp_path, cluster.free_address()
    assert output_of(python("-m", "hcomm", "run", "-n", 2, *hosting, *program)).count("all is well") == 2


def test_the_example_trains_as_it_does_over_gloo(python):
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", CHECKOUT / "examples" / "train_ddp.py"
    jobs = [python("-m", "torch.distributed.run", *flags, "--backend", backend) for backend in ("hcomm", "gloo")]
    ours, theirs = (np.array(re.findall(r"loss (\S+)", output_of(job)), float) for job in jobs)
    assert len(ours) == 40 and ours[-1] < ours[0] / 4
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


# Rank 0 comes late to the second attempt, so that the others find the first attempt's root info in the store.
FAILS_ONCE = """
import os, time, torch, torch.distributed as dist
again = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
time.sleep(2 * (again and os.environ["RANK"] == "0"))
dist.init_process_group("hcomm")
dist.all_reduce(total := torch.tensor([dist.get_rank() + 1 + 10 * again]))
print("sum", total.item(), flush=True)
if not again:
    dist.barrier()
    os._exit(1)
"""


def test_two_hosts_need_no_setting_and_a_restart_meets_only_its_own_ranks(python, network, tmp_path):
    (script := tmp_path / "fails_once.py").write_text(FAILS_ONCE)
    flags = "--nnodes=2", "--master-addr=node1", "--master-port=29500", "--max-restarts=1"
    agents = [
        python("-m", "torch.distributed.run", *flags, f"--node-rank={index}", script, prefix=node.prefix)
        for index, node in enumerate(network.debian_pair())
    ]
    assert [re.findall(r"sum (\d+)", output_of(agent)) for agent in agents] == [["3", "23"]] * 2


def test_a_sample_of_torchs_own_suite_passes(python):
    suite = python(TESTS / "torch_backend" / "suite.py", *SUITE_SAMPLE)
    output_of(suite)
    assert f"Ran {len(SUITE_SAMPLE)} tests" in suite.stderr
