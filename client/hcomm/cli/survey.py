"""Asks a daemon about every rank of its communicators, for `hcomm status` and `hcomm trace`."""

import io
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, TypeVar

import click
from google.protobuf import proto

from hcomm._remote.connection import Connection
from hcomm_proto.config.settings import Config, Settings
from hcomm_proto.errors import ConnectError, NotFoundError
from hcomm_proto.net import monitors
from hcomm_proto.net.address import socket_address
from hcomm_proto.v1.status_pb2 import RankStatus, StatusRequest

F = TypeVar("F", bound=Callable[..., Any])

_GREETING_S = 1.0
_REPLY_S = 10.0


class Target(NamedTuple):
    """The options that say which daemon to ask, and about which communicators."""

    daemon: str | None
    pid: int | None
    name: str | None


def target_options(command: F) -> F:
    """Adds the options of a `Target` to a command."""
    for option in (
        click.option("--name", help="Only communicators of this name."),
        click.option(
            "--pid", type=click.IntRange(1), help="Ask the daemon in this process: a rank's, or a separate one."
        ),
        click.option(
            "--daemon", metavar="ADDRESS", help="Ask the daemon at unix:PATH or HOST:PORT.  [default: HCOMM_DAEMON]"
        ),
    ):
        command = option(command)
    return command


def ask(target: Target, question: StatusRequest) -> list[list[RankStatus]]:
    """The status of every rank, with the details that `question` asks for, in one list for each communicator.

    If `target` names no daemon, it covers all of this user's communicators on this machine.
    """
    if target.daemon and target.pid:
        raise click.UsageError("give --daemon or --pid, not both")
    request = StatusRequest(name=target.name)
    request.MergeFrom(question)
    settings = Settings.resolve(Config(daemon="" if target.pid else target.daemon))
    comms: dict[str, list[RankStatus]] = {}
    for status in _ask_over_grpc(settings, request) if settings.daemon else _ask_monitors(target.pid, request):
        comms.setdefault(status.comm_id, []).append(status)
    if target.name and not comms:
        raise NotFoundError(f"no communicator is called {target.name!r}; leave --name out to see them all")
    return list(comms.values())


def _ask_over_grpc(settings: Settings, request: StatusRequest) -> Iterator[RankStatus]:
    with closing(Connection(settings)) as connection, connection.translating_errors():
        yield from connection.start("Status", request)


def _ask_monitors(pid: int | None, request: StatusRequest) -> Iterator[RankStatus]:
    """Asks the daemons on this machine through their monitor sockets: all of them, or the one in process `pid`."""
    with ExitStack() as held:
        connections: dict[int, socket.socket] = {}
        poller = select.poll()
        for name, owner in monitors.find_socket_names().items():
            with suppress(OSError), socket_address(name) as address:  # It has just exited.
                if pid in (None, owner):
                    connection = held.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(_REPLY_S)
                    connection.connect(address)
                    if os.getuid() in (0, monitors.user_at_other_end(connection)):
                        connections[connection.fileno()] = connection
                        poller.register(connection, select.POLLIN)
        if pid and not connections:
            raise NotFoundError(f"process {pid} has no hcomm daemon of yours; give the pid of a rank or of a daemon")
        # A frozen process takes the connection but sends no greeting. Any other rank of its job can tell of it.
        unasked, deadline_s = len(connections), time.monotonic() + _GREETING_S
        while unasked and (greeted := poller.poll(max(deadline_s - time.monotonic(), 0) * 1000)):
            poller.unregister(descriptor := greeted[0][0])
            unasked -= 1
            for status in _query(connections[descriptor], request):
                if status.comm_id not in request.known_comm_ids:
                    request.known_comm_ids.append(status.comm_id)
                yield status
        if connections and unasked == len(connections):
            raise ConnectError("the process does not answer: it is stopped, or holds its GIL; ask another rank")


def _query(connection: socket.socket, request: StatusRequest) -> Iterator[RankStatus]:
    try:
        connection.sendall(request.SerializeToString())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reply:
            replies = io.BytesIO(reply.read()[1:])
        yield from list(iter(lambda: proto.parse_length_prefixed(RankStatus, replies), None))
    except (OSError, ValueError):
        return  # It exited while answering.
