"""Slots that start one by one, come twice, or are about to be taken away."""

import threading
from contextlib import closing, contextmanager

from sparkdl.gang.failures import PartialGang, StartPostponed
from sparkdl.gang.local import LocalGang
from sparkdl.gang.protocol import Saved
from sparkdl.gang.slot import Slot
from tests.gang.programs import Recorder, wait_until
from tests.gang.test_gang import make_gang
from tests.support import refusal, trainer_processes


class Adjusted(LocalGang):
    """`adjust(spec, started)` sees each attempt's slots."""

    def __init__(self, adjust, **settings):
        super().__init__(make_gang(**settings).layout)
        self._adjust = adjust

    @contextmanager
    def _start(self, listener, spec, program, recovering):
        with super()._start(listener, spec, program, recovering) as started:
            self._adjust(spec, started)
            yield started


def test_a_second_copy_of_a_slot_starts_no_trainer_and_lasts_as_long_as_the_first():
    specs = []
    outcome = []
    joined = threading.Event()

    def allow_copies(spec, started):
        started.may_be_copied = True
        specs.append(spec)

    def run_copy():
        with closing(Slot(specs[0], 1)) as slot:
            joined.set()
            outcome.append(slot.wait_for_gang())

    class Client(Recorder):
        def meet(self, facts):
            if not self.meetings:
                copy.start()
            return super().meet(facts) | {"joined": joined.is_set()}

        def take(self, event):
            self.log.append((len(trainer_processes()), list(outcome)))

    def program(worker, attempt):
        while not worker.meet({})["joined"]:
            pass
        for _ in range(3):
            worker.meet({})
        worker.send(Saved(1, "hdf5", b""))
        worker.meet({})

    copy = threading.Thread(target=run_copy)
    client = Client(program)
    assert Adjusted(allow_copies).run(client)
    copy.join()
    assert [each for each in client.log if isinstance(each, tuple)] == [(2, [])] * 2
    assert outcome == [False]
    assert client.attempts == 1


class Short(LocalGang):
    """Its attempts fail to start with these errors."""

    def __init__(self, errors, **settings):
        super().__init__(make_gang(clusterSize=4, **settings).layout)
        self._errors = list(errors)
        self.yields = 0

    def _start(self, listener, spec, program, recovering):
        if self._errors:
            raise self._errors.pop(0)
        return super()._start(listener, spec, program, recovering)

    def _yield_slots(self, give_up):
        self.yields += 1


def report_size(worker, attempt):
    worker.meet({"size": worker.size})


def test_half_a_gang_goes_on_if_it_may_and_otherwise_yields_its_slots(capsys):
    client = Recorder(report_size)
    gang = Short([PartialGang("two are missing.", 2)], minClusterSize=2, maxRestarts=0)
    assert gang.run(client)
    assert (client.meetings[0], gang.yields) == ([{"size": 2}] * 2, 0)
    assert "going on with 2 executors in place of 4" in capsys.readouterr().err

    gang = Short([PartialGang("three are missing.", 1)] * 3, minClusterSize=2, maxRestarts=2)
    assert "It gave up after 2 restarts" in refusal(gang.run, client)
    assert gang.yields == 2


def test_a_postponed_start_costs_no_restart():
    client = Recorder(report_size)
    assert Short([StartPostponed()] * 2, maxRestarts=0).run(client)
    assert client.rewinds == 0


def test_a_gang_whose_machine_is_going_saves_and_moves_if_it_has_a_restart_left(capsys):
    def announce(spec, started):
        started.reason_to_move = lambda: "its machine is going."

    def program(worker, attempt):
        worker.meet({})
        if attempt == 2:
            worker.meet({})
            return not worker.stop_asked()
        wait_until(worker.stop_asked)
        if worker.rank == 0:
            worker.send(Saved(7, "hdf5", b"model", b"state"))
        return False

    client = Recorder(program)
    assert Adjusted(announce, maxRestarts=1).run(client)
    assert Saved(7, "hdf5", b"model", b"state") in client.log
    assert "its machine is going.\nRestarting from the last mark" in capsys.readouterr().err
