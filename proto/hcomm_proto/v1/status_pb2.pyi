from hcomm_proto.v1 import peer_pb2 as _peer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("name", "latest_calls", "known_comm_ids", "latest_transfers", "threads", "stacks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LATEST_CALLS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_COMM_IDS_FIELD_NUMBER: _ClassVar[int]
    LATEST_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    latest_calls: int
    known_comm_ids: _containers.RepeatedScalarFieldContainer[str]
    latest_transfers: int
    threads: bool
    stacks: bool
    def __init__(self, name: _Optional[str] = ..., latest_calls: _Optional[int] = ..., known_comm_ids: _Optional[_Iterable[str]] = ..., latest_transfers: _Optional[int] = ..., threads: bool = ..., stacks: bool = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("comm_id", "comm_name", "rank", "host_name", "pid", "presence", "reason", "report")
    class Presence(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SILENT: _ClassVar[RankStatus.Presence]
        PRESENT: _ClassVar[RankStatus.Presence]
        LEFT: _ClassVar[RankStatus.Presence]
        LOST: _ClassVar[RankStatus.Presence]
    SILENT: RankStatus.Presence
    PRESENT: RankStatus.Presence
    LEFT: RankStatus.Presence
    LOST: RankStatus.Presence
    COMM_ID_FIELD_NUMBER: _ClassVar[int]
    COMM_NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    comm_id: str
    comm_name: str
    rank: int
    host_name: str
    pid: int
    presence: RankStatus.Presence
    reason: str
    report: _peer_pb2.RankReport
    def __init__(self, comm_id: _Optional[str] = ..., comm_name: _Optional[str] = ..., rank: _Optional[int] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ..., presence: _Optional[_Union[RankStatus.Presence, str]] = ..., reason: _Optional[str] = ..., report: _Optional[_Union[_peer_pb2.RankReport, _Mapping]] = ...) -> None: ...
