import threading

import psutil
import pytest


@pytest.fixture(autouse=True)
def _nothing_is_left():
    children = set(psutil.Process().children())
    threads = set(threading.enumerate())
    yield
    assert set(psutil.Process().children()) <= children
    new_threads = set(threading.enumerate()) - threads
    assert not [each.name for each in new_threads if each.name.startswith("sparkdl-")]
