"""The target's side: the arrays that this rank has opened. server.pyx serves the accesses that come as messages."""

import secrets
import threading

from hcomm._one_sided.mapping import Gate
from hcomm._one_sided.protocol import Answer, Request
from hcomm._one_sided.server import Registration, Registry, Server
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError
from hcomm_proto.limits import REGISTRATIONS_MAX
from hcomm_proto.session import Session


class Target:
    """This rank's registered arrays. It starts to serve requests at the first registration."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._registry = Registry()
        self._registered: dict[int, Registration] = {}
        # Removed, but perhaps still being accessed. They stay here if Ctrl-C ends the wait for that.
        self._draining: set[Registration] = set()
        self._lock = threading.RLock()
        self._listening = False

    @property
    def has_arrays(self) -> bool:
        return bool(self._registered)

    def register(self, data: Array, read_only: bool, gate: Gate | None) -> int:
        """Gives the random key by which requests name the array."""
        key = secrets.randbits(63)
        self._session.mailbox()  # Starting it may fail, and then nothing must have been registered.
        with self._lock:
            if len(self._registered) == REGISTRATIONS_MAX:
                raise InvalidArgumentError(f"{REGISTRATIONS_MAX} arrays are registered already; deregister some")
            self._registered[key] = Registration(data, read_only, gate)
            self._registry.add(key, self._registered[key])
            was_listening, self._listening = self._listening, True
        if not was_listening:
            self._listen()
        return key

    def deregister(self, key: int, timeout_s: float) -> None:
        """Waits for granted accesses. `timeout_s` bounds mapped ones; those by message have their own timeout."""
        for registration in self._remove([key]):
            if registration.gate and not registration.gate.wait_until_empty(timeout_s):
                raise CommTimeoutError(f"a rank on this host has been in the middle of an access for {timeout_s:g} s")

    def rebind(self, session: Session) -> None:
        """Moves to the next epoch's session, once every transfer of the last has ended."""
        with self._lock:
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
        writable = [each for each in self._remove(list(self._registered)) if not each.read_only]
        return [len(each.data) for each in writable if each.gate and not each.gate.wait_until_empty(mapped_timeout_s)]

    def admit(self, request: Request) -> tuple[Answer, Registration | None]:
        """Checks a request from this very rank. If it is granted, the caller must release the registration."""
        answer, registration = self._registry.admit(request)
        return Answer(answer), registration

    def _remove(self, keys: list[int]) -> list[Registration]:
        """Refuses later accesses, and waits for those by message that were granted."""
        removed = []
        with self._lock:
            for key in self._registered.keys() & keys:
                self._draining.add(registration := self._registered[key])
                self._registry.remove(key)
                removed.append(self._registered.pop(key))
                if registration.gate:
                    registration.gate.shut()
        for registration in removed:
            registration.await_accesses()
            self._draining.discard(registration)
        return removed

    def _listen(self) -> None:
        Server(self._registry, self._session.mailbox(), self.shut_gates)  # The mailbox keeps it, and so keeps us.
