from typing_extensions import disjoint_base

from hcomm_service.engine.p2p.matching import Matcher
from hcomm_service.engine.p2p.progress import Progress

@disjoint_base
class Channel:
    def __init__(self, peer: int, lane: Progress, matcher: Matcher) -> None: ...
