from hcomm_proto.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Snapshot(_message.Message):
    __slots__ = ("version", "body", "checksum")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    version: int
    body: bytes
    checksum: bytes
    def __init__(self, version: _Optional[int] = ..., body: _Optional[bytes] = ..., checksum: _Optional[bytes] = ...) -> None: ...

class SnapshotBody(_message.Message):
    __slots__ = ("step", "rank_table", "table_is_given", "world", "subs")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RANK_TABLE_FIELD_NUMBER: _ClassVar[int]
    TABLE_IS_GIVEN_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    SUBS_FIELD_NUMBER: _ClassVar[int]
    step: int
    rank_table: str
    table_is_given: bool
    world: SavedCommunicator
    subs: _containers.RepeatedCompositeFieldContainer[SavedCommunicator]
    def __init__(self, step: _Optional[int] = ..., rank_table: _Optional[str] = ..., table_is_given: bool = ..., world: _Optional[_Union[SavedCommunicator, _Mapping]] = ..., subs: _Optional[_Iterable[_Union[SavedCommunicator, _Mapping]]] = ...) -> None: ...

class SavedCommunicator(_message.Message):
    __slots__ = ("config", "rank", "epoch", "completed", "world_ranks", "rank_in_parent")
    class CompletedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    WORLD_RANKS_FIELD_NUMBER: _ClassVar[int]
    RANK_IN_PARENT_FIELD_NUMBER: _ClassVar[int]
    config: _common_pb2.Config
    rank: int
    epoch: int
    completed: _containers.ScalarMap[str, int]
    world_ranks: _containers.RepeatedScalarFieldContainer[int]
    rank_in_parent: int
    def __init__(self, config: _Optional[_Union[_common_pb2.Config, _Mapping]] = ..., rank: _Optional[int] = ..., epoch: _Optional[int] = ..., completed: _Optional[_Mapping[str, int]] = ..., world_ranks: _Optional[_Iterable[int]] = ..., rank_in_parent: _Optional[int] = ...) -> None: ...
