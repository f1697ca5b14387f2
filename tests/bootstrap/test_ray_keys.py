"""How `hcomm.ray` uses Ray's key-value store. Ray takes long to start, so a dictionary stands in for it here."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from harness import DEADLINE_S

# It is rank 0 of a group, and is killed once it has published its root info.
KILLED_WHILE_JOINING = """
import os, signal, sys
sys.path.insert(0, sys.argv[1])
from bootstrap.test_ray_keys import join_with

def publish(key, value):
    print(key, value.hex(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

join_with({}, put=publish)(2, 0, "pair")
"""


def join_with(store, *, put=None, get=None):
    """`hcomm.ray`'s `join`, over `store`."""
    key_value = SimpleNamespace(
        _internal_kv_put=put or store.__setitem__,
        _internal_kv_get=get or store.get,
        _internal_kv_exists=store.__contains__,
        _internal_kv_del=store.pop,
    )
    util = SimpleNamespace(collective=None, get_node_ip_address=lambda: "127.0.0.1")
    sys.modules |= {
        "ray": SimpleNamespace(util=util, get_runtime_context=lambda: SimpleNamespace(namespace="test")),
        "ray.util": util,
        "ray.util.collective.collective_group.base_collective_group": SimpleNamespace(BaseGroup=object),
        "ray.util.collective.types": SimpleNamespace(ReduceOp=SimpleNamespace(SUM=0, PRODUCT=1, MIN=2, MAX=3)),
        "ray.experimental.internal_kv": key_value,
    }
    from hcomm.ray._joining import join

    return join


def join_after_reading_the_stale_key(key, value):
    store, was_read = {key: value}, threading.Event()

    def get(key):
        found = store.get(key)
        was_read.set()
        return found

    join = join_with(store, get=get)

    def take_part(rank):
        assert rank or was_read.wait(DEADLINE_S)
        with join(2, rank, "pair") as comm:
            return comm.all_reduce(rank + 1)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(take_part, range(2))), store


def test_a_group_is_made_in_spite_of_the_key_that_a_killed_rank_0_left(cluster, request):
    killed = cluster.python("-c", KILLED_WHILE_JOINING, request.path.parents[1])
    assert killed.wait() == -9, killed.stderr
    key, value = killed.stdout.split()
    assert cluster.call(join_after_reading_the_stale_key, key, bytes.fromhex(value), fresh=True) == ([3, 3], {})
