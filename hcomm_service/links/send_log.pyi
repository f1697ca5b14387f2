from typing_extensions import disjoint_base

@disjoint_base
class SendLog:
    def __init__(self, window_bytes: int) -> None: ...
