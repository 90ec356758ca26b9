"""Gangs of real processes on this machine. The clock moves only when a test moves it."""

import errno
import importlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from sparkdl import Config
from sparkdl.errors import BadRecord, SettingError, SparkdlError
from sparkdl.gang.failures import NoSlots, PeerError, RetryableError
from sparkdl.gang.gang import Layout
from sparkdl.gang.local import LocalGang
from sparkdl.gang.protocol import Saved, Saving
from sparkdl.report.events import Note
from tests.gang.programs import Clock, Recorder, fork_idle_child, hang, is_gone, wait_until
from tests.support import refusal, trainer_processes


def make_gang(clock=None, shards=None, cores=None, **settings):
    layout = Layout.of(Config(**({"clusterSize": 2} | settings)), 1 << 26, cores)
    return LocalGang(layout, shards, clock or Clock())


def test_each_rank_is_a_fresh_light_process_that_knows_its_place(capfd):
    def program(worker, attempt):
        print(f"printed by {worker.rank}")
        heavy = {"torch", "pyspark", "numpy", "google.protobuf"} & sys.modules.keys()
        place = [worker.rank, worker.size, worker.virtual_world_size, worker.address, worker.shards]
        threads = os.environ["OMP_NUM_THREADS"]
        worker.meet({"pid": os.getpid(), "place": place, "threads": threads, "heavy": [*heavy]})

    Path("shards").mkdir()
    client = Recorder(program)
    gang = make_gang(devices=2, cores=12, shards="shards")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(gang.run, client).result() is True
    (facts,) = client.meetings
    assert [each["place"] for each in facts] == [
        [rank, 4, 4, "127.0.0.1", "shards"] for rank in range(4)
    ]
    assert len({each["pid"] for each in facts} - {os.getpid()}) == 4
    assert [(each["threads"], each["heavy"]) for each in facts] == [("3", [])] * 4
    assert Path("shards").exists()
    assert "printed by 3" in capfd.readouterr().err


def test_meetings_repeat_and_keep_their_order_with_events():
    def program(worker, attempt):
        for turn in range(20):
            worker.send(Note(f"{turn}"))
            answer = worker.meet({"turn": turn, "rank": worker.rank})
            assert answer == {"all": [{"turn": turn, "rank": rank} for rank in range(3)]}

    client = Recorder(program)
    assert make_gang(clusterSize=3).run(client)
    expected = []
    for turn in range(20):
        expected += [Note(f"{turn}")] * 3
        expected.append([{"turn": turn, "rank": rank} for rank in range(3)])
    assert client.log == expected


def test_a_large_program_and_large_events_from_several_threads_arrive_whole():
    weights = os.urandom(8 << 20)

    def program(worker, attempt):
        events = [Saved(at, "hdf5", weights[at:], weights[:at]) for at in range(1, 4)]
        threads = [threading.Thread(target=worker.send, args=(each,)) for each in events]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    client = Recorder(program)
    assert make_gang(clusterSize=1, devices=2).run(client)
    assert sorted(each.iteration for each in client.log) == [1, 1, 2, 2, 3, 3]
    assert all(each.state + each.model == weights for each in client.log)


def test_failures_of_the_machine_are_tried_again(capsys):
    def program(worker, attempt):
        worker.meet({"attempt": attempt})
        if worker.rank == 1 and attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if worker.rank == 1 and attempt == 2:
            os._exit(7)
        if worker.rank == 1 and attempt == 3:
            raise RetryableError("the device has a fault")
        if worker.rank == 1 and attempt == 4:
            raise OSError(errno.EIO, "the disk has a fault")
        worker.meet({})

    client = Recorder(program)
    assert make_gang(maxRestarts=4).run(client)
    assert (client.attempts, client.rewinds) == (5, 4)
    shown = capsys.readouterr().err
    assert "killed by SIGKILL. That is most often a lack of memory: lower the batch size" in shown
    assert "exited with status 7" in shown
    assert "the device has a fault\nRestarting from the last mark (restart 3 of 4)." in shown
    assert "the disk has a fault" in shown


@pytest.mark.parametrize("restarts", [0, 2])
def test_giving_up_names_the_first_failure_and_the_last(restarts):
    def program(worker, attempt):
        raise RetryableError(f"fault {attempt}.")

    client = Recorder(program)
    with pytest.raises(SparkdlError) as caught:
        make_gang(clusterSize=1, maxRestarts=restarts).run(client)
    assert type(caught.value) is SparkdlError
    assert (client.attempts, client.rewinds) == (restarts + 1, restarts)
    first, *rest = str(caught.value).splitlines()
    assert first == f"training failed (rank 0 of 1, on {os.uname().nodename}): fault 1."
    if restarts:
        assert rest[0].startswith("It gave up after 2 restarts (maxRestarts).")
        assert rest[0].endswith("fault 3.")
    else:
        assert not rest


def test_a_programs_own_error_keeps_its_type_and_is_not_tried_again():
    def program(worker, attempt):
        if worker.rank == 0:
            hang()
        raise RetryableError("a fault") if attempt == 1 else BadRecord("ECC error is no label.")

    client = Recorder(program)
    with pytest.raises(BadRecord, match=r"^training failed \(rank 1 of 2, .*no label\.$"):
        make_gang().run(client)
    assert client.attempts == 2


def test_a_program_that_cannot_be_loaded_is_reported():
    class NeedsAPackage:
        def __reduce__(self):
            return importlib.import_module, ("only_on_the_driver",)

    client = Recorder(None)
    client.program = NeedsAPackage
    assert "cannot import only_on_the_driver" in refusal(make_gang().run, client)
    assert client.rewinds == 0


def test_a_clients_error_ends_the_gang_unchanged():
    def program(worker, attempt):
        worker.send(Note("enough"))
        hang()

    def interrupt(event):
        raise KeyboardInterrupt

    client = Recorder(program)
    client.take = interrupt
    with pytest.raises(KeyboardInterrupt):
        make_gang().run(client)
    assert client.attempts == 1


def test_the_first_cause_beats_a_peers_earlier_complaint():
    def program(worker, attempt):
        if worker.rank == 0:
            # The process lives on after its error, and this thread with it.
            threading.Timer(0.2, worker.send, [Note("rank 0 has complained")]).start()
            raise PeerError("connection closed by peer")
        wait_until(Path("go").exists)
        raise ValueError("the real cause")

    client = Recorder(program)
    client.take = lambda event: Path("go").touch()
    message = refusal(make_gang().run, client)
    assert message.startswith("training failed (rank 1 of 2")
    assert message.endswith("ValueError: the real cause")
    assert client.attempts == 1


def fail_during_a_checkpoint(then):
    """A program whose rank 1 fails after rank 0 has begun a checkpoint. Rank 0 calls `then`."""

    def program(worker, attempt):
        if worker.rank == 0:
            worker.send(Saving(2))
        worker.meet({})
        if worker.rank == 1:
            threading.Timer(0.5, Path("rank 1 has failed").touch).start()
            raise ValueError("the real cause")
        wait_until(Path("rank 1 has failed").exists)
        then(worker)
        hang()

    return program


@pytest.mark.parametrize("layout", [{"clusterSize": 2}, {"clusterSize": 1, "devices": 2}])
def test_a_checkpoint_on_its_way_outlives_another_ranks_error(layout):
    checkpoint = Saved(2, "hdf5", b"model", b"state")
    client = Recorder(fail_during_a_checkpoint(lambda worker: worker.send(checkpoint)))
    assert refusal(make_gang(**layout).run, client).endswith("ValueError: the real cause")
    assert client.log == [[{}, {}], checkpoint]


@pytest.mark.parametrize("fault", ["dies", "is stuck"])
def test_a_checkpoint_that_never_comes_does_not_hold_up_the_error(fault):
    def report_slowly(worker):
        worker.send(Note("slow"))

    def pass_the_timeout(event):
        clock.now += 301

    clock = Clock()
    then = (lambda worker: os._exit(1)) if fault == "dies" else report_slowly
    client = Recorder(fail_during_a_checkpoint(then))
    client.take = pass_the_timeout
    message = refusal(make_gang(clock, timeout=300).run, client)
    assert message.endswith("ValueError: the real cause")
    assert client.attempts == 1


def test_a_peers_complaint_stands_if_no_cause_comes(capsys):
    def program(worker, attempt):
        if attempt == 1:
            raise PeerError("connection closed by peer")

    class Impatient(Recorder):
        def wants_to_stop(self):
            if self.attempts == 1:
                clock.now += 1
            return False

    clock = Clock()
    assert make_gang(clock, clusterSize=1).run(Impatient(program))
    assert "lost touch with another trainer (connection closed by peer)" in capsys.readouterr().err


class InStep(Recorder):
    """Moves the clock on by a step each time that all of `ranks` have sent a note."""

    def __init__(self, function, clock, ranks):
        super().__init__(function)
        self._clock = clock
        self._ranks = {str(rank) for rank in ranks}

    def take(self, event):
        super().take(event)
        if set(self.notes) == self._ranks and self.attempts == 1:
            self.log.clear()
            self._clock.now += 30


@pytest.mark.parametrize(
    ("fault", "alive", "complaint"),
    [
        ("frozen", [0], "nothing has been heard from rank 1 on "),
        ("stuck", [0, 1], "Warning: rank 1 on {host} made no progress for 300 s"),
    ],
)
def test_the_watchdog_names_the_rank_at_fault_and_the_job_recovers(fault, alive, complaint, capsys):
    def program(worker, attempt):
        def show_life():
            while not threading.Event().wait(0.01):
                worker._link.send_heartbeat()
                worker.send(Note(str(worker.rank)))

        worker.meet({})
        if attempt == 1:
            if worker.rank == 1 and fault == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            threading.Thread(target=show_life).start()
            if worker.rank == 1:
                hang()
        worker.meet({})

    clock = Clock()
    client = InStep(program, clock, alive)
    assert make_gang(clock, timeout=300).run(client)
    assert client.attempts == 2
    assert clock.now > 300
    assert complaint.format(host=os.uname().nodename) in capsys.readouterr().err


def test_a_trainer_that_freezes_before_it_has_read_its_program_is_ended():
    ballast = bytes(16 << 20)

    class Freezing(Recorder):
        def wants_to_stop(self):
            if self.attempts == 1 and not clock.now:
                if not trainer_processes():
                    return False
                trainer_processes()[0].suspend()
            if self.attempts == 1:
                clock.now += 100
            return False

    clock = Clock()
    client = Freezing(lambda worker, attempt: hang() if attempt == 1 else len(ballast))
    assert make_gang(clock, clusterSize=1).run(client)
    assert client.attempts == 2


@pytest.mark.parametrize("own_session", [False, True])
def test_an_exit_is_noticed_while_a_forked_child_holds_the_socket(own_session):
    def program(worker, attempt):
        worker.meet({"child": fork_idle_child(own_session)})
        os._exit(3)

    client = Recorder(program)
    message = refusal(make_gang(clusterSize=1, maxRestarts=0).run, client)
    child = client.meetings[0][0]["child"]
    if own_session:
        assert not is_gone(child)
        os.kill(child, signal.SIGKILL)
    wait_until(lambda: is_gone(child))
    assert "exited with status 3" in message


def test_a_stop_waits_for_rank_0_and_for_no_other():
    def program(worker, attempt):
        worker.meet({})
        worker.send(Note("running"))
        wait_until(worker.stop_asked)
        if worker.rank == 2:
            hang()
        if worker.rank == 1:
            threading.Timer(0.2, Path("rank 1 has returned").touch).start()
        else:
            wait_until(Path("rank 1 has returned").exists)
            worker.send(Note("saved"))
        return False

    client = Recorder(program)
    client.wants_to_stop = lambda: "running" in client.notes
    assert make_gang(clusterSize=3).run(client) is False
    assert client.notes[-1] == "saved"
    assert client.attempts == 1


def test_a_stop_before_the_first_meeting_ends_the_gang_at_once():
    def program(worker, attempt):
        worker.send(Note("loading"))
        hang()

    client = Recorder(program)
    client.wants_to_stop = lambda: bool(client.notes)
    assert make_gang().run(client) is False

    early = Recorder(program)
    early.stopping = True
    assert make_gang().run(early) is False
    assert early.attempts == 0


def test_a_meeting_that_a_rank_has_skipped_is_an_error():
    client = Recorder(lambda worker, attempt: worker.rank or worker.meet({}))
    assert "rank 1 has ended while rank 0 on " in refusal(make_gang().run, client)


def test_a_rank_that_stops_instead_of_meeting_stops_the_gang():
    client = Recorder(lambda worker, attempt: worker.rank == 0 and worker.meet({}))
    assert make_gang().run(client) is False


def test_an_event_above_the_limit_is_an_error_and_not_a_lost_slot():
    client = Recorder(lambda worker, attempt: worker.send(Saved(1, "hdf5", bytes(1001))))
    gang = LocalGang(replace(make_gang().layout, message_limit=1000))
    assert "1,001 bytes to send, but the driver takes at most 1,000" in refusal(gang.run, client)
    assert client.attempts == 1


def losing_a_slot(gang):
    def program(worker, attempt):
        worker.meet({"sizes": [worker.size, worker.virtual_world_size]})
        if attempt == 1:
            raise RetryableError("a machine has gone.")

    def rewind():
        gang.slots -= 1
        return "the start"

    client = Recorder(program)
    client.rewind = rewind
    return client


def test_it_goes_on_with_fewer_slots_at_the_same_virtual_size(capsys):
    gang = make_gang(devices=2, minClusterSize=1)
    client = losing_a_slot(gang)
    assert gang.run(client)
    assert client.meetings == [[{"sizes": [4, 4]}] * 4, [{"sizes": [2, 4]}] * 2]
    assert "going on with 1 slot in place of 2" in capsys.readouterr().err


def test_too_few_slots_for_a_restart_do_not_hide_the_failure():
    gang = make_gang()
    message = refusal(gang.run, losing_a_slot(gang))
    assert "a machine has gone.\nIt could not be restarted: too few slots: need 2" in message


class Miscounting(LocalGang):
    """It counts every slot, but can start only one."""

    @contextmanager
    def _start(self, listener, spec, program, recovering):
        if spec.tasks > 1:
            raise NoSlots(f"{spec.tasks} slots did not start.")
        with super()._start(listener, spec, program, recovering) as started:
            yield started


def test_slots_that_do_not_start_are_given_up_one_by_one():
    layout = make_gang(clusterSize=3, minClusterSize=1, maxRestarts=9).layout
    client = Recorder(lambda worker, attempt: worker.meet({"size": worker.size}))
    assert Miscounting(layout).run(client)
    assert (client.rewinds, client.meetings) == (2, [[{"size": 1}]])

    client = Recorder(None)
    message = refusal(Miscounting(replace(layout, least_tasks=2)).run, client)
    assert message.endswith("The last failure was: 2 slots did not start.")
    assert client.rewinds == 1


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(SettingError, match="minClusterSize is 3, above clusterSize, 2"):
        make_gang(minClusterSize=3)
    client = Recorder(None)
    message = refusal(make_gang(networkInterface="nothing0").run, client)
    assert 'no address for networkInterface "nothing0"' in message
    assert client.rewinds == 0
