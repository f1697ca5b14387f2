"""The manual's recipes that need only torch. heavy_frameworks.py has the rest."""

import pytest

from torch_backend import recipes


@pytest.mark.timeout(recipes.DEADLINE_S + 60)
def test_fsdp2_and_pipelining_train_as_they_do_over_gloo(cluster, peers_python, tmp_path):
    shards, stages = recipes.Runner(cluster, peers_python, tmp_path).compare_with_gloo(recipes.NEED_ONLY_TORCH)
    # The first layer's 7 rows of 5 weights are split unevenly, and the second's 2 rows of 8 evenly.
    assert [len(shard["weights"]) for shard in shards] == [4 * 5 + 8, 3 * 5 + 8]
    assert [stage["loss"] > 0 for stage in stages] == [False, True]


def test_every_sample_of_the_page_has_a_test():
    tested = [*recipes.NEED_ONLY_TORCH, *recipes.REPLICATING, recipes.RAY_TRAIN, recipes.RAY_COLLECTIVES]
    assert sorted(heading for heading, _ in recipes.SAMPLES) == sorted(tested)
