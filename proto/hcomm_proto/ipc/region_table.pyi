from typing_extensions import CapsuleType, disjoint_base

__pyx_capi__: dict[str, CapsuleType]

@disjoint_base
class RegionTable:
    def add(self, key: int, value: int, size_bytes: int) -> None: ...
    def discard(self, key: int) -> None: ...

lendable: RegionTable

def locate_bytes(address: int, size_bytes: int) -> tuple[int, int] | None: ...
