import gc
import os

from sparkdl.engine.loader import _in_processes


def test_a_collates_process_collects_its_own_garbage_and_never_the_trainers():
    """Freeing a tensor that was uploaded ahead calls CUDA, which ends a forked process."""
    trainer = os.getpid()
    frozen_before = gc.get_freeze_count()
    #: For each collection in the forked process, whether it has left the trainer's objects out.
    collections = []

    def note(phase, _):
        if os.getpid() != trainer and phase == "start" and len(collections) < 3:
            collections.append(gc.get_freeze_count() > frozen_before)

    def make_step(_):
        return [[[] for _ in range(1000)], collections]

    thresholds = gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(10)
    try:
        ((_, found),) = _in_processes(make_step, iter([[]]), workers=1)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert found == [True] * 3
    assert gc.isenabled()
