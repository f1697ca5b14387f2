"""When an exception aborts a communicator, the daemon is told which HcommError lay behind it."""

from unittest import mock

import hcomm
from harness import Setup
from hcomm._communicator import state_of
from hcomm._streams.interrupts import hcomm_error_behind


def test_the_first_hcomm_error_in_a_chain_is_the_cause():
    lost, wrapper, outer = hcomm.PeerLostError("gone", [1]), RuntimeError(), KeyboardInterrupt()
    outer.__context__, wrapper.__cause__, lost.__cause__ = wrapper, lost, hcomm.ClosedError()
    assert hcomm_error_behind(outer) is hcomm_error_behind(lost) is lost


def test_a_chain_that_loops_has_no_cause():
    first, second = RuntimeError(), RuntimeError()
    first.__cause__, second.__cause__ = second, first
    assert hcomm_error_behind(first) is None


def leave_with_a_wrapped_error(comm):
    session, error = state_of(comm).session, RuntimeError("the step failed")
    error.__cause__ = hcomm.CommTimeoutError("late", [0])
    with mock.patch.object(session, "abort", wraps=session.abort) as abort:
        comm.__exit__(RuntimeError, error, None)
    assert abort.call_args.kwargs["error"] is error.__cause__


def test_a_with_block_passes_the_cause_on(cluster):
    cluster.run(leave_with_a_wrapped_error, Setup(1))
