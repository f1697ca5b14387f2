"""The time for which a job is paused does not count towards the timeouts of its calls."""

import logging.handlers
import queue
import signal
import time

import numpy as np

import hcomm
from harness import Setup, hear, raises, tell
from harness.faults import LIVENESS_S

TIMEOUT_S = 2.5


def call_across_a_pause(comm):
    comm.barrier()
    sent, received, stream = np.arange(100_000.0), np.zeros(100_000), comm.stream()
    if comm.rank == 1:
        tell()
        hear()
        comm.batch_send_recv([hcomm.Send(sent, 0), hcomm.Recv(received, 0)])
        comm.barrier()
        hear()
        return
    records = queue.SimpleQueue()
    logging.getLogger("hcomm").addHandler(handler := logging.handlers.QueueHandler(records))
    try:
        timeout = {"timeout": TIMEOUT_S}
        works = [stream.send(sent, 1, **timeout), stream.recv(received, 1, **timeout), stream.barrier(**timeout)]
        unanswered = stream.recv(np.zeros(1), 1, tag=1, **timeout)
        tell()
        assert [work.wait(TIMEOUT_S) for work in works] == [None, 1, None] and (received == sent).all()
        assert records.empty()
    finally:
        logging.getLogger("hcomm").removeHandler(handler)
    with raises(hcomm.CommTimeoutError, f"within {TIMEOUT_S} s"):
        unanswered.wait()


def test_calls_outlast_a_pause_longer_than_their_timeout_and_then_still_time_out(cluster):
    job = cluster.start(call_across_a_pause, Setup(2), config={"liveness_timeout": 2 * LIVENESS_S})
    job.hear()
    time.sleep(0.2)  # For the queued calls to start.
    for process in job.workers:
        process.signal(signal.SIGSTOP)
    time.sleep(2 * LIVENESS_S + 0.2)
    for process in job.workers:
        process.signal(signal.SIGCONT)
    time.sleep(0.2)  # For rank 0 to find its deadlines passed.
    job.tell(ranks=[1])
    job.results([0])
    job.tell(ranks=[1])
    job.results([1])
