from hcomm_proto.v1 import common_pb2 as _common_pb2
from hcomm_proto.v1 import peer_pb2 as _peer_pb2
from hcomm_proto.v1 import rendezvous_pb2 as _rendezvous_pb2
from hcomm_proto.v1 import status_pb2 as _status_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReportThreadsRequest(_message.Message):
    __slots__ = ("handle", "report")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    report: _peer_pb2.ThreadsReport
    def __init__(self, handle: _Optional[bytes] = ..., report: _Optional[_Union[_peer_pb2.ThreadsReport, _Mapping]] = ...) -> None: ...

class GetRootInfoRequest(_message.Message):
    __slots__ = ("config", "root_host")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    ROOT_HOST_FIELD_NUMBER: _ClassVar[int]
    config: _common_pb2.Config
    root_host: str
    def __init__(self, config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., root_host: _Optional[str] = ...) -> None: ...

class RootInfo(_message.Message):
    __slots__ = ("host", "port", "rendezvous_id", "fixed", "masked_secret", "mask_nonce", "members")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_ID_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    MASKED_SECRET_FIELD_NUMBER: _ClassVar[int]
    MASK_NONCE_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    rendezvous_id: str
    fixed: bool
    masked_secret: bytes
    mask_nonce: bytes
    members: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., rendezvous_id: _Optional[str] = ..., fixed: bool = ..., masked_secret: _Optional[bytes] = ..., mask_nonce: _Optional[bytes] = ..., members: _Optional[_Iterable[str]] = ...) -> None: ...

class CommInitRootInfoRequest(_message.Message):
    __slots__ = ("protocol_version", "n_ranks", "root_info", "rank", "config", "host_name", "pid", "table", "past")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    N_RANKS_FIELD_NUMBER: _ClassVar[int]
    ROOT_INFO_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    n_ranks: int
    root_info: RootInfo
    rank: int
    config: _common_pb2.Config
    host_name: str
    pid: int
    table: _rendezvous_pb2.TableClaim
    past: _rendezvous_pb2.Past
    def __init__(self, protocol_version: _Optional[int] = ..., n_ranks: _Optional[int] = ..., root_info: _Optional[_Union[RootInfo, _Mapping]] = ..., rank: _Optional[int] = ..., config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ..., table: _Optional[_Union[_rendezvous_pb2.TableClaim, _Mapping]] = ..., past: _Optional[_Union[_rendezvous_pb2.Past, _Mapping]] = ...) -> None: ...

class CreateSubCommRequest(_message.Message):
    __slots__ = ("handle", "ranks", "config", "past")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    ranks: _containers.RepeatedScalarFieldContainer[int]
    config: _common_pb2.Config
    past: _rendezvous_pb2.Past
    def __init__(self, handle: _Optional[bytes] = ..., ranks: _Optional[_Iterable[int]] = ..., config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., past: _Optional[_Union[_rendezvous_pb2.Past, _Mapping]] = ...) -> None: ...

class CommRegroupRequest(_message.Message):
    __slots__ = ("handle", "regrouping", "timeout")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    REGROUPING_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    regrouping: _rendezvous_pb2.Regrouping
    timeout: float
    def __init__(self, handle: _Optional[bytes] = ..., regrouping: _Optional[_Union[_rendezvous_pb2.Regrouping, _Mapping]] = ..., timeout: _Optional[float] = ...) -> None: ...

class CommAttachRequest(_message.Message):
    __slots__ = ("protocol_version", "name", "rank", "host_name", "pid")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    name: str
    rank: int
    host_name: str
    pid: int
    def __init__(self, protocol_version: _Optional[int] = ..., name: _Optional[str] = ..., rank: _Optional[int] = ..., host_name: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class ClientState(_message.Message):
    __slots__ = ("rank_table", "rank_in_parent", "family", "members")
    RANK_TABLE_FIELD_NUMBER: _ClassVar[int]
    RANK_IN_PARENT_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    rank_table: str
    rank_in_parent: int
    family: str
    members: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rank_table: _Optional[str] = ..., rank_in_parent: _Optional[int] = ..., family: _Optional[str] = ..., members: _Optional[_Iterable[str]] = ...) -> None: ...

class SetClientStateRequest(_message.Message):
    __slots__ = ("handle", "state")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    state: ClientState
    def __init__(self, handle: _Optional[bytes] = ..., state: _Optional[_Union[ClientState, _Mapping]] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("status", "past", "newcomers")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    NEWCOMERS_FIELD_NUMBER: _ClassVar[int]
    status: str
    past: _rendezvous_pb2.Past
    newcomers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, status: _Optional[str] = ..., past: _Optional[_Union[_rendezvous_pb2.Past, _Mapping]] = ..., newcomers: _Optional[_Iterable[str]] = ...) -> None: ...

class CommInfo(_message.Message):
    __slots__ = ("handle", "name", "rank", "size", "segment_bytes", "split_segment_bytes", "previous", "config", "client_state", "data_protocol_version", "processes_per_core", "is_over_quota", "round_bytes_max", "batch_rounds_max")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPLIT_SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    CLIENT_STATE_FIELD_NUMBER: _ClassVar[int]
    DATA_PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_PER_CORE_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_QUOTA_FIELD_NUMBER: _ClassVar[int]
    ROUND_BYTES_MAX_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROUNDS_MAX_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    name: str
    rank: int
    size: int
    segment_bytes: int
    split_segment_bytes: int
    previous: _containers.RepeatedCompositeFieldContainer[_rendezvous_pb2.Past]
    config: _common_pb2.Config
    client_state: ClientState
    data_protocol_version: int
    processes_per_core: float
    is_over_quota: bool
    round_bytes_max: int
    batch_rounds_max: int
    def __init__(self, handle: _Optional[bytes] = ..., name: _Optional[str] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., segment_bytes: _Optional[int] = ..., split_segment_bytes: _Optional[int] = ..., previous: _Optional[_Iterable[_Union[_rendezvous_pb2.Past, _Mapping]]] = ..., config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., client_state: _Optional[_Union[ClientState, _Mapping]] = ..., data_protocol_version: _Optional[int] = ..., processes_per_core: _Optional[float] = ..., is_over_quota: bool = ..., round_bytes_max: _Optional[int] = ..., batch_rounds_max: _Optional[int] = ...) -> None: ...

class CommRequest(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    def __init__(self, handle: _Optional[bytes] = ...) -> None: ...

class CommAbortRequest(_message.Message):
    __slots__ = ("handle", "reason", "may_return", "error")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MAY_RETURN_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    reason: str
    may_return: bool
    error: _common_pb2.Error
    def __init__(self, handle: _Optional[bytes] = ..., reason: _Optional[str] = ..., may_return: bool = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ...) -> None: ...

class CommBreakRequest(_message.Message):
    __slots__ = ("handle", "error")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    error: _common_pb2.Error
    def __init__(self, handle: _Optional[bytes] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("handle", "call")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    call: _common_pb2.Call
    def __init__(self, handle: _Optional[bytes] = ..., call: _Optional[_Union[_common_pb2.Call, _Mapping]] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("algorithm", "steps", "rounds", "sent_bytes")
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    algorithm: str
    steps: int
    rounds: int
    sent_bytes: int
    def __init__(self, algorithm: _Optional[str] = ..., steps: _Optional[int] = ..., rounds: _Optional[int] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class CollectiveRequest(_message.Message):
    __slots__ = ("attachment", "call", "timeout", "data", "refused", "placements", "steps", "steps_id")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEPS_ID_FIELD_NUMBER: _ClassVar[int]
    attachment: Attachment
    call: _common_pb2.Call
    timeout: float
    data: bytes
    refused: str
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    steps_id: int
    def __init__(self, attachment: _Optional[_Union[Attachment, _Mapping]] = ..., call: _Optional[_Union[_common_pb2.Call, _Mapping]] = ..., timeout: _Optional[float] = ..., data: _Optional[bytes] = ..., refused: _Optional[str] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., steps_id: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("call", "placements")
    CALL_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    call: _common_pb2.Call
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    def __init__(self, call: _Optional[_Union[_common_pb2.Call, _Mapping]] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ...) -> None: ...

class CollectiveReply(_message.Message):
    __slots__ = ("data", "error", "workspace")
    DATA_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    error: _common_pb2.Error
    workspace: Workspace
    def __init__(self, data: _Optional[bytes] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ..., workspace: _Optional[_Union[Workspace, _Mapping]] = ...) -> None: ...

class Attachment(_message.Message):
    __slots__ = ("handle", "stream", "staging_region_id", "workspace", "ring_region_id")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    STAGING_REGION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_FIELD_NUMBER: _ClassVar[int]
    RING_REGION_ID_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    stream: str
    staging_region_id: int
    workspace: Workspace
    ring_region_id: int
    def __init__(self, handle: _Optional[bytes] = ..., stream: _Optional[str] = ..., staging_region_id: _Optional[int] = ..., workspace: _Optional[_Union[Workspace, _Mapping]] = ..., ring_region_id: _Optional[int] = ...) -> None: ...

class Workspace(_message.Message):
    __slots__ = ("tag", "size_bytes", "region_id", "is_new")
    TAG_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REGION_ID_FIELD_NUMBER: _ClassVar[int]
    IS_NEW_FIELD_NUMBER: _ClassVar[int]
    tag: str
    size_bytes: int
    region_id: int
    is_new: bool
    def __init__(self, tag: _Optional[str] = ..., size_bytes: _Optional[int] = ..., region_id: _Optional[int] = ..., is_new: bool = ...) -> None: ...

class TransferRequest(_message.Message):
    __slots__ = ("attachment", "transfer", "answer")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    attachment: Attachment
    transfer: Transfer
    answer: bytes
    def __init__(self, attachment: _Optional[_Union[Attachment, _Mapping]] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ..., answer: _Optional[bytes] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("id", "sending", "peer", "tag", "dtype", "size_bytes", "timeout", "data", "placement", "purpose", "any_tag", "any_size", "action", "target")
    class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MESSAGE: _ClassVar[Transfer.Purpose]
        NOTIFY: _ClassVar[Transfer.Purpose]
        REQUEST: _ClassVar[Transfer.Purpose]
        ACCESS: _ClassVar[Transfer.Purpose]
    MESSAGE: Transfer.Purpose
    NOTIFY: Transfer.Purpose
    REQUEST: Transfer.Purpose
    ACCESS: Transfer.Purpose
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MOVE: _ClassVar[Transfer.Action]
        PROBE: _ClassVar[Transfer.Action]
        POLL: _ClassVar[Transfer.Action]
        CANCEL: _ClassVar[Transfer.Action]
    MOVE: Transfer.Action
    PROBE: Transfer.Action
    POLL: Transfer.Action
    CANCEL: Transfer.Action
    ID_FIELD_NUMBER: _ClassVar[int]
    SENDING_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    ANY_TAG_FIELD_NUMBER: _ClassVar[int]
    ANY_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    id: int
    sending: bool
    peer: int
    tag: int
    dtype: str
    size_bytes: int
    timeout: float
    data: bytes
    placement: Placement
    purpose: Transfer.Purpose
    any_tag: bool
    any_size: bool
    action: Transfer.Action
    target: int
    def __init__(self, id: _Optional[int] = ..., sending: bool = ..., peer: _Optional[int] = ..., tag: _Optional[int] = ..., dtype: _Optional[str] = ..., size_bytes: _Optional[int] = ..., timeout: _Optional[float] = ..., data: _Optional[bytes] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., purpose: _Optional[_Union[Transfer.Purpose, str]] = ..., any_tag: bool = ..., any_size: bool = ..., action: _Optional[_Union[Transfer.Action, str]] = ..., target: _Optional[int] = ...) -> None: ...

class TransferReply(_message.Message):
    __slots__ = ("id", "fetch", "store", "done", "error", "no_match", "data", "size_bytes", "tag", "dtype")
    ID_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NO_MATCH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    id: int
    fetch: Span
    store: Span
    done: int
    error: _common_pb2.Error
    no_match: Empty
    data: bytes
    size_bytes: int
    tag: int
    dtype: str
    def __init__(self, id: _Optional[int] = ..., fetch: _Optional[_Union[Span, _Mapping]] = ..., store: _Optional[_Union[Span, _Mapping]] = ..., done: _Optional[int] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ..., no_match: _Optional[_Union[Empty, _Mapping]] = ..., data: _Optional[bytes] = ..., size_bytes: _Optional[int] = ..., tag: _Optional[int] = ..., dtype: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("offset_bytes", "size_bytes")
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    offset_bytes: int
    size_bytes: int
    def __init__(self, offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("region_id", "offset_bytes")
    REGION_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    region_id: int
    offset_bytes: int
    def __init__(self, region_id: _Optional[int] = ..., offset_bytes: _Optional[int] = ...) -> None: ...
