from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Chunk(_message.Message):
    __slots__ = ("header", "consumed_count", "payload", "received_count", "serial", "is_last", "is_closed")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CONSUMED_COUNT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_COUNT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    IS_CLOSED_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    consumed_count: int
    payload: bytes
    received_count: int
    serial: int
    is_last: bool
    is_closed: bool
    def __init__(self, header: _Optional[bytes] = ..., consumed_count: _Optional[int] = ..., payload: _Optional[bytes] = ..., received_count: _Optional[int] = ..., serial: _Optional[int] = ..., is_last: bool = ..., is_closed: bool = ...) -> None: ...
