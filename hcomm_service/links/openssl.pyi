import ctypes

from typing_extensions import disjoint_base

from hcomm_proto.net.tls import Tls

LIBRARIES: tuple[str | None, ...]

@disjoint_base
class TlsContext:
    def __init__(self, tls: Tls, records_per_key: int = ...) -> None: ...
    @property
    def tls(self) -> Tls: ...

def find_library() -> ctypes.CDLL: ...
