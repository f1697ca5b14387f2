"""The flight recorder: one stream's latest calls."""

from collections import deque
from dataclasses import dataclass

from hcomm_proto.call import SIGNATURE_BYTES, Call
from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1 import peer_pb2

# Ranks that all refused a call are in step, whatever their reasons.
_REFUSED_SIGNATURE = bytes(SIGNATURE_BYTES)


@dataclass(slots=True)
class Record:
    """Times are monotonic. A call that was refused has only its description."""

    sequence: int
    call: Call | str
    start_ns: int
    end_ns: int = 0
    algorithm: str = ""
    size_bytes: int = 0

    def to_proto(self, to_wall_clock_ns: int) -> peer_pb2.CallRecord:
        return peer_pb2.CallRecord(
            sequence=self.sequence,
            signature=self.call.signature if isinstance(self.call, Call) else _REFUSED_SIGNATURE,
            description=str(self.call),
            algorithm=self.algorithm,
            size_bytes=self.size_bytes,
            start_ns=self.start_ns + to_wall_clock_ns,
            end_ns=self.end_ns and self.end_ns + to_wall_clock_ns,
        )


def new_recorder() -> deque[Record]:
    return deque(maxlen=RECORDS_MAX)
