"""The encrypted connection of a tcp link, alone: the test carries its bytes, and cuts or damages them."""

import contextlib
import random
import socket
import ssl

import pytest

from harness import raises
from hcomm import AuthError, NotSupportedError
from hcomm_proto.net.tls import Tls
from hcomm_service.links import openssl
from hcomm_service.links.link import Mode
from hcomm_service.links.openssl import TlsContext
from hcomm_service.links.tls import TlsConnection
from security.test_tls import FAULTS, certify, unchecked
from unit.test_tcp_resumption import FRAME_COUNT, End, carry, header_of

RECORD_HEADER_BYTES = 5


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return Tls.load(certify(tmp_path_factory.mktemp("tls") / "good"))


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


def socket_pair(held):
    pair = [held.enter_context(each) for each in socket.socketpair()]
    for each in pair:
        each.setblocking(False)
    return pair


def wired(held, *contexts):
    """A dialler and an acceptor, and the test's own socket to each."""
    pairs = [socket_pair(held) for _ in contexts]
    ends = [TlsConnection(pairs[index][0], context, is_dialler=not index) for index, context in enumerate(contexts)]
    return ends, [far for _, far in pairs]


def shake_hands(ends, wires, piece_bytes=1 << 16):
    for _ in range(10_000):
        if [end.try_handshake() for end in ends] == [0, 0]:
            return
        carry(*wires, piece_bytes)
        carry(*wires[::-1], piece_bytes)
    raise AssertionError("the handshake never ended")


def relink(held, ends, context):
    connections, wires = wired(held, context, context)
    shake_hands(connections, wires)
    for end, connection, position in zip(ends, connections, [end.link.hold() for end in ends][::-1], strict=True):
        held.callback(end.group.close)
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, end.dice.choice([4096, 1 << 20]))
        assert end.link.attach(connection, position)
        end.link.pump()
    return wires


@pytest.mark.parametrize("seed", range(12))
def test_nothing_is_lost_or_repeated_through_cuts_damage_and_new_keys(tls, held, seed):
    dice = random.Random(seed)
    context = TlsContext(tls, records_per_key=dice.choice([1, 3, 1000]))
    ends, cut_count = [End(rank, dice) for rank in range(2)], 0
    wires = relink(held, ends, context)
    for _ in range(100_000):
        if all(len(end.received) == FRAME_COUNT for end in ends):
            break
        end = dice.choice(ends)
        dice.choice([end.send, end.flush, end.receive, end.link.pump])()
        carry(*dice.sample(wires, 2), dice.choice([1, 30, 64, 1000, 100_000]))
        if dice.random() < 0.01:
            with contextlib.suppress(BlockingIOError):
                dice.choice(wires).send(dice.randbytes(dice.choice([1, 20_000])))
        if dice.random() < 0.02:
            for wire in wires:
                wire.close()
            for step in dice.sample([end.send, end.flush, end.receive], dice.randrange(4)):
                step()
            wires, cut_count = relink(held, ends, context), cut_count + 1
    assert [end.received for end in ends] == [end.payloads for end in ends[::-1]]
    assert cut_count


def test_keys_are_changed_in_time(tls, held):
    """A key update is a record of its own. The link must also survive it with no new connection to hide a failure."""
    ends, wires = wired(held, *[TlsContext(tls, records_per_key=2)] * 2)
    shake_hands(ends, wires, piece_bytes=1)
    record_counts = []
    for number in range(7):
        ends[0].send_message(message := bytes([number]) * 100)
        sent = wires[0].recv(1000)
        record_counts.append(1 + (RECORD_HEADER_BYTES + int.from_bytes(sent[3:RECORD_HEADER_BYTES]) < len(sent)))
        wires[1].send(sent)
        assert ends[1].try_receive(1000) == message
    assert record_counts == [1, 1, 2, 1, 2, 1, 2]


def test_a_small_frame_and_its_header_share_a_record(tls, held):
    ends = [End(rank, random.Random(rank)) for rank in range(2)]
    wires = relink(held, ends, TlsContext(tls))
    assert ends[0].link.try_send(header_of(0, 3000), bytes(3000), Mode.CAPTURE)
    sent = wires[0].recv(1 << 16)
    assert len(sent) == RECORD_HEADER_BYTES + int.from_bytes(sent[3:RECORD_HEADER_BYTES]) > 3000


def test_any_changed_byte_fails_the_connection_after_what_came_before(tls, held):
    context = TlsContext(tls)
    for place in range(RECORD_HEADER_BYTES + len(b"second") + 17):
        with contextlib.ExitStack() as sockets:
            ends, wires = wired(sockets, context, context)
            shake_hands(ends, wires)
            ends[0].send_message(b"first")
            carry(*wires, 1000)
            ends[0].send_message(b"second")
            record = bytearray(wires[0].recv(1000))
            record[place] ^= 0x10
            wires[1].send(record + bytes(20_000))
            assert ends[1].try_receive(100) == b"first"
            for _ in range(2):
                with pytest.raises(ConnectionResetError):
                    ends[1].try_receive(100)


@pytest.mark.parametrize("is_dialler", [True, False])
def test_garbage_in_the_handshake_fails_it(tls, is_dialler):
    context, dice = TlsContext(tls), random.Random(0)
    for start in (b"", b"\x16\x03\x03", b"\x16\x03\x03\x00\x40\x01", b"\x16\x03\x03\x00\x40\x02", b"\x17\x03\x03") * 20:
        with contextlib.ExitStack() as sockets:
            near, far = socket_pair(sockets)
            connection = TlsConnection(near, context, is_dialler=is_dialler)
            far.send(start + dice.randbytes(dice.choice([0, 3, 100, 20_000])))
            far.shutdown(socket.SHUT_WR)
            for step in (connection.try_handshake, lambda: connection.try_receive(1)):  # noqa: B023
                with pytest.raises(ConnectionResetError):
                    step()


@pytest.mark.parametrize("fault", FAULTS)
def test_both_ends_say_what_is_wrong_with_the_acceptors_certificate(tls, held, tmp_path, fault):
    ends, wires = wired(held, TlsContext(tls), TlsContext(unchecked(certify(tmp_path / "bad", **FAULTS[fault]))))
    with raises(AuthError, f"its TLS certificate {fault}"):
        shake_hands(ends, wires)
    carry(*wires, 1000)
    with raises(AuthError, f"this rank's TLS certificate, which {fault}"):
        ends[1].try_handshake()


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "is misnamed"])
def test_both_ends_say_what_is_wrong_with_the_diallers_certificate(tls, held, tmp_path, fault):
    """As at the control port, a caller may have any name."""
    ends, wires = wired(held, TlsContext(unchecked(certify(tmp_path / "bad", **FAULTS[fault]))), TlsContext(tls))
    with raises(AuthError, f"its TLS certificate {fault}"):
        shake_hands(ends, wires)
    carry(*wires[::-1], 1000)
    with raises(AuthError, f"this rank's TLS certificate, which {fault}"):
        ends[0].try_receive(1)


def call_with(context, tls, held):
    """Returns Python's end of a connection, once the link's end has accepted it."""
    near, far = socket_pair(held)
    acceptor = TlsConnection(near, TlsContext(tls), is_dialler=False)
    caller = held.enter_context(context.wrap_socket(far, server_hostname="hcomm", do_handshake_on_connect=False))
    for _ in range(5):
        with contextlib.suppress(ssl.SSLWantReadError):
            caller.do_handshake()
        if not acceptor.try_handshake():
            acceptor.send_message(b"welcome")
            return caller
    raise AssertionError("the handshake never ended")


def test_it_speaks_only_tls_1_3_with_a_certificate_and_gives_no_ticket(tls, held):
    context = tls.ssl_context(server_side=False)
    caller = call_with(context, tls, held)
    assert (caller.recv(100), caller.version(), caller.session.has_ticket) == (b"welcome", "TLSv1.3", False)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ConnectionResetError, match="protocol"):
        call_with(context, tls, held)
    with pytest.raises(ConnectionResetError, match="did not return a certificate"):
        call_with(ssl.create_default_context(cadata=tls.ca.decode()), tls, held)


def test_the_systems_openssl_serves_a_python_that_hides_its_own(monkeypatch):
    monkeypatch.setattr(openssl, "LIBRARIES", ("libm.so.6", *openssl.LIBRARIES[1:]))
    assert openssl.find_library()._name.startswith("libssl")
    monkeypatch.setattr(openssl, "LIBRARIES", ("libm.so.6", "libabsent.so"))
    with raises(NotSupportedError, "libssl.so.3"):
        openssl.find_library()
