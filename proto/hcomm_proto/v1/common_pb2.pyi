from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Error(_message.Message):
    __slots__ = ("type", "message", "ranks", "cause", "culprits")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[Error.Cause]
        PEER_LEFT: _ClassVar[Error.Cause]
    UNSPECIFIED: Error.Cause
    PEER_LEFT: Error.Cause
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    CULPRITS_FIELD_NUMBER: _ClassVar[int]
    type: str
    message: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    cause: Error.Cause
    culprits: _containers.RepeatedCompositeFieldContainer[RankIdentity]
    def __init__(self, type: _Optional[str] = ..., message: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ..., cause: _Optional[_Union[Error.Cause, str]] = ..., culprits: _Optional[_Iterable[_Union[RankIdentity, _Mapping]]] = ...) -> None: ...

class RankIdentity(_message.Message):
    __slots__ = ("rank", "host_name", "pid")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host_name: str
    pid: int
    def __init__(self, rank: _Optional[int] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class Config(_message.Message):
    __slots__ = ("name", "link", "algorithm", "strict", "buffer_size", "connect_timeout", "timeout", "liveness_timeout", "requires_tls", "reattach_timeout", "connections", "round_trip")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    BUFFER_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONNECT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_TLS_FIELD_NUMBER: _ClassVar[int]
    REATTACH_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    name: str
    link: str
    algorithm: str
    strict: bool
    buffer_size: int
    connect_timeout: float
    timeout: float
    liveness_timeout: float
    requires_tls: bool
    reattach_timeout: float
    connections: int
    round_trip: float
    def __init__(self, name: _Optional[str] = ..., link: _Optional[str] = ..., algorithm: _Optional[str] = ..., strict: bool = ..., buffer_size: _Optional[int] = ..., connect_timeout: _Optional[float] = ..., timeout: _Optional[float] = ..., liveness_timeout: _Optional[float] = ..., requires_tls: bool = ..., reattach_timeout: _Optional[float] = ..., connections: _Optional[int] = ..., round_trip: _Optional[float] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("op", "dtype", "item_bytes", "count", "reduction", "root", "label", "counts", "send_counts", "recv_counts", "preamble_of")
    OP_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ITEM_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SEND_COUNTS_FIELD_NUMBER: _ClassVar[int]
    RECV_COUNTS_FIELD_NUMBER: _ClassVar[int]
    PREAMBLE_OF_FIELD_NUMBER: _ClassVar[int]
    op: str
    dtype: str
    item_bytes: int
    count: int
    reduction: str
    root: int
    label: str
    counts: _containers.RepeatedScalarFieldContainer[int]
    send_counts: _containers.RepeatedScalarFieldContainer[int]
    recv_counts: _containers.RepeatedScalarFieldContainer[int]
    preamble_of: str
    def __init__(self, op: _Optional[str] = ..., dtype: _Optional[str] = ..., item_bytes: _Optional[int] = ..., count: _Optional[int] = ..., reduction: _Optional[str] = ..., root: _Optional[int] = ..., label: _Optional[str] = ..., counts: _Optional[_Iterable[int]] = ..., send_counts: _Optional[_Iterable[int]] = ..., recv_counts: _Optional[_Iterable[int]] = ..., preamble_of: _Optional[str] = ...) -> None: ...
