"""The state of one rank in one communicator."""

from dataclasses import dataclass

from hcomm._ops.jobs import Place
from hcomm._streams.queue import CallQueue
from hcomm_proto.config.settings import Settings
from hcomm_proto.session import Session


@dataclass
class CommunicatorState:
    """What the parts of a communicator share."""

    place: Place
    queue: CallQueue
    session: Session
    settings: Settings
