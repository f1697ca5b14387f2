from hcomm_proto.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WatchRequest(_message.Message):
    __slots__ = ("rank", "stamp")
    RANK_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    rank: int
    stamp: int
    def __init__(self, rank: _Optional[int] = ..., stamp: _Optional[int] = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("notices",)
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    def __init__(self, notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("stamp", "notices")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    def __init__(self, stamp: _Optional[int] = ..., notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("notices",)
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    def __init__(self, notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("loss", "goodbye", "failure", "suspension", "departure", "shortage", "confirmation")
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SUSPENSION_FIELD_NUMBER: _ClassVar[int]
    DEPARTURE_FIELD_NUMBER: _ClassVar[int]
    SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    loss: Loss
    goodbye: RankReport
    failure: _common_pb2.Error
    suspension: RankReport
    departure: Departure
    shortage: Shortage
    confirmation: int
    def __init__(self, loss: _Optional[_Union[Loss, _Mapping]] = ..., goodbye: _Optional[_Union[RankReport, _Mapping]] = ..., failure: _Optional[_Union[_common_pb2.Error, _Mapping]] = ..., suspension: _Optional[_Union[RankReport, _Mapping]] = ..., departure: _Optional[_Union[Departure, _Mapping]] = ..., shortage: _Optional[_Union[Shortage, _Mapping]] = ..., confirmation: _Optional[int] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("rank", "abstains")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ABSTAINS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    abstains: bool
    def __init__(self, rank: _Optional[int] = ..., abstains: bool = ...) -> None: ...

class Shortage(_message.Message):
    __slots__ = ("rank", "description")
    RANK_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    rank: int
    description: str
    def __init__(self, rank: _Optional[int] = ..., description: _Optional[str] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("rank", "reason")
    RANK_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    rank: int
    reason: str
    def __init__(self, rank: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class InspectRequest(_message.Message):
    __slots__ = ("stream", "sequence", "latest_calls", "latest_transfers", "threads", "stacks")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LATEST_CALLS_FIELD_NUMBER: _ClassVar[int]
    LATEST_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    sequence: int
    latest_calls: int
    latest_transfers: int
    threads: bool
    stacks: bool
    def __init__(self, stream: _Optional[str] = ..., sequence: _Optional[int] = ..., latest_calls: _Optional[int] = ..., latest_transfers: _Optional[int] = ..., threads: bool = ..., stacks: bool = ...) -> None: ...

class RankReport(_message.Message):
    __slots__ = ("rank", "streams", "transfer", "error", "is_suspended", "ended_transfers", "unfinished_transfers", "unfinished_transfer_count", "threads", "time_ns")
    RANK_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    ENDED_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_TRANSFER_COUNT_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    TIME_NS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    streams: _containers.RepeatedCompositeFieldContainer[StreamReport]
    transfer: TransferReport
    error: str
    is_suspended: bool
    ended_transfers: _containers.RepeatedCompositeFieldContainer[TransferReport]
    unfinished_transfers: _containers.RepeatedCompositeFieldContainer[TransferReport]
    unfinished_transfer_count: int
    threads: ThreadsReport
    time_ns: int
    def __init__(self, rank: _Optional[int] = ..., streams: _Optional[_Iterable[_Union[StreamReport, _Mapping]]] = ..., transfer: _Optional[_Union[TransferReport, _Mapping]] = ..., error: _Optional[str] = ..., is_suspended: bool = ..., ended_transfers: _Optional[_Iterable[_Union[TransferReport, _Mapping]]] = ..., unfinished_transfers: _Optional[_Iterable[_Union[TransferReport, _Mapping]]] = ..., unfinished_transfer_count: _Optional[int] = ..., threads: _Optional[_Union[ThreadsReport, _Mapping]] = ..., time_ns: _Optional[int] = ...) -> None: ...

class ThreadsReport(_message.Message):
    __slots__ = ("blocked_count", "awaiting_count", "other_count", "has_idle_event_loop", "stacks", "unknown_because")
    BLOCKED_COUNT_FIELD_NUMBER: _ClassVar[int]
    AWAITING_COUNT_FIELD_NUMBER: _ClassVar[int]
    OTHER_COUNT_FIELD_NUMBER: _ClassVar[int]
    HAS_IDLE_EVENT_LOOP_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_BECAUSE_FIELD_NUMBER: _ClassVar[int]
    blocked_count: int
    awaiting_count: int
    other_count: int
    has_idle_event_loop: bool
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    unknown_because: str
    def __init__(self, blocked_count: _Optional[int] = ..., awaiting_count: _Optional[int] = ..., other_count: _Optional[int] = ..., has_idle_event_loop: bool = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., unknown_because: _Optional[str] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("thread", "frames", "omitted_count")
    THREAD_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OMITTED_COUNT_FIELD_NUMBER: _ClassVar[int]
    thread: str
    frames: _containers.RepeatedScalarFieldContainer[str]
    omitted_count: int
    def __init__(self, thread: _Optional[str] = ..., frames: _Optional[_Iterable[str]] = ..., omitted_count: _Optional[int] = ...) -> None: ...

class TransferReport(_message.Message):
    __slots__ = ("description", "waiting_for", "waited", "needs_match", "size_bytes", "start_ns", "end_ns", "has_succeeded")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    NEEDS_MATCH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    START_NS_FIELD_NUMBER: _ClassVar[int]
    END_NS_FIELD_NUMBER: _ClassVar[int]
    HAS_SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    description: str
    waiting_for: _containers.RepeatedScalarFieldContainer[int]
    waited: float
    needs_match: bool
    size_bytes: int
    start_ns: int
    end_ns: int
    has_succeeded: bool
    def __init__(self, description: _Optional[str] = ..., waiting_for: _Optional[_Iterable[int]] = ..., waited: _Optional[float] = ..., needs_match: bool = ..., size_bytes: _Optional[int] = ..., start_ns: _Optional[int] = ..., end_ns: _Optional[int] = ..., has_succeeded: bool = ...) -> None: ...

class StreamReport(_message.Message):
    __slots__ = ("name", "started", "finished", "waiting_for", "waited", "calls")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    name: str
    started: int
    finished: int
    waiting_for: _containers.RepeatedScalarFieldContainer[int]
    waited: float
    calls: _containers.RepeatedCompositeFieldContainer[CallRecord]
    def __init__(self, name: _Optional[str] = ..., started: _Optional[int] = ..., finished: _Optional[int] = ..., waiting_for: _Optional[_Iterable[int]] = ..., waited: _Optional[float] = ..., calls: _Optional[_Iterable[_Union[CallRecord, _Mapping]]] = ...) -> None: ...

class CallRecord(_message.Message):
    __slots__ = ("sequence", "signature", "description", "algorithm", "size_bytes", "start_ns", "end_ns")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    START_NS_FIELD_NUMBER: _ClassVar[int]
    END_NS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    signature: bytes
    description: str
    algorithm: str
    size_bytes: int
    start_ns: int
    end_ns: int
    def __init__(self, sequence: _Optional[int] = ..., signature: _Optional[bytes] = ..., description: _Optional[str] = ..., algorithm: _Optional[str] = ..., size_bytes: _Optional[int] = ..., start_ns: _Optional[int] = ..., end_ns: _Optional[int] = ...) -> None: ...
