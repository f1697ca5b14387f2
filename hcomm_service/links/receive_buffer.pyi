from typing_extensions import disjoint_base

JOINED_BYTES_MAX: int

@disjoint_base
class ReceiveBuffer:
    def __init__(self, frame_bytes_max: int, window_bytes: int) -> None: ...
