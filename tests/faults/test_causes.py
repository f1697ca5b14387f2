"""Causes of failure are data: they survive copying and the wire, and the text of a message decides nothing."""

import copy
import pickle

import grpc
import numpy as np
import pytest

from harness import each_hosting
from harness.faults import assert_others_lose
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import (
    AuthError,
    Cause,
    CommTimeoutError,
    PeerLostError,
    RankIdentity,
    error_from_proto,
    error_to_proto,
    peer_left_error,
)
from hcomm_proto.net import rpc
from hcomm_proto.net.rpc import TransportFailure
from hcomm_proto.v1 import common_pb2
from hcomm_proto.v1.rendezvous_pb2 import MemberInfo, Membership
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.membership.member import abort_notice

LEAVER = RankIdentity(1, "host", 101)
COPIES = {
    "copy": copy.copy,
    "pickle": lambda error: pickle.loads(pickle.dumps(error)),
    "wire": lambda error: error_from_proto(common_pb2.Error.FromString(error_to_proto(error).SerializeToString())),
    "reworded": lambda error: error.with_message("other words"),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_cause_survives(how):
    error = COPIES[how](peer_left_error("gone", LEAVER))
    assert (type(error), error.ranks, error.cause, error.culprits) == (PeerLostError, (1,), Cause.PEER_LEFT, (LEAVER,))


def test_causes_are_those_of_the_proto_file_and_a_newer_one_is_tolerated():
    assert {cause.name: cause.value for cause in Cause} == dict(common_pb2.Error.Cause.items())
    assert error_from_proto(common_pb2.Error(type="PeerLostError", cause=99)).cause is Cause.UNSPECIFIED


def test_culprits_from_the_wire_are_limited_in_size():
    flood = error_to_proto(peer_left_error("", *[LEAVER._replace(host_name="h" * 1000)] * 1000))
    assert error_to_proto(error_from_proto(flood)).ByteSize() < 4096


def rank_0_of_3():
    infos = [MemberInfo(rank=rank, host_name="host", pid=100 + rank) for rank in range(3)]
    return Peers(0, Membership(members=infos), ["host"] * 3, b"secret", Settings())


def test_an_abort_blames_the_rank_whose_leaving_caused_it():
    failure = error_from_proto(abort_notice(rank_0_of_3(), "it aborted", peer_left_error("", LEAVER)).failure)
    assert (failure.ranks, str(failure)) == ((1,), "rank 1 left while rank 0 needed it, so it aborted")


@pytest.mark.parametrize(
    "error",
    [
        None,
        PeerLostError("rank 1 (host host, pid 101) left", [1]),
        peer_left_error("rank 1 of another communicator", LEAVER._replace(pid=102)),
        peer_left_error("a rank of a larger communicator", LEAVER._replace(rank=7)),
        peer_left_error("this rank", RankIdentity(0, "host", 100)),
    ],
)
def test_any_other_abort_is_this_ranks_own_loss_whatever_its_text(error):
    notice = abort_notice(rank_0_of_3(), "PeerLostError: rank 1 (host host, pid 101) left", error)
    assert (notice.WhichOneof("kind"), notice.loss.rank) == ("loss", 0)


def receive_along_a_chain(comm):
    return comm.recv(np.ones(1), comm.rank - 1) if comm.rank else None


@each_hosting
def test_a_rank_that_waits_for_a_victim_blames_the_rank_that_left(cluster, setup):
    job = cluster.start(receive_along_a_chain, setup)
    assert_others_lose(job, 0, "left")
    job.results([0])


def failed_call(details, code=grpc.StatusCode.UNAVAILABLE, trailing=()):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailing), details)


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (failed_call("ping timeout"), TransportFailure.SILENCE),
        (failed_call("Handshake read failed (Endpoint closing)"), TransportFailure.SILENCE),
        (failed_call("Deadline Exceeded", grpc.StatusCode.DEADLINE_EXCEEDED), TransportFailure.SILENCE),
        (failed_call("failed to connect to all addresses: Connection refused"), TransportFailure.REFUSED),
        (failed_call("Socket closed"), TransportFailure.HUNG_UP),
        (failed_call("handshake failed: CERTIFICATE_VERIFY_FAILED"), TransportFailure.TLS),
        (failed_call("No route to host"), TransportFailure.UNREACHABLE),
        (TimeoutError(), TransportFailure.SILENCE),
        (ConnectionRefusedError(), TransportFailure.REFUSED),
        (BrokenPipeError(), TransportFailure.HUNG_UP),
        (OSError("refused after a timeout"), TransportFailure.OTHER),
    ],
)
def test_transport_failures_are_classified(failure, kind):
    assert rpc.classify(failure) is kind


@pytest.mark.parametrize("error", [CommTimeoutError("raise connect_timeout"), AuthError("refused")])
def test_the_callees_own_error_is_no_transport_failure(error):
    trailing = [(rpc.ERROR_KEY, error_to_proto(error).SerializeToString())]
    failure = failed_call(str(error), rpc.status_code(error), trailing)
    assert rpc.classify(failure) is TransportFailure.OTHER
    assert type(rpc.carried_error(failure)) is type(error)
