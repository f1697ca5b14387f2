from hcomm_proto.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Card(_message.Message):
    __slots__ = ("rank", "member_id", "host", "control_port", "data_port", "shm_sockets", "link", "host_name", "pid", "host_keys", "table")
    RANK_FIELD_NUMBER: _ClassVar[int]
    MEMBER_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    CONTROL_PORT_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    SHM_SOCKETS_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_KEYS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    member_id: str
    host: str
    control_port: int
    data_port: int
    shm_sockets: _containers.RepeatedScalarFieldContainer[str]
    link: str
    host_name: str
    pid: int
    host_keys: _containers.RepeatedScalarFieldContainer[str]
    table: TableClaim
    def __init__(self, rank: _Optional[int] = ..., member_id: _Optional[str] = ..., host: _Optional[str] = ..., control_port: _Optional[int] = ..., data_port: _Optional[int] = ..., shm_sockets: _Optional[_Iterable[str]] = ..., link: _Optional[str] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ..., host_keys: _Optional[_Iterable[str]] = ..., table: _Optional[_Union[TableClaim, _Mapping]] = ...) -> None: ...

class TableClaim(_message.Message):
    __slots__ = ("digest", "server")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    digest: str
    server: int
    def __init__(self, digest: _Optional[str] = ..., server: _Optional[int] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("protocol_version", "size", "card", "config", "timeout", "root_ip")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ROOT_IP_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    size: int
    card: Card
    config: _common_pb2.Config
    timeout: float
    root_ip: str
    def __init__(self, protocol_version: _Optional[int] = ..., size: _Optional[int] = ..., card: _Optional[_Union[Card, _Mapping]] = ..., config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., timeout: _Optional[float] = ..., root_ip: _Optional[str] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("comm_id", "epoch", "name", "cards", "root_ip")
    COMM_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    ROOT_IP_FIELD_NUMBER: _ClassVar[int]
    comm_id: str
    epoch: int
    name: str
    cards: _containers.RepeatedCompositeFieldContainer[Card]
    root_ip: str
    def __init__(self, comm_id: _Optional[str] = ..., epoch: _Optional[int] = ..., name: _Optional[str] = ..., cards: _Optional[_Iterable[_Union[Card, _Mapping]]] = ..., root_ip: _Optional[str] = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("membership", "seal")
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    membership: bytes
    seal: bytes
    def __init__(self, membership: _Optional[bytes] = ..., seal: _Optional[bytes] = ...) -> None: ...
