from hcomm_proto.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MemberInfo(_message.Message):
    __slots__ = ("rank", "member_id", "host", "control_port", "data_port", "shm_sockets", "link", "host_name", "pid", "host_keys", "table", "participant_id", "past", "cores", "connections", "round_trip")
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
    PARTICIPANT_ID_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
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
    participant_id: str
    past: Past
    cores: Cores
    connections: int
    round_trip: float
    def __init__(self, rank: _Optional[int] = ..., member_id: _Optional[str] = ..., host: _Optional[str] = ..., control_port: _Optional[int] = ..., data_port: _Optional[int] = ..., shm_sockets: _Optional[_Iterable[str]] = ..., link: _Optional[str] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ..., host_keys: _Optional[_Iterable[str]] = ..., table: _Optional[_Union[TableClaim, _Mapping]] = ..., participant_id: _Optional[str] = ..., past: _Optional[_Union[Past, _Mapping]] = ..., cores: _Optional[_Union[Cores, _Mapping]] = ..., connections: _Optional[int] = ..., round_trip: _Optional[float] = ...) -> None: ...

class Cores(_message.Message):
    __slots__ = ("cpu_mask", "quota_cores", "quota_cgroup_id", "has_local_client", "has_slow_shared_cache")
    CPU_MASK_FIELD_NUMBER: _ClassVar[int]
    QUOTA_CORES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_CGROUP_ID_FIELD_NUMBER: _ClassVar[int]
    HAS_LOCAL_CLIENT_FIELD_NUMBER: _ClassVar[int]
    HAS_SLOW_SHARED_CACHE_FIELD_NUMBER: _ClassVar[int]
    cpu_mask: bytes
    quota_cores: float
    quota_cgroup_id: int
    has_local_client: bool
    has_slow_shared_cache: bool
    def __init__(self, cpu_mask: _Optional[bytes] = ..., quota_cores: _Optional[float] = ..., quota_cgroup_id: _Optional[int] = ..., has_local_client: bool = ..., has_slow_shared_cache: bool = ...) -> None: ...

class Past(_message.Message):
    __slots__ = ("rank", "epoch", "completed", "step", "subs")
    class CompletedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SUBS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    epoch: int
    completed: _containers.ScalarMap[str, int]
    step: int
    subs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[int] = ..., epoch: _Optional[int] = ..., completed: _Optional[_Mapping[str, int]] = ..., step: _Optional[int] = ..., subs: _Optional[_Iterable[int]] = ...) -> None: ...

class TableClaim(_message.Message):
    __slots__ = ("digest", "server")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    digest: str
    server: int
    def __init__(self, digest: _Optional[str] = ..., server: _Optional[int] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("protocol_version", "size", "info", "config", "timeout", "root_ip", "regrouping")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ROOT_IP_FIELD_NUMBER: _ClassVar[int]
    REGROUPING_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    size: int
    info: MemberInfo
    config: _common_pb2.Config
    timeout: float
    root_ip: str
    regrouping: Regrouping
    def __init__(self, protocol_version: _Optional[int] = ..., size: _Optional[int] = ..., info: _Optional[_Union[MemberInfo, _Mapping]] = ..., config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., timeout: _Optional[float] = ..., root_ip: _Optional[str] = ..., regrouping: _Optional[_Union[Regrouping, _Mapping]] = ...) -> None: ...

class Regrouping(_message.Message):
    __slots__ = ("purpose", "exclude", "count", "epoch", "stamp", "suspects", "newcomers", "abstainers", "is_confirmed", "attempt")
    class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        GROW: _ClassVar[Regrouping.Purpose]
        RESUME: _ClassVar[Regrouping.Purpose]
        SHRINK: _ClassVar[Regrouping.Purpose]
    GROW: Regrouping.Purpose
    RESUME: Regrouping.Purpose
    SHRINK: Regrouping.Purpose
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    NEWCOMERS_FIELD_NUMBER: _ClassVar[int]
    ABSTAINERS_FIELD_NUMBER: _ClassVar[int]
    IS_CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    purpose: Regrouping.Purpose
    exclude: _containers.RepeatedScalarFieldContainer[int]
    count: int
    epoch: int
    stamp: int
    suspects: _containers.RepeatedScalarFieldContainer[int]
    newcomers: _containers.RepeatedCompositeFieldContainer[MemberInfo]
    abstainers: _containers.RepeatedScalarFieldContainer[int]
    is_confirmed: bool
    attempt: int
    def __init__(self, purpose: _Optional[_Union[Regrouping.Purpose, str]] = ..., exclude: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., epoch: _Optional[int] = ..., stamp: _Optional[int] = ..., suspects: _Optional[_Iterable[int]] = ..., newcomers: _Optional[_Iterable[_Union[MemberInfo, _Mapping]]] = ..., abstainers: _Optional[_Iterable[int]] = ..., is_confirmed: bool = ..., attempt: _Optional[int] = ...) -> None: ...

class VoteRequest(_message.Message):
    __slots__ = ("epoch", "stamp", "ballot", "proposal")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    BALLOT_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    stamp: int
    ballot: int
    proposal: JoinReply
    def __init__(self, epoch: _Optional[int] = ..., stamp: _Optional[int] = ..., ballot: _Optional[int] = ..., proposal: _Optional[_Union[JoinReply, _Mapping]] = ...) -> None: ...

class VoteReply(_message.Message):
    __slots__ = ("promised", "accepted_ballot", "accepted", "decided", "coordinator")
    PROMISED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_BALLOT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    DECIDED_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    promised: int
    accepted_ballot: int
    accepted: JoinReply
    decided: JoinReply
    coordinator: int
    def __init__(self, promised: _Optional[int] = ..., accepted_ballot: _Optional[int] = ..., accepted: _Optional[_Union[JoinReply, _Mapping]] = ..., decided: _Optional[_Union[JoinReply, _Mapping]] = ..., coordinator: _Optional[int] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("comm_id", "epoch", "name", "members", "root_ip", "stamp", "keeps_counts")
    COMM_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    ROOT_IP_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    KEEPS_COUNTS_FIELD_NUMBER: _ClassVar[int]
    comm_id: str
    epoch: int
    name: str
    members: _containers.RepeatedCompositeFieldContainer[MemberInfo]
    root_ip: str
    stamp: int
    keeps_counts: bool
    def __init__(self, comm_id: _Optional[str] = ..., epoch: _Optional[int] = ..., name: _Optional[str] = ..., members: _Optional[_Iterable[_Union[MemberInfo, _Mapping]]] = ..., root_ip: _Optional[str] = ..., stamp: _Optional[int] = ..., keeps_counts: bool = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("membership", "seal")
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    membership: bytes
    seal: bytes
    def __init__(self, membership: _Optional[bytes] = ..., seal: _Optional[bytes] = ...) -> None: ...
