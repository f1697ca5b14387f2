from typing_extensions import disjoint_base

@disjoint_base
class Recorder:
    def latest(self) -> list[tuple[int, int, int, int]]: ...
