"""Only members get in: every call and link proves a secret, and no id stands in for one."""

import asyncio
import contextlib
import importlib
import os
import pkgutil
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

import hcomm
from harness import TOKEN, Checker, Setup, assert_same, hear, raises, setups, tell, values
from hcomm._communicator import state_of
from hcomm._remote.connection import Connection
from hcomm_proto import v1
from hcomm_proto.config.settings import Settings
from hcomm_proto.ipc.regions import Region, locate
from hcomm_proto.net import auth, rpc
from hcomm_proto.net.address import socket_address
from hcomm_proto.root_info import find_root
from hcomm_proto.v1 import common_pb2, daemon_pb2, rendezvous_pb2
from hcomm_service.bootstrap.client import VOTE_METHOD
from hcomm_service.links import connection as link_connection
from hcomm_service.net import handshake, interceptor

SERVICES = {
    name: service
    for module in pkgutil.iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
    for name, service in importlib.import_module(f"{v1.__name__}.{module.name}").DESCRIPTOR.services_by_name.items()
}
# What an empty request gets, once it is let in.
ADMITTED = {"OK", "ABORTED", "INVALID_ARGUMENT", "ALREADY_EXISTS"}
SPARE_LANE = 12345


class Endpoint(NamedTuple):
    address: str
    scope: str
    secret: bytes


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


def connect(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def prove(channel, secret, path, scope):
    _, check = channel.unary_unary(rpc.HEALTH_METHOD).with_call(b"", timeout=30)
    return rpc.proof_metadata(check.trailing_metadata(), secret, path, scope)


def first_reply(channel, path, metadata, request=b""):
    """The status, and the message if there is one."""
    replies = channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=30)
    try:
        return "OK", next(replies, b"")
    except grpc.RpcError as failure:
        return failure.code().name, b""
    finally:
        replies.cancel()


def knock_at_every_call(endpoints, other):
    """`other` is another communicator's endpoint."""
    for name, (address, scope, secret) in endpoints:
        with connect(address) as channel, connect(other.address) as other_channel:
            for path in map(path_of, SERVICES[name].methods):
                if path == VOTE_METHOD and not any(
                    endpoint.secret == secret for each, endpoint in endpoints if each == "Peer"
                ):
                    continue  # A rendezvous holds no vote.
                right = prove(channel, secret, path, scope)
                assert first_reply(channel, path, right)[0] in ADMITTED, path
                attempts = {
                    "no proof": right[:1],
                    "no secret": prove(channel, b"", path, scope),
                    "a wrong secret": prove(channel, os.urandom(32), path, scope),
                    "a replayed proof": right,
                    "another communicator's secret": prove(channel, other.secret, path, scope),
                    "another communicator's proof": (
                        right[0],
                        prove(other_channel, other.secret, path, other.scope)[1],
                    ),
                    "a proof for another scope": (right[0], prove(channel, secret, path, other.scope)[1]),
                    "a proof for another call": prove(channel, secret, path + "s", scope),
                    "a made-up challenge": rpc.proof_metadata([(auth.CHALLENGE_KEY, "99999-00")], secret, path, scope),
                }
                for attempt, metadata in attempts.items():
                    assert first_reply(channel, path, metadata)[0] == "UNAUTHENTICATED", f"{path} took {attempt}"


def open_link(family, kind, address, hello, respond):
    """The verdict, whether memory came with it, and what `respond` made of the acceptor's nonce and proof."""
    with socket.socket(family, kind) as connection:
        connection.settimeout(30)
        connection.connect(address)
        connection.send(hello.pack())
        answer = connection.recv(48, socket.MSG_WAITALL)
        proof = respond(answer[:16], answer[16:])
        connection.send(proof + (b"" if family == socket.AF_UNIX else handshake.Resumption(0, 0, 0, 0, 0).pack()))
        try:
            verdict, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        except ConnectionResetError:  # It hung up without reading what came after the proof.
            verdict, descriptors = b"", []
    for descriptor in descriptors:
        os.close(descriptor)
    return verdict, bool(descriptors), proof


def knock_at_every_link(info, secret, other_secret):
    def knock(*endpoint, lane):
        hello = handshake.Hello.new(info.member_id, 1, 0, lane)

        def proving(key):
            return lambda nonce, _: hello.proof(key, b"dial", nonce)

        for respond in (*map(proving, (b"", os.urandom(32), other_secret)), lambda _, own_proof: own_proof):
            assert open_link(*endpoint, hello, respond)[:2] == (b"", False)
        *outcome, proof = open_link(*endpoint, hello, proving(secret))
        assert outcome == [b"Y", endpoint[0] == socket.AF_UNIX]
        assert open_link(*endpoint, hello, lambda *_: proof)[:2] == (b"", False)

    knock(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", info.data_port), lane=SPARE_LANE)
    for lane, path in enumerate(info.shm_sockets, SPARE_LANE + 1):
        with socket_address(path) as address:
            knock(socket.AF_UNIX, socket.SOCK_SEQPACKET, address, lane=lane)

    with connect(f"127.0.0.1:{info.control_port}") as channel:
        path, place = "/hcomm.v1.Link/Stream", (("hcomm-rank", "1"), ("hcomm-lane", str(SPARE_LANE - 1)))
        right = prove(channel, secret, path, info.member_id)
        wrong = [prove(channel, key, path, info.member_id) for key in (b"", os.urandom(32), other_secret)]
        outcomes = [first_reply(channel, path, proof + place)[0] for proof in (*wrong, right, right)]
        assert outcomes == ["UNAUTHENTICATED"] * 3 + ["OK", "UNAUTHENTICATED"]
    return 2 + len(info.shm_sockets)


def show_rank_0(comm):
    """Rank 1 is embedded, so it can tell what only members know."""
    with comm.create_sub_comm([0, 1]) as other:
        known = [state_of(each).session._member.peers for each in (comm, other)] if comm.rank else []
        tell([(peers.membership.members[0], peers.secret) for peers in known])
        hear()
        for each in (comm, other):
            Checker(each).check(1000)


def start_shown(cluster, setup):
    daemon = cluster.daemon()
    config = {"daemon": daemon.address("unix")} if setup.hosting == "unix" else {}
    job = cluster.start(show_rank_0, Setup(2), rank_config={0: config})
    return job, daemon, job.hear()[1]


def endpoint_of(info, secret):
    return Endpoint(f"127.0.0.1:{info.control_port}", info.member_id, secret)


def knock_with_a_rendezvous_open(config, endpoints, other):
    root_info = hcomm.get_root_info(config)
    root = find_root(root_info, "", "")
    assert endpoints.keys() == SERVICES.keys()
    endpoints = [*endpoints.items(), ("Rendezvous", Endpoint(str(root.address), root.rendezvous_id, root.secret))]
    knock_at_every_call(endpoints, other)
    with hcomm.comm_init_root_info(1, root_info, 0, config) as comm:
        assert comm.all_reduce(1) == 1


@setups(Setup(2, hosting="embedded"), Setup(2, hosting="unix"))
def test_every_call_needs_a_fresh_proof_of_its_own_secret(cluster, setup):
    job, daemon, (member, other) = start_shown(cluster, setup)
    daemon.reusable = False  # It is left with a rendezvous open.
    endpoints = {"Peer": endpoint_of(*member), "Link": endpoint_of(*member)}
    endpoints["Rendezvous"] = endpoint_of(*member)._replace(scope=member[0].participant_id)
    endpoints["Daemon"] = Endpoint(daemon.address("remote"), "", TOKEN.encode())
    config = hcomm.Config(daemon=daemon.address("unix") if setup.hosting == "unix" else "")
    cluster.call(knock_with_a_rendezvous_open, config, endpoints, endpoint_of(*other))
    job.tell()
    job.results()


@setups(Setup(2, hosting="embedded"), Setup(2, hosting="unix"))
def test_every_link_needs_a_fresh_proof_of_its_own_secret(cluster, setup):
    job, _, (member, (_, other_secret)) = start_shown(cluster, setup)
    assert cluster.call(knock_at_every_link, *member, other_secret) == (4 if setup.hosting == "unix" else 3)
    job.tell()
    job.results()


async def test_a_dialler_proves_nothing_to_an_acceptor_without_the_secret():
    dialler, acceptor = socket.socketpair()
    with dialler, acceptor:
        dialler.setblocking(False)
        hello, nonce = handshake.Hello.new("00" * 16, 1, 0, 1), bytes(16)
        acceptor.send(nonce + hello.proof(b"another secret", b"accept", nonce))
        with pytest.raises(ConnectionError, match="does not know the secret"):
            await asyncio.wait_for(handshake.introduce(link_connection.Connection(dialler), hello, b"the secret"), 30)
        assert acceptor.recv(1000) == hello.pack()


def join_a_false_host(sealing_token, is_current):
    def join(request, context):
        info = request.info if is_current else rendezvous_pb2.MemberInfo(rank=1, member_id="of an earlier run")
        table = rendezvous_pb2.Membership(
            members=[rendezvous_pb2.MemberInfo(host="127.0.0.1", control_port=port), info]
        )
        seal = auth.sign(auth.secret_from_token(sealing_token), table.SerializeToString())
        yield rendezvous_pb2.JoinReply(membership=table.SerializeToString(), seal=seal).SerializeToString()

    server = grpc.server(ThreadPoolExecutor(2))
    for service, name, handler in [
        ("grpc.health.v1.Health", "Check", grpc.unary_unary_rpc_method_handler(lambda *_: b"")),
        (
            "hcomm.v1.Rendezvous",
            "Join",
            grpc.unary_stream_rpc_method_handler(join, rendezvous_pb2.JoinRequest.FromString),
        ),
    ]:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with raises(hcomm.AuthError, "does not know the secret"):
            hcomm.comm_init_root_info(2, f"127.0.0.1:{port}", 1, hcomm.Config(token=TOKEN, connect_timeout=5))
    finally:
        server.stop(None).wait()


def test_a_rank_table_that_is_forged_or_played_back_is_refused(cluster):
    cluster.call(join_a_false_host, "another token", True)
    cluster.call(join_a_false_host, TOKEN, False)


def test_a_challenge_stays_used_after_it_is_forgotten():
    challenges = interceptor.Challenges()
    issued = [challenges.issue() for _ in range(40_000)]
    assert all(map(challenges.redeem, issued))
    assert not any(map(challenges.redeem, issued))
    assert not challenges.redeem(interceptor.Challenges().issue())


def guess_handles(address):
    with hcomm.init(hcomm.Config(daemon=address, token=TOKEN, name="theirs")) as theirs, connect(address) as channel:
        handle = state_of(theirs).session._handle
        with hcomm.init(hcomm.Config(daemon=address, token=TOKEN)) as ours:
            near = int.from_bytes(state_of(ours).session._handle)
        guesses = [b"", bytes(16), b"theirs", handle[:8], handle + b"\0", handle[:-1] + bytes([handle[-1] ^ 1])]
        guesses += [(near + step).to_bytes(16) for step in (-1, 0, 1)]

        def ask(method, guess):
            request, path = GetMessageClass(method.input_type)(), path_of(method)
            getattr(request, "attachment", request).handle = guess
            if method.name == "Collectives":
                request.attachment.stream = "guessed"
            return first_reply(channel, path, prove(channel, TOKEN.encode(), path, ""), request.SerializeToString())

        for method in SERVICES["Daemon"].methods:
            if {"handle", "attachment"} & set(method.input_type.fields_by_name):
                status = (
                    "OK" if method.name in ("CommDestroy", "CommAbort") else "ABORTED"
                )  # Leaving is safe to repeat.
                assert {ask(method, guess) for guess in guesses} == {(status, b"")}, method.name
        assert b"theirs" in ask(SERVICES["Daemon"].methods_by_name["Describe"], handle)[1]
        assert handle not in ask_status(channel)
        assert theirs.all_reduce(7) == 7


def ask_status(channel):
    path = "/hcomm.v1.Daemon/Status"
    report = b"".join(channel.unary_stream(path)(b"", metadata=prove(channel, TOKEN.encode(), path, ""), timeout=30))
    assert b"theirs" in report
    return report


def test_a_guessed_handle_reaches_no_communicator(cluster):
    cluster.call(guess_handles, cluster.daemon().address("remote"))


def guess_regions(address):
    config = hcomm.Config(daemon=address)
    with hcomm.init(config) as theirs, hcomm.init(config) as ours, contextlib.ExitStack() as held:
        private = theirs.empty(100, np.float32)
        private[:] = values(1, 100)
        theirs.all_reduce(private)
        connection = held.enter_context(contextlib.closing(Connection(Settings(daemon=address))))
        staging, own = Region.create(state_of(ours).session._geometry.staging_bytes), Region.create(private.nbytes)
        own.as_array()[:] = 7

        own_handle = state_of(ours).session._handle

        def copy(source_id, target_id, stream, handle=own_handle, staging_id=staging.id):
            """An all-gather of one rank, over the memory socket. Gives the type of its error."""
            with contextlib.closing(connection.open_pipe("Collectives")) as pipe:
                pipe.share(staging)
                pipe.share(own)
                attachment = daemon_pb2.Attachment(handle=handle, stream=stream, staging_region_id=staging_id)
                pipe.send(daemon_pb2.CollectiveRequest(attachment=attachment))
                call = common_pb2.Call(op="all_gather", dtype="uint8", item_bytes=1, count=private.nbytes)
                placements = [daemon_pb2.Placement(region_id=each) for each in (source_id, target_id)]
                pipe.send(daemon_pb2.CollectiveRequest(call=call, placements=placements))
                return pipe.receive(daemon_pb2.CollectiveReply).error.type

        assert copy(own.id, staging.id, "control") == ""
        assert (staging.as_array()[: private.nbytes] == 7).all()
        assert copy(own.id, staging.id, "a", handle=bytes(16)) == "ClosedError"
        # The array's id, and that of the other client's staging memory, which was made next.
        for guess in (locate(private)[0].id, locate(private)[0].id + 1):
            assert copy(guess, own.id, f"read {guess}") == "InvalidArgumentError"
            assert copy(own.id, guess, f"write {guess}") == "InvalidArgumentError"
            assert copy(own.id, own.id, f"stage {guess}", staging_id=guess) == "InvalidArgumentError"
        assert (own.as_array() == 7).all()
        assert_same(theirs.all_reduce(private), values(1, 100))


def test_a_guessed_region_reaches_no_memory(cluster):
    cluster.call(guess_regions, cluster.daemon().address("unix"))


def join_without_a_secret_on_an_open_port():
    config = hcomm.Config(listen="0.0.0.0", advertise="127.0.0.1")
    root_info = hcomm.get_root_info(config)
    with raises(hcomm.AuthError, "needs a secret"):
        hcomm.comm_init_root_info(1, str(find_root(root_info, "", "").address), 0)
    with hcomm.comm_init_root_info(1, root_info, 0, config) as comm:
        assert comm.all_reduce(1) == 1


def test_a_job_with_no_secret_cannot_share_a_port_that_is_open_beyond_loopback(cluster):
    cluster.call(join_without_a_secret_on_an_open_port)
