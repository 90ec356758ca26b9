"""A gang whose slots reach only a relay, which is a real process."""

import json
import os
import re
from contextlib import closing

import psutil
import pytest

from sparkdl.gang import relay
from sparkdl.gang.addresses import Network
from sparkdl.gang.local import LocalGang
from sparkdl.gang.protocol import Saved
from sparkdl.gang.relay import RelaySpec
from sparkdl.gang.tunnel import Tunnel
from tests.gang.programs import Clock, Recorder, hang, wait_until
from tests.gang.test_gang import make_gang
from tests.support import refusal, running


def call(function, *arguments):
    return json.loads(json.dumps(function(*arguments)))


def call_twice(function, *arguments):
    """As when an answer is lost, and the call is retried."""
    if function is relay.call_relay and not isinstance(arguments[1], relay.Close):
        call(function, *arguments)
    return call(function, *arguments)


def relays():
    return [each for each, _ in running(relay.__name__, psutil.Process().children())]


@pytest.fixture(autouse=True)
def _the_relay_ends(_nothing_is_left):
    children = set(psutil.Process().children())
    yield
    wait_until(lambda: set(psutil.Process().children()) <= children)


class Tunnelled(LocalGang):
    def __init__(self, call):
        super().__init__(make_gang().layout, clock=Clock())
        self._call = call

    def _listen(self):
        return Tunnel(self._call, RelaySpec(self.layout.network, "127.0.0.1", "127.0.0.1"))

    def _start(self, listener, spec, program, recovering):
        listener.upload_program(program)
        return super()._start(listener, spec, spec.invitation.download_program(), recovering)


def test_a_large_program_meetings_and_large_events_pass_whole_though_calls_repeat():
    data = os.urandom(relay.PIECE_BYTES * 2 + 5)

    def program(worker, attempt):
        answer = worker.meet({"rank": worker.rank})
        worker.send(Saved(worker.rank, json.dumps(answer), data))

    client = Recorder(program)
    assert Tunnelled(call_twice).run(client)
    answer = json.dumps({"all": [{"rank": 0}, {"rank": 1}]})
    saved = sorted(client.log[1:], key=lambda each: each.iteration)
    assert saved == [Saved(0, answer, data), Saved(1, answer, data)]


def test_a_lost_relay_costs_one_restart(capsys):
    class Client(Recorder):
        def meet(self, facts):
            if self.attempts == 1:
                relays()[0].kill()
            return {}

    def program(worker, attempt):
        worker.meet({})
        if attempt == 1:
            hang()

    client = Client(program)
    assert Tunnelled(call).run(client)
    assert client.rewinds == 1
    # The tunnel or the gang may be the first to notice.
    assert re.search("the connection to the trainers (is|was) lost", capsys.readouterr().err)


def test_a_relay_that_cannot_listen_says_why():
    with closing(Network().listen("127.0.0.1")) as taken:
        port = taken.getsockname()[1]
        spec = RelaySpec(Network(ports=(port, port)), "127.0.0.1", "127.0.0.1")
        assert "Widen portRange" in refusal(Tunnel, call, spec)


def test_a_slot_that_falls_silent_in_the_midst_of_a_message_is_given_up():
    spec = RelaySpec(Network(timeout_s=2), "127.0.0.1", "127.0.0.1")
    with closing(Tunnel(call, spec)) as tunnel, tunnel.invitation.connect()[0] as slot:
        os.write(slot.fileno(), b"\0\0")
        with tunnel.accept() as accepted, pytest.raises(BlockingIOError):
            accepted.recv_bytes()
