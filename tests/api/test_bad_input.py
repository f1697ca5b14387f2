"""Bad input gets an error of the right type that names the value, and loses nothing."""

import contextlib
import dataclasses
import math
import socket
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest

import hcomm
from harness import TOKEN, Setup, each_hosting, in_threads, raises, setups
from hcomm import InvalidArgumentError, NotSupportedError
from hcomm_proto.root_info import encode, find_root

alone = setups(Setup(1), Setup(1, hosting="unix"), Setup(1, hosting="remote"))


def join(size, root_info, rank, config, **fields):
    """The sum of all ranks' ones, or the error."""
    try:
        with hcomm.comm_init_root_info(size, root_info, rank, dataclasses.replace(config, **fields)) as comm:
            return comm.all_reduce(1)
    except hcomm.HcommError as error:
        return error


def assert_error(error, error_type, *words):
    with raises(error_type, *words):
        raise error if isinstance(error, Exception) else AssertionError(f"got {error!r}")


def give_bad_ranks(config):
    root_info = hcomm.get_root_info(config)
    for size, rank, named in [(2, 2, 2), (2, -1, -1), (0, 0, 0), (5000, 0, 5000), (2, 0.5, 0.5), ("2", 0, "'2'")]:
        assert_error(join(size, root_info, rank, config), InvalidArgumentError, named)
    with raises(InvalidArgumentError, -3):
        hcomm.comm_init_all(-3, config)
    assert join(1, root_info, 0, config) == 1


@alone
def test_a_rank_or_size_out_of_range(cluster, setup):
    cluster.call(give_bad_ranks, *cluster.configs(setup))


def claim_a_rank_twice(configs):
    root_info = hcomm.get_root_info(configs[0])
    with ThreadPoolExecutor() as threads:
        claims = [threads.submit(join, 2, root_info, 1, config) for config in configs[1:]]
        (refused,), (admitted,) = wait(claims, return_when=FIRST_COMPLETED)
        assert_error(refused.result(), InvalidArgumentError, "rank 1")
        assert (join(2, root_info, 0, configs[0]), admitted.result()) == (2, 2)


@each_hosting
def test_a_rank_claimed_twice_refuses_only_the_second(cluster, setup):
    cluster.call(claim_a_rank_twice, cluster.configs(setup))


def disagree(configs):
    root_info = hcomm.get_root_info(configs[0])
    for error in in_threads(lambda rank: join((17, 23)[rank], root_info, rank, configs[rank]), range(2)):
        assert_error(error, hcomm.MismatchError, 17, 23)

    for field, pair in {
        "algorithm": ("ring", "nhr"),
        "strict": (True, False),
        "buffer_size": (1 << 20, 1 << 21),
        "name": ("ours", "theirs"),
    }.items():
        root_info = hcomm.get_root_info(configs[0])
        joins = [(2, root_info, rank, dataclasses.replace(configs[rank], **{field: pair[rank]})) for rank in (0, 1)]
        for error in in_threads(lambda args: join(*args), joins):
            assert_error(error, hcomm.MismatchError, field, *pair)


@setups(Setup(2), Setup(2, hosting="unix"), Setup(2, hosting="remote"))
def test_ranks_that_disagree_on_the_size_or_a_shared_setting(cluster, setup):
    cluster.call(disagree, cluster.configs(setup))


def damage_root_info(config):
    text = str(hcomm.get_root_info(config))
    flipped = [text[:at] + "AB"[text[at] == "A"] + text[at + 1 :] for at in range(len(text))]
    cut = [text[:length] for length in range(len(text))]
    for damaged in [*flipped, *cut, text + "A", text * 2, text * 100_000, f"'{text}'", "é" * 50]:
        error = join(1, damaged, 0, config)
        assert_error(error, InvalidArgumentError, "root info")
        assert text[30:60] not in str(error)
    for address in ("127.0.0.1:", "127.0.0.1:99999", "127.0.0.1:http"):
        assert_error(join(1, address, 0, config), InvalidArgumentError, address)
    assert_error(join(1, text.encode(), 0, config), InvalidArgumentError, "bytes")
    assert join(1, text, 0, config) == 1


@alone
def test_damaged_root_info(cluster, setup):
    cluster.call(damage_root_info, *cluster.configs(setup))


def use_root_info_twice(config):
    root_info = hcomm.get_root_info(config)
    with hcomm.comm_init_root_info(1, root_info, 0, config) as comm:
        assert_error(join(1, root_info, 0, config), hcomm.ConnectError, "get_root_info")
        assert comm.all_reduce(1) == 1
    assert_error(join(1, root_info, 0, config), hcomm.ConnectError, "get_root_info")


@alone
def test_used_up_root_info(cluster, setup):
    cluster.call(use_root_info_twice, *cluster.configs(setup))


def bring_a_wrong_secret(configs):
    root_info = hcomm.get_root_info(configs[0])
    forged = encode(dataclasses.replace(find_root(root_info, "", ""), secret=bytes(32)))
    assert_error(join(2, forged, 1, configs[1]), hcomm.AuthError)
    assert in_threads(lambda rank: join(2, root_info, rank, configs[rank]), range(2)) == [2, 2]


@setups(Setup(2), Setup(2, hosting="unix"), Setup(2, hosting="remote"))
def test_root_info_with_a_wrong_secret(cluster, setup):
    cluster.call(bring_a_wrong_secret, cluster.configs(setup))


def bring_a_wrong_token(address, configs):
    with ThreadPoolExecutor() as threads:
        host = threads.submit(join, 2, address, 0, configs[0], token="the right one")
        for token in ("a wrong one", ""):
            error = join(2, address, 1, configs[1], token=token)
            assert_error(error, hcomm.AuthError, address)
            assert "wrong one" not in str(error)
        assert (join(2, address, 1, configs[1], token="the right one"), host.result()) == (2, 2)


@setups(Setup(2), Setup(2, hosting="unix"))
def test_a_wrong_token_at_a_fixed_address(cluster, setup):
    cluster.call(bring_a_wrong_token, cluster.free_address(), cluster.configs(setup))


def time_out_joining(configs):
    root_info = hcomm.get_root_info(configs[0])
    present = (0, 2, 4)
    for error in in_threads(lambda i: join(6, root_info, present[i], configs[i], connect_timeout=1), range(3)):
        assert_error(error, hcomm.CommTimeoutError, "1, 3, 5")
        assert error.ranks == (1, 3, 5)


@setups(Setup(3), Setup(3, hosting="mixed"))
def test_a_join_that_times_out_lists_the_missing_ranks(cluster, setup):
    cluster.call(time_out_joining, cluster.configs(setup))


def wait_for_an_absent_root(address, config):
    error = join(2, address, 1, config, connect_timeout=0.3)
    assert_error(error, hcomm.CommTimeoutError, address)
    assert error.ranks == (0,)


@alone
def test_a_fixed_address_where_rank_0_never_comes(cluster, setup):
    cluster.call(wait_for_an_absent_root, cluster.free_address(), *cluster.configs(setup))


def bind_a_busy_port(config):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        assert_error(join(2, f"127.0.0.1:{port}", 0, config), hcomm.ConnectError, port)
        if not config.daemon:
            with raises(hcomm.ConnectError, port):
                hcomm.get_root_info(hcomm.Config(listen=f"127.0.0.1:{port}"))
            with raises(hcomm.ConnectError, port):
                hcomm.comm_init_all(2, hcomm.Config(data_port=port, link="tcp"))
    assert join(1, f"127.0.0.1:{port}", 0, config) == 1


@alone
def test_a_port_in_use(cluster, setup):
    cluster.call(bind_a_busy_port, *cluster.configs(setup))


def reach_for_daemons(addresses):
    for address in addresses:
        config = hcomm.Config(daemon=address, token=TOKEN, connect_timeout=0.3)
        for call in (hcomm.get_root_info, hcomm.init):
            with raises(hcomm.ConnectError, address.removeprefix("unix:")):
                call(config)


def test_no_daemon_at_the_address(cluster, tmp_path):
    (tmp_path / "file").touch()
    paths = [tmp_path / "absent", tmp_path / "no" / "directory", tmp_path / "file"]
    cluster.call(reach_for_daemons, [cluster.free_address(), *(f"unix:{path}" for path in paths)])


def set_bad_variables(address):
    job = {"HCOMM_RANK": "0", "HCOMM_SIZE": "1", "HCOMM_ROOT": address}
    for name, value in [
        ("HCOMM_LINK", "rdma"),
        ("HCOMM_ALGORITHM", "fastest"),
        ("HCOMM_STRICT", "maybe"),
        ("HCOMM_BUFFER_SIZE", "1K"),
        ("HCOMM_BUFFER_SIZE", "lots"),
        ("HCOMM_TIMEOUT", "-1"),
        ("HCOMM_TIMEOUT", "nan"),
        ("HCOMM_CONNECT_TIMEOUT", "soon"),
        ("HCOMM_LIVENESS_TIMEOUT", "0"),
        ("HCOMM_DAEMON", "/no/scheme"),
        ("HCOMM_LISTEN", "two words"),
        ("HCOMM_DATA_PORT", "70000"),
        ("HCOMM_RANK", "first"),
        ("HCOMM_SIZE", "2.5"),
    ]:
        with environment(job | {name: value}), raises(InvalidArgumentError, name, value):
            hcomm.init()
    with environment(job | {"HCOMM_RANK": "-1"}), raises(InvalidArgumentError, "rank=-1"):
        hcomm.init()
    with environment({"HCOMM_RANK": "1"}), raises(InvalidArgumentError, "HCOMM_SIZE", "HCOMM_ROOT"):
        hcomm.init()
    with environment({"HCOMM_RANK": "1", "HCOMM_SIZE": "2"}), raises(InvalidArgumentError, "HCOMM_ROOT"):
        hcomm.init()


@contextlib.contextmanager
def environment(variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def test_a_bad_or_missing_variable(cluster):
    cluster.call(set_bad_variables, cluster.free_address())


@pytest.mark.parametrize(
    "field, value",
    [
        ("link", "rdma"),
        ("algorithm", 3),
        ("strict", "yes"),
        ("buffer_size", 65_535),
        ("connections", 0),
        ("connections", 17),
        ("round_trip", -1),
        ("round_trip", math.inf),
        ("timeout", 0),
        ("connect_timeout", math.nan),
        ("name", "two\nlines"),
        ("name", "n" * 128),
        ("daemon", "unix:"),
    ],
)
def test_a_bad_config_field(field, value):
    with raises(InvalidArgumentError, field, repr(value)):
        hcomm.Config(**{field: value})


def pass_bad_arguments(comm):
    x = np.arange(6, dtype=np.float32)
    read_only = np.broadcast_to(x, 6)
    objects = np.array([None] * 6)

    def wrong(count, dtype=np.float32):
        return np.zeros(count, dtype)

    for call, error_type, *words in [
        (lambda: comm.all_reduce(objects), NotSupportedError, "object"),
        (lambda: comm.broadcast(objects), NotSupportedError, "object"),
        (lambda: comm.all_gather(np.zeros(2, [("a", "i4"), ("b", "O")])), NotSupportedError, "object"),
        (lambda: comm.send(objects, 0), NotSupportedError, "object"),
        (lambda: comm.empty(3, object), NotSupportedError, "object"),
        (lambda: comm.all_reduce(np.array(["a"])), NotSupportedError, "U1"),
        (lambda: comm.all_reduce([1, 2]), InvalidArgumentError, "list"),
        (lambda: comm.all_reduce(None), InvalidArgumentError, "None"),
        (lambda: comm.all_reduce(read_only), InvalidArgumentError, "read-only"),
        (lambda: comm.all_reduce(x, op="median"), InvalidArgumentError, "median"),
        (lambda: comm.all_reduce(x, op=["sum"]), InvalidArgumentError, "sum"),
        (lambda: comm.all_reduce(x, timeout=-2), InvalidArgumentError, "timeout", -2),
        (lambda: comm.all_reduce(x, timeout=math.nan), InvalidArgumentError, "timeout", "nan"),
        (lambda: comm.barrier(label=12), InvalidArgumentError, "label", 12),
        (lambda: comm.barrier(label="l" * 192), InvalidArgumentError, "label", 191),
        (lambda: comm.all_reduce(x, out=wrong(7)), InvalidArgumentError, "out", 7),
        (lambda: comm.all_reduce(x, out=wrong(6, np.int32)), InvalidArgumentError, "out", "int32"),
        (lambda: comm.all_reduce(x, out=read_only), InvalidArgumentError, "out", "read-only"),
        (lambda: comm.all_reduce(x, out=[0.0] * 6), InvalidArgumentError, "out", "list"),
        (lambda: comm.all_reduce(np.ma.array(x)), NotSupportedError, "masked"),
        (lambda: comm.all_gather_object(lambda: 0), InvalidArgumentError, "pickle"),
        (lambda: comm.split("red"), InvalidArgumentError, "color", "red"),
        (lambda: comm.all_gather(x, out=wrong(17)), InvalidArgumentError, "out", 17),
        (lambda: comm.reduce_scatter(x, out=wrong(6)), InvalidArgumentError, "out", 6),
        (lambda: comm.all_to_all(x, out=wrong(5)), InvalidArgumentError, "out", 5),
        (lambda: comm.reduce_scatter(wrong(7)), InvalidArgumentError, 7),
        (lambda: comm.all_to_all(wrong((4, 3))), InvalidArgumentError, 4),
        (lambda: comm.broadcast(x, root=3), InvalidArgumentError, "root", 3),
        (lambda: comm.reduce(x, root=-1), InvalidArgumentError, "root", -1),
        (lambda: comm.gather(x, root=0.5), InvalidArgumentError, "root", 0.5),
        (lambda: comm.broadcast_object(1, root=9), InvalidArgumentError, "root", 9),
        (lambda: comm.reduce_scatter_v(x, [3, 3]), InvalidArgumentError, "counts"),
        (lambda: comm.reduce_scatter_v(x, [1, 1, 1]), InvalidArgumentError, "counts"),
        (lambda: comm.reduce_scatter_v(x, [7, 0, -1]), InvalidArgumentError, "counts", -1),
        (lambda: comm.all_gather_v(x, counts=[5, 5, 5]), InvalidArgumentError, "counts", 5),
        (lambda: comm.all_to_all_v([x, x]), InvalidArgumentError, "parts", 2),
        (lambda: comm.all_to_all_v([x, x, wrong(6, np.int32)]), InvalidArgumentError, "int32"),
        (lambda: comm.send(x, 3), InvalidArgumentError, "dst", 3),
        (lambda: comm.send(x, None), InvalidArgumentError, "dst", None),
        (lambda: comm.recv(x, -1), InvalidArgumentError, "src", -1),
        (lambda: comm.send(x, 0, tag=2**63), InvalidArgumentError, "tag", 2**63),
        (lambda: comm.recv(read_only, 0), InvalidArgumentError, "read-only"),
        (lambda: comm.batch_send_recv([(x, 0)]), InvalidArgumentError, "hcomm.Send"),
        (lambda: comm.empty(-1, np.float32), InvalidArgumentError, -1),
        (lambda: comm.stream(""), InvalidArgumentError, "name"),
        (lambda: comm.create_sub_comm([0, 1, 2, 7]), InvalidArgumentError, 7),
        (lambda: comm.create_sub_comm([0, 1, 2, 1]), InvalidArgumentError, 1),
        (lambda: comm.create_sub_comm([(comm.rank + 1) % 3]), InvalidArgumentError, comm.rank),
        (lambda: comm.explain("all_sort", 8, "float32"), InvalidArgumentError, "all_sort"),
    ]:
        with raises(error_type, *words):
            call()
        assert x.tolist() == [0, 1, 2, 3, 4, 5]
        assert comm.all_reduce(1) == 3


@each_hosting
def test_bad_arguments_on_every_rank_leave_the_communicator_working(cluster, setup):
    cluster.run(pass_bad_arguments, setup)


def use_after_destroy(comm):
    stream, x = comm.stream("side"), np.ones(3)
    comm.all_reduce(x)
    comm.destroy()
    for call in [
        lambda: comm.all_reduce(x),
        lambda: comm.barrier(),
        lambda: comm.all_gather_object(1),
        lambda: comm.send(x, 0),
        lambda: comm.recv(x),
        lambda: comm.split(0),
        lambda: comm.create_sub_comm([comm.rank]),
        lambda: stream.all_reduce(x).wait(),
        lambda: comm.stream("new").barrier().wait(),
    ]:
        with raises(hcomm.ClosedError, "finished job", "destroyed"):
            call()
    comm.abort("too late")
    hcomm.comm_destroy(comm)
    assert (comm.size, comm.name) == (3, "finished job")


@each_hosting
def test_a_destroyed_communicator(cluster, setup):
    cluster.run(use_after_destroy, setup, config={"name": "finished job"})
