"""The process that runs a model for several clients. These models need no GPU."""

import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from sparkdl.engine.shared_model import SharedModel
from sparkdl.errors import SparkdlError
from tests.support import refusal


def model(action):
    if action == "fail":
        raise SparkdlError("the batch is bad.")
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid(), action


def load(record):
    with open(record, "a") as file:
        print(os.getpid(), file=file)
    return model


@pytest.fixture
def join():
    """Makes a client of the test's own process. The file "loads" has a line for each load."""
    loader = partial(load, Path("loads").absolute())
    return partial(SharedModel, uuid.uuid4().hex, loader=loader)


def loads():
    return [int(line) for line in Path("loads").read_text().split()]


def test_clients_that_start_together_share_one_process_until_the_last_has_gone(join):
    def work(number):
        client = join()
        return client, [client((number, step)) for step in range(20)]

    with ThreadPoolExecutor(6) as threads:
        clients, answers = map(list, zip(*threads.map(work, range(6)), strict=True))
    (process,) = loads()
    assert process != os.getpid()
    assert answers == [[(process, (number, step)) for step in range(20)] for number in range(6)]

    server = psutil.Process(process)
    del clients[:-1]
    assert clients[0]("again") == (process, "again")
    clients.clear()
    server.wait(timeout=60)


def test_after_an_error_or_a_kill_the_next_batch_gets_a_new_process(join):
    first = join()
    second = join()
    assert refusal(first, "fail") == "the batch is bad."
    assert second("a") == (loads()[1], "a")
    os.kill(loads()[1], signal.SIGKILL)
    assert second("b") == (loads()[2], "b")
    assert first("c") == (loads()[2], "c")
    assert len(set(loads())) == 3


def test_a_loader_that_fails_does_not_harm_the_next_client(join):
    assert "FileNotFoundError" in refusal(join, loader=partial(load, "/no/such/folder/loads"))
    assert join()("a") == (loads()[0], "a")


@pytest.mark.slow
def test_a_batch_that_always_kills_the_process_is_an_error(join):
    assert "has died 3 times" in refusal(join(), "crash")
    assert len(loads()) == 3
