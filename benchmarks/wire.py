"""Checks that a job on several hosts moves its data in the way that its contender claims."""

import contextlib
import socket
from collections.abc import Sequence

import click
import numpy as np

from benchmarks import libraries, timing
from benchmarks.contenders import Contender
from benchmarks.hosts import INTERFACE, Host
from benchmarks.job import Job

_MARKER = b"<data of a job.>"
_PAYLOAD = _MARKER * 1024
_ETH_P_ALL = 3
_SO_RCVBUFFORCE = 33


def check(job: Job, placed: Sequence[Host]) -> None:
    """A broadcast must cross the last host's interface, and be readable there exactly if the job has no TLS."""
    contender = job.contender
    job.call(_broadcast_payload)  # The first also makes links, whose bytes must not count.
    with placed[-1].call(socket.socket, socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
        tap.bind((INTERFACE, _ETH_P_ALL))
        job.call(_broadcast_payload)
        seen = bytearray()
        with contextlib.suppress(BlockingIOError):
            while True:
                seen += tap.recv(1 << 17, socket.MSG_DONTWAIT)
    if len(seen) < len(_PAYLOAD):
        raise click.ClickException(f"the data of {contender.name} did not cross the link between the hosts")
    if (_MARKER in seen) == contender.tls:
        raise click.ClickException(f"the data of {contender.name} crossed {'in clear' if contender.tls else 'hidden'}")
    if contender.library == "hcomm":
        for rank, links in job.call(_links):
            for peer, kind in links.items():
                if kind != (expected := "shm" if placed[rank] == placed[peer] else "tcp"):
                    raise click.ClickException(f"{contender.name} has a {kind} link where it should have {expected}")


def _broadcast_payload(contender: Contender) -> None:
    library = libraries.joined(contender)
    x = library.wrap(np.frombuffer(_PAYLOAD, np.int32).copy())
    timing.compile_loop(library, "broadcast", {})([[x]])


def _links(contender: Contender) -> tuple[int, dict[int, str]]:
    library = libraries.joined(contender)
    assert isinstance(library, libraries.Hcomm)
    return library.rank, library.comm.describe()["links"]
