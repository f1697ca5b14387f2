"""`hcomm daemon` as a service: its addresses, its token, health, reflection and stopping."""

import contextlib
import signal
import socket
import stat

import grpc
import numpy as np
import pytest
from grpc._cython import cygrpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import hcomm
from harness import TOKEN, Checker, Setup, hear, raises, setups, tell, wait_until
from hcomm_proto.limits import DATA_PROTOCOL_VERSION
from hcomm_proto.net import rpc
from hcomm_proto.root_info import find_root
from hcomm_proto.v1 import daemon_pb2, link_pb2, peer_pb2, rendezvous_pb2, rendezvous_pb2_grpc
from hcomm_service.bootstrap.client import JOIN_METHOD


def connect(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def check_health(address):
    with connect(address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status


def reflect(address):
    with connect(address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        (service,) = database.FindFileContainingSymbol("hcomm.v1.Daemon").service
        return set(database.get_services()), {method.name for method in service.method}


def add_up_alone(config):
    with hcomm.init(config) as comm:
        return comm.all_reduce(7)


def test_health_needs_no_secret_on_either_address(cluster):
    for address in cluster.daemon().addresses:
        assert cluster.call(check_health, address) == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_service(cluster):
    services, methods = cluster.call(reflect, cluster.daemon().address("unix"))
    assert services >= {"hcomm.v1.Daemon", "grpc.health.v1.Health"}
    assert methods >= {"GetRootInfo", "CommInitRootInfo", "CommDestroy", "Collectives"}


def call_without_proof(address, methods, scope=""):
    codes = {}
    for method in methods:
        with connect(address) as channel:  # A connection that keeps making unproven calls is closed.
            for metadata in [[("hcomm-scope", scope)], [("hcomm-scope", scope), ("hcomm-proof", "1-made.up")]]:
                with pytest.raises(grpc.RpcError) as refusal:
                    next(channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30))
                codes.setdefault(refusal.value.code().name, set()).add(method)
    return codes


def methods_of(*modules):
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    return {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}


def test_every_call_to_a_daemons_port_needs_proof(cluster):
    methods = methods_of(daemon_pb2)
    assert cluster.call(call_without_proof, cluster.daemon().address("remote"), methods) == {"UNAUTHENTICATED": methods}


def call_own_control_port(config):
    root_info = hcomm.get_root_info(config)
    root = find_root(root_info, "", "")
    joining = call_without_proof(str(root.address), methods_of(rendezvous_pb2), root.rendezvous_id)
    with hcomm.comm_init_root_info(1, root_info, 0, config) as comm:
        # Calls to a member are addressed by an id that only other members are told.
        joined = call_without_proof(
            str(root.address), methods_of(peer_pb2, link_pb2, rendezvous_pb2), root.rendezvous_id
        )
        assert comm.all_reduce(1) == 1
    return joining, joined


@setups(Setup(1), Setup(1, hosting="unix"))
def test_a_stranger_can_make_no_call_meant_for_ranks(cluster, setup):
    joining, joined = cluster.call(call_own_control_port, *cluster.configs(setup))
    assert joining == {"UNAUTHENTICATED": {JOIN_METHOD}, "NOT_FOUND": methods_of(rendezvous_pb2) - {JOIN_METHOD}}
    assert joined == {"NOT_FOUND": methods_of(peer_pb2, link_pb2, rendezvous_pb2)}


def join_with_the_next_protocol():
    root, join = find_root(hcomm.get_root_info(), "", ""), "/hcomm.v1.Rendezvous/Join"
    info = rendezvous_pb2.MemberInfo(rank=1, member_id="by hand", host="127.0.0.1", control_port=root.address.port)
    request = rendezvous_pb2.JoinRequest(protocol_version=DATA_PROTOCOL_VERSION + 1, size=2, info=info, timeout=30)
    with connect(str(root.address)) as channel:
        _, check = health_pb2_grpc.HealthStub(channel).Check.with_call(health_pb2.HealthCheckRequest())
        proof = rpc.proof_metadata(check.trailing_metadata(), root.secret, join, root.rendezvous_id)
        with pytest.raises(grpc.RpcError) as refusal:
            next(rendezvous_pb2_grpc.RendezvousStub(channel).Join(request, metadata=proof, timeout=30))
    return rpc.carried_error(refusal.value)


def test_a_rank_of_another_protocol_version_is_refused(cluster):
    with raises(hcomm.MismatchError, "protocol", DATA_PROTOCOL_VERSION + 1):
        raise cluster.call(join_with_the_next_protocol)


def bring_tokens(address):
    for token in ("not the token", None):
        with raises(hcomm.AuthError, address, "token") as caught:
            hcomm.init(hcomm.Config(daemon=address, token=token))
        assert "not the token" not in str(caught[0])
    return add_up_alone(hcomm.Config(daemon=address, token=TOKEN))


def test_a_client_over_tcp_needs_the_token(cluster):
    assert cluster.call(bring_tokens, cluster.daemon().address("remote")) == 7


def test_the_token_may_come_from_the_environment_or_from_a_file_as_editors_save_it(cluster, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    for daemon in [
        cluster.daemon("--listen", "127.0.0.1:0", env={"HCOMM_TOKEN": TOKEN}),
        cluster.daemon("--listen", "127.0.0.1:0", "--token-file", tmp_path / "token"),
    ]:
        (address,) = daemon.addresses
        assert cluster.call(bring_tokens, address) == 7
        assert TOKEN not in daemon.stdout + daemon.stderr


def test_a_daemon_that_cannot_start_says_why(cluster, tmp_path):
    running = cluster.daemon()
    path = running.address("unix").removeprefix("unix:")
    (tmp_path / "notes").write_text("keep me")
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        busy = f"127.0.0.1:{squatter.getsockname()[1]}"
        for daemon, word in [
            (cluster.daemon("--listen", "127.0.0.1:0"), "token"),
            (cluster.daemon("--listen", busy, env={"HCOMM_TOKEN": TOKEN}), busy),
            (cluster.daemon("--socket", path), path),
            (cluster.daemon("--socket", tmp_path / "notes"), "notes"),
            (cluster.daemon("--socket", tmp_path / "s", "--token-file", tmp_path / "absent"), "absent"),
        ]:
            assert daemon.wait() in (1, 2)
            assert word in daemon.stderr
            assert "Traceback" not in daemon.stderr
    assert (tmp_path / "notes").read_text() == "keep me"
    assert cluster.call(add_up_alone, hcomm.Config(daemon=f"unix:{path}")) == 7


def work_in_a_crowd(comm, seed):
    tell()
    hear()
    Checker(comm, seed=seed).check(20_000)


def test_one_daemon_serves_many_clients_and_communicators_at_once(cluster):
    daemon = cluster.daemon()
    clients = {rank: {"daemon": daemon.address(("unix", "remote")[rank % 2]), "token": TOKEN} for rank in range(3)}
    jobs = [
        cluster.start(work_in_a_crowd, Setup(size, link), size, rank_config=clients)
        for size, link in [(3, "auto"), (2, "tcp"), (2, "grpc")]
    ]
    for job in jobs:
        job.hear()
    for job in jobs:
        job.tell()
    for job in jobs:
        job.results()


def wait_for_a_message(comm):
    comm.barrier()
    tell()
    comm.recv(np.zeros(1), 1 - comm.rank)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_stops_the_daemon_cleanly_and_its_ranks_are_told(cluster, tmp_path, number):
    daemon = cluster.daemon("--socket", tmp_path / "d.sock")
    assert daemon.addresses == [f"unix:{tmp_path}/d.sock"]
    job = cluster.start(wait_for_a_message, Setup(2), rank_config={0: {"daemon": daemon.addresses[0]}})
    job.hear()
    daemon.signal(number)
    own, other = job.outcomes()
    assert (type(own), type(other), other.ranks) == (hcomm.DaemonLostError, hcomm.PeerLostError, (0,))
    assert (daemon.wait(), daemon.stderr, list(tmp_path.iterdir())) == (0, "", [])


def test_the_socket_is_private_and_a_new_daemon_takes_over_from_a_killed_one(cluster, tmp_path):
    for _ in range(2):
        daemon = cluster.daemon("--socket", tmp_path / "d.sock")
        assert cluster.call(add_up_alone, hcomm.Config(daemon=daemon.addresses[0])) == 7
        assert stat.S_IMODE((tmp_path / "d.sock").stat().st_mode) & 0o077 == 0
        daemon.signal(signal.SIGKILL)
        daemon.wait()


def hold_a_communicator(config):
    with hcomm.init(config) as comm:
        comm.all_reduce(comm.empty(1 << 20, np.float32), op="max")
        with contextlib.suppress(hcomm.CommTimeoutError):
            comm.recv(np.zeros(1), timeout=0.01)
        tell()
        hear()


@setups(Setup(1, hosting="unix"), Setup(1, hosting="remote"))
def test_a_daemon_frees_what_a_killed_client_held(cluster, setup):
    daemon = cluster.daemon()
    config = hcomm.Config(daemon=daemon.address(setup.hosting), token=TOKEN, name="held")
    job = cluster.start_each(hold_a_communicator, [[config]])
    job.hear()
    held = daemon.usage()
    job.workers[0].signal(signal.SIGKILL)
    wait_until(lambda: all(daemon.usage()[kind] < held[kind] for kind in ("descriptors", "threads")))
    assert cluster.call(add_up_alone, config) == 7


def test_only_our_own_callers_that_hang_up_are_kept_out_of_grpcs_log(caplog):
    """The race is too narrow to bring about, so this holds the filter to grpcio's own logger."""
    words = "ExecuteBatchError raised in core by servicer method [%s]"
    for method in ("/hcomm.v1.Peer/Watch", "/theirs.Service/Call"):
        cygrpc._LOGGER.error(words, method)
    assert caplog.messages == [words % "/theirs.Service/Call"]
