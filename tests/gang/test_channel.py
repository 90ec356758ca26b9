import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import AuthenticationError, Pipe

import pytest

from sparkdl.gang.addresses import Network, reachable_address
from sparkdl.gang.channel import Listener
from sparkdl.gang.protocol import Saved, receive, send
from tests.support import refusal


def test_only_a_holder_of_the_secret_gets_in():
    with (
        closing(Listener("127.0.0.1", "127.0.0.1", Network())) as listener,
        ThreadPoolExecutor() as pool,
    ):
        stranger = pool.submit(replace(listener.invitation, secret=b"guess").connect)
        assert listener.accept() is None
        with pytest.raises(AuthenticationError):
            stranger.result()
        guest = pool.submit(listener.invitation.connect)
        with listener.accept() as driver, guest.result()[0] as task:
            send(task, Saved(3, "hdf5", b"model", b"\x00state"))
            assert receive(driver) == Saved(3, "hdf5", b"model", b"\x00state")


@pytest.mark.parametrize(
    "header", [b"\x80\x04N.", b"[]", b'{"kind": "os", "values": {}, "payloads": []}', None]
)
def test_what_is_malformed_or_too_large_ends_the_connection(header):
    ours, theirs = Pipe()
    with ours, theirs:
        theirs.send_bytes(header) if header else send(theirs, Saved(1, "hdf5", bytes(101)))
        with pytest.raises(OSError, match=r"malformed|bad message length"):
            receive(ours, limit=100)


def test_a_driver_that_does_not_answer_is_named():
    with closing(Listener("127.0.0.1", "127.0.0.1", Network(timeout_s=0.2))) as listener:
        assert "cannot reach the driver at 127.0.0.1:" in refusal(listener.invitation.connect)


def test_a_port_range_and_an_interface():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Widen portRange" in refusal(Network(ports=(port, port)).listen, "127.0.0.1")
        with Network(ports=(port, port + 50)).listen("127.0.0.1") as server:
            assert port < server.getsockname()[1] <= port + 50
    assert Network("127.0.0.0/8").chosen_address() == "127.0.0.1"
    assert "(127.0.0.1)" in refusal(Network("nothing0").chosen_address)
    assert reachable_address("10.1.2.3", []) == "10.1.2.3"
    assert reachable_address("127.0.0.1", ["127.0.1.1"]) == "127.0.0.1"
