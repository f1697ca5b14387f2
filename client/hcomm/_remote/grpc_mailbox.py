"""Runs sends and receives on a daemon that shares no memory with this process."""

import concurrent.futures
import copy
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hcomm._remote.connection import Pipe
from hcomm._remote.owner import Owner
from hcomm._remote.python_mailbox import PythonMailbox
from hcomm_proto.collective.parts import NO_MATCH, Transfer, read_part, write_part
from hcomm_proto.dtypes import BYTE
from hcomm_proto.errors import HcommError, error_from_proto
from hcomm_proto.limits import EAGER_BYTES_MAX
from hcomm_proto.v1 import daemon_pb2 as pb


class GrpcMailbox(PythonMailbox):
    """A `Mailbox` that describes each transfer to the daemon in a gRPC message.

    A small transfer's data goes with that message or its reply. For a large one, the daemon asks for or delivers one
    piece at a time. A reader thread serves those requests, and sets each transfer's outcome.
    """

    # Only compiled mailboxes need this flag. An interrupted call of this one can be found on the Python stack.
    is_in_interrupted_call = False

    def __init__(self, pipe: Pipe, owner: Owner) -> None:
        super().__init__()
        self._pipe = pipe
        self._owner = owner
        self._pending: dict[int, Transfer] = {}
        self._sending = threading.Lock()
        self._failure: HcommError | None = None
        self._caught_up = threading.Event()
        self._reader = threading.Thread(target=self._read_replies, name="hcomm-transfers", daemon=True)
        self._reader.start()

    def post(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            with self._sending:
                failure = self._failure
                if not failure:
                    message = self._describe(transfer)
                    self._pending[message.id] = transfer
                    self._pipe.send(pb.TransferRequest(transfer=message))
            if failure:
                transfer.outcome.set_exception(copy.copy(failure))

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        if not transfers:
            return
        try:
            self.post(transfers)
            concurrent.futures.wait([transfer.outcome for transfer in transfers])
        except BaseException as error:  # A transfer's own error is in its outcome, so this is an interruption.
            self._owner.abort_interrupted(error, transfers[0])
            raise

    def await_posted(self) -> None:
        """Waits until the daemon has every posted transfer, since a unary RPC could overtake them."""
        with self._sending:
            if self._failure or not self._pending:
                return
            self._pipe.send(pb.TransferRequest())
        self._caught_up.wait()

    def join(self, timeout_s: float | None) -> bool:
        """Waits for the daemon to end the pipe. Returns False if the time runs out."""
        self._reader.join(timeout_s)
        return not self._reader.is_alive()

    def _describe(self, transfer: Transfer) -> pb.Transfer:
        message = pb.Transfer(
            id=id(transfer),
            sending=transfer.sending,
            peer=transfer.peer,
            tag=transfer.tag,
            dtype=transfer.dtype,
            size_bytes=transfer.size_bytes,
            timeout=transfer.timeout_s,
            purpose=transfer.purpose.name,
            any_tag=transfer.tag is None,
            any_size=transfer.is_any_size,
            action=transfer.action.name,
            target=id(transfer.target) if transfer.target else 0,
        )
        if transfer.sending and transfer.size_bytes <= EAGER_BYTES_MAX:
            message.data = _read_piece(transfer, 0, transfer.size_bytes)
        return message

    def _read_replies(self) -> None:
        """The reader thread. When the pipe ends, it fails every transfer that is still pending."""
        failure = None
        try:
            while reply := self._pipe.receive(pb.TransferReply):
                self._handle_reply(reply)
        except HcommError as error:
            failure = error
        except MemoryError as error:
            self._owner.abort_interrupted(error, "a send or receive")
        failure = failure or self._owner.why_ended()
        with self._sending:
            self._failure = failure
            self._pipe.close()
        self._caught_up.set()
        while self._pending:
            self._pending.popitem()[1].outcome.set_exception(copy.copy(failure))

    def _handle_reply(self, reply: pb.TransferReply) -> None:
        kind = reply.WhichOneof("kind")
        if kind is None:
            self._caught_up.set()
        elif reply.id not in self._pending:
            raise error_from_proto(reply.error)
        elif kind == "error":
            self._pending.pop(reply.id).outcome.set_exception(error_from_proto(reply.error))
        elif kind == "no_match":
            self._pending.pop(reply.id).outcome.set_result(NO_MATCH)
        elif kind == "done":
            transfer = self._pending[reply.id]
            if reply.data:
                _write_piece(transfer, 0, reply)
            if transfer.tag is None:
                transfer.tag = reply.tag
            if transfer.action:
                transfer.dtype, transfer.size_bytes = reply.dtype, reply.size_bytes
            del self._pending[reply.id]
            transfer.outcome.set_result(reply.done)
        else:
            answer = self._move_piece(self._pending[reply.id], reply)
            self._pipe.send(pb.TransferRequest(answer=answer))

    def _move_piece(self, transfer: Transfer, reply: pb.TransferReply) -> bytes:
        if transfer.sending:
            return _read_piece(transfer, reply.fetch.offset_bytes, reply.fetch.size_bytes)
        _write_piece(transfer, reply.store.offset_bytes, reply)
        return b""


def _write_piece(transfer: Transfer, offset_bytes: int, reply: pb.TransferReply) -> None:
    if transfer.is_any_size and not offset_bytes:
        transfer.size_bytes = reply.size_bytes
        with suppress(MemoryError, ValueError):  # NumPy raises the second for a size that no array can have.
            transfer.part = np.empty(reply.size_bytes, BYTE)
    if transfer.is_any_size and isinstance(transfer.part, np.ndarray) and len(transfer.part) != transfer.size_bytes:
        return  # There is no memory for the message, so it is dropped.
    write_part(transfer.part, offset_bytes, np.frombuffer(reply.data, BYTE))


def _read_piece(transfer: Transfer, offset_bytes: int, size_bytes: int) -> bytes:
    piece = np.empty(size_bytes, BYTE)
    read_part(transfer.part, offset_bytes, piece)
    return piece.tobytes()
