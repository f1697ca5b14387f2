"""The target's side. It runs in callbacks, on the thread that moves this rank's messages."""

import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from hcomm._one_sided.mapping import Gate
from hcomm._one_sided.protocol import NOTHING, Answer, Request, judge, message, next_request
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError
from hcomm_proto.limits import REGISTRATIONS_MAX
from hcomm_proto.parts import Purpose, Transfer
from hcomm_proto.session import Session


@dataclass
class _Registration:
    data: Array
    read_only: bool
    gate: Gate | None
    accesses: int = 0


class Target:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._registered: dict[int, _Registration] = {}
        self._changed = threading.Condition()
        self._listening = False

    def register(self, data: Array, read_only: bool, gate: Gate | None) -> int:
        key = secrets.randbits(63)
        with self._changed:
            if len(self._registered) == REGISTRATIONS_MAX:
                raise InvalidArgumentError(f"{REGISTRATIONS_MAX} arrays are registered already; deregister some")
            self._registered[key] = _Registration(data, read_only, gate)
            was_listening, self._listening = self._listening, True
        if not was_listening:
            self._listen()
        return key

    def deregister(self, key: int, timeout_s: float) -> None:
        """Waits for accesses that were granted. Those by message have the communicator's timeout of their own."""
        with self._changed:
            if not (registration := self._registered.pop(key, None)):
                return
            if registration.gate:
                registration.gate.shut()
            self._changed.wait_for(lambda: not registration.accesses)
        if registration.gate and not registration.gate.wait_until_empty(timeout_s):
            raise CommTimeoutError(f"a rank on this host has been in the middle of an access for {timeout_s:g} s")

    def rebind(self, session: Session) -> None:
        """To the next epoch, once every transfer of the last has ended."""
        with self._changed:
            self._session = session
            for registration in self._registered.values():
                if registration.gate:
                    registration.gate.open()
        if self._listening:
            self._listen()

    def shut_gates(self) -> None:
        for registration in self._registered.copy().values():
            if registration.gate:
                registration.gate.shut()

    def deregister_all(self, mapped_timeout_s: float = 0) -> list[int]:
        """Gives the size in bytes of each writable array that a rank on this host is still accessing."""
        self.shut_gates()
        with self._changed:
            registrations, self._registered = list(self._registered.values()), {}
            self._changed.wait_for(lambda: not any(each.accesses for each in registrations))
        writable = (each for each in registrations if not each.read_only)
        return [len(each.data) for each in writable if each.gate and not each.gate.wait_until_empty(mapped_timeout_s)]

    def admit(self, request: Request) -> tuple[Answer, _Registration | None]:
        """Whoever is granted access must `release` it."""
        with self._changed:
            registration = self._registered.get(request.key)
            if not registration:
                return Answer.UNKNOWN, None
            if answer := judge(request, len(registration.data), registration.read_only):
                return answer, None
            registration.accesses += 1
            return Answer.GRANTED, registration

    def release(self, registration: _Registration) -> None:
        with self._changed:
            registration.accesses -= 1
            self._changed.notify_all()

    def _listen(self) -> None:
        incoming = next_request()
        incoming.outcome.add_done_callback(partial(self._serve, incoming))
        self._session.post([incoming])

    def _serve(self, incoming: Transfer, outcome: Future[int]) -> None:
        if outcome.exception():  # The communicator has ended, or every other rank has left.
            self.shut_gates()
            return
        assert isinstance(incoming.part, np.ndarray)
        origin, request = outcome.result(), Request.unpack(incoming.part)
        answer, registration = self.admit(request)

        def exchange(sending: bool, data: Array) -> Transfer:
            return message(Purpose.ACCESS, sending, origin, 2 * request.number + sending, data, len(data), None)

        def finish(moved: Future[int]) -> None:
            assert registration
            if request.writes and not moved.exception():
                self._session.post([exchange(True, NOTHING)])  # It has landed.
            self.release(registration)

        transfers = [exchange(True, np.array([answer], BYTE))]
        if registration:
            span = registration.data[request.offset_bytes : request.offset_bytes + request.size_bytes]
            transfers.append(exchange(not request.writes, span))
            transfers[-1].outcome.add_done_callback(finish)
        self._session.post(transfers)
        self._listen()
