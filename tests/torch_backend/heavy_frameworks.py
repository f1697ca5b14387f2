"""The frameworks that are too heavy for CI. `make test-frameworks` names this file, which `make test` does not find."""

import re
import subprocess
import tempfile

import pytest

from torch_backend import recipes

pytestmark = pytest.mark.timeout(recipes.DEADLINE_S + 60)

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, Ray then takes loopback without looking for its address.
    "RAY_ADDRESS": "local",  # It starts a cluster of its own, even if the machine has one.
}


@pytest.fixture
def runner(cluster, peers_python, network, tmp_path):
    """Its programs have only loopback, and must not even try another address."""
    node = network.node("node1")
    node.teach("node1", "127.0.0.1")
    # Without this file in the home directory, Ray asks the clouds' metadata servers where it is, whatever is set.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:  # Ray's sockets need a short path.
        variables = OFFLINE | {"HOME": str(tmp_path), "RAY_TMPDIR": short_path}
        yield recipes.Runner(cluster, peers_python, tmp_path, node.prefix, variables)
        node.kill_processes()
    counters = subprocess.check_output([*node.prefix, "nstat", "-asz", "IpOutNoRoutes"], text=True)
    assert re.findall(r"IpOutNoRoutes +(\d+)", counters) == ["0"], "a program tried an address outside its host"


@pytest.mark.parametrize("heading", recipes.REPLICATING)
def test_a_framework_trains_as_it_does_over_gloo(runner, heading):
    ((first, second),) = runner.compare_with_gloo([heading])
    assert first == second and first["loss"] > 0


def test_ray_train_trains_as_it_does_over_gloo(runner):
    ((result,),) = runner.compare_with_gloo([recipes.RAY_TRAIN], torchrun=False)
    assert result["loss"] > 0


def test_the_sample_of_rays_collectives_adds_up(runner):
    assert "[[10, 12, 14], [10, 12, 14]]" in runner.output_of("-c", dict(recipes.SAMPLES)[recipes.RAY_COLLECTIVES])


def test_each_of_rays_collectives_gives_what_gloo_gives(runner):
    assert "all is well" in runner.output_of(recipes.PROGRAMS / "ray_collectives.py")


def test_every_actor_holds_the_trainers_weights_after_one_is_killed_and_one_joins(runner):
    output = runner.output_of(recipes.CHECKOUT / "examples" / "ray_weight_sync.py")
    reports = re.findall(r"^(.+) has step (\d+), weights (\w+)$", output, re.MULTILINE)
    (_, *at_kill), *at_end = reports
    assert [name for name, *_ in reports] == ["actor 0", "the trainer", "actor 1", "actor 2"]
    ((step, digest),) = {(step, digest) for _, step, digest in at_end}
    assert int(step) > int(at_kill[0]) > 0 and digest != at_kill[1]
    assert re.search(r"^actors over time: 0, 1, 2, 1, 2$", output, re.MULTILINE), output


LOSES_EVERYONE = """
import runpy, sys, ray, hcomm
example = runpy.run_path(sys.argv[1])
ray.init()
trainer = example["Trainer"].remote()
root_info = ray.get(trainer.get_root_info.remote())
trainer.train.remote()
actor, following = example["start_actor"](root_info)
ray.kill(actor)
ray.wait([following])
actor, following = example["start_actor"](root_info)
ray.kill(trainer)
try:
    ray.get(following)
except hcomm.PeerLostError as error:
    print("lost", error.cause.ranks, "at", ray.get(actor.describe.remote()))
"""


def test_the_trainer_outlives_its_only_actor_and_an_actor_keeps_its_weights_without_the_trainer(runner):
    output = runner.output_of("-c", LOSES_EVERYONE, recipes.CHECKOUT / "examples" / "ray_weight_sync.py")
    assert re.search(r"^lost \(0,\) at step [1-9]", output, re.MULTILINE), output
