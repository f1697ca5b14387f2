"""Two ranks' collectives, written from the .proto files alone: stub_client.py STUBS_DIRECTORY DAEMON DAEMON"""

import array
import hmac
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

STUBS, *DAEMONS = sys.argv[1:]
sys.path.insert(0, STUBS)

from hcomm_proto.v1 import common_pb2, daemon_pb2, daemon_pb2_grpc  # noqa: E402

TOKEN = os.environ["DAEMON_TOKEN"].encode()
OPTIONS = [("grpc.max_receive_message_length", 17 << 20), ("grpc.enable_http_proxy", 0)]
COUNT = 2_500_003
TIMEOUT_S = 30


def call(channel, method, request):
    _, check = channel.unary_unary("/grpc.health.v1.Health/Check").with_call(b"", timeout=TIMEOUT_S)
    challenge = dict(check.trailing_metadata())["hcomm-challenge"]
    signature = hmac.new(TOKEN, f"{challenge}\n/hcomm.v1.Daemon/{method}\n".encode(), "sha256").hexdigest()
    metadata = [("hcomm-scope", ""), ("hcomm-proof", f"{challenge}.{signature}")]
    return getattr(daemon_pb2_grpc.DaemonStub(channel), method)(request, metadata=metadata, timeout=TIMEOUT_S)


def run_rank(rank, channel, root_info):
    joining = daemon_pb2.CommInitRootInfoRequest(protocol_version=1, n_ranks=2, root_info=root_info, rank=rank)
    joining.config.link = "tcp"
    lease = call(channel, "CommInitRootInfo", joining)
    info = next(lease)
    requests = queue.SimpleQueue()
    requests.put(daemon_pb2.CollectiveRequest(attachment=daemon_pb2.Attachment(handle=info.handle, stream="default")))
    replies = call(channel, "Collectives", iter(requests.get, None))

    data = array.array("i", range(0, COUNT * (rank + 2), rank + 2)).tobytes()
    all_reduce = common_pb2.Call(op="all_reduce", dtype="int32", item_bytes=4, count=COUNT, reduction="sum")
    segments = []
    for start in range(0, len(data), info.segment_bytes):
        segment = data[start : start + info.segment_bytes]
        requests.put(daemon_pb2.CollectiveRequest(call=None if start else all_reduce, data=segment))
        reply = next(replies)
        assert not reply.HasField("error"), reply.error
        segments.append(reply.data)
    assert array.array("i", b"".join(segments)) == array.array("i", range(0, COUNT * 5, 5))

    def run(numbers, **fields):
        described = common_pb2.Call(dtype="int32", item_bytes=4, **fields)
        requests.put(daemon_pb2.CollectiveRequest(call=described, data=array.array("i", numbers).tobytes()))
        reply = next(replies)
        return reply.error.type or array.array("i", reply.data).tolist()

    own = [[3, 4], [5, 6]][rank]
    assert run(own, op="scan", count=2, reduction="prod") == [[3, 4], [15, 24]][rank]
    assert run(own, op="exclusive_scan", count=2, reduction="prod") == [[1, 1], [3, 4]][rank]
    parts, whole = [[7], [8, 9]], [[], [7, 8, 9]][rank]
    one, each = [rank + 1], [[], [1, 2]][rank]
    assert run(parts[rank], op="gather", count=1, root=1, send_counts=one, recv_counts=each) == whole
    assert run(whole, op="scatter", count=1, root=1, send_counts=each, recv_counts=one) == parts[rank]
    # Rank 0 has counts that only the root may have, and the root expects more from itself than it sends.
    assert run([1], op="gather", count=1, root=1, send_counts=[1], recv_counts=[1, 2]) == "InvalidArgumentError"
    assert run([], op="all_to_all", count=1, send_counts=[0, 0], recv_counts=[1, 1]) == "InvalidArgumentError"
    # Explaining a call reads the size of each part too, and this root gives none for those that it sends.
    lacking = common_pb2.Call(op="scatter", dtype="int32", item_bytes=4, count=1, root=rank, recv_counts=[1])
    try:
        answer = call(channel, "Explain", daemon_pb2.ExplainRequest(handle=info.handle, call=lacking))
    except grpc.RpcError as error:
        answer = error.details()
    assert "needs 2 send_counts" in str(answer), answer

    requests.put(None)
    assert not list(replies)
    call(channel, "CommDestroy", daemon_pb2.CommRequest(handle=info.handle))
    assert not list(lease)
    return f"rank {info.rank} of {info.size}: {len(segments)} segments"


def main():
    channels = [grpc.insecure_channel(address, OPTIONS) for address in DAEMONS]
    root_info = call(channels[0], "GetRootInfo", daemon_pb2.GetRootInfoRequest())
    with ThreadPoolExecutor(2) as threads:
        print(*threads.map(run_rank, range(2), channels, [root_info] * 2), sep="\n")

    try:
        call(channels[0], "Describe", daemon_pb2.CommRequest(handle=b"none"))
    except grpc.RpcError as failure:
        print(common_pb2.Error.FromString(dict(failure.trailing_metadata())["hcomm-error-bin"]).type)

    loaded = {name: module for name, module in sys.modules.items() if name.startswith("hcomm")}
    assert all(module.__file__.startswith(STUBS + os.sep) for module in loaded.values()), loaded


main()
