"""The process that runs models for several clients. These models need no GPU."""

import multiprocessing
import os
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from sparkdl.engine import model_server
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.shared_model import SharedModel
from sparkdl.errors import SparkdlError
from tests.support import refusal


def model(token, action):
    if action == "fail":
        raise SparkdlError("the batch is bad.")
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "stall":
        Path("stalled").touch()
        time.sleep(1000)
    if action == "fork":
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        child.start()
        return child.pid
    return os.getpid(), token, action


def load(token, record="loads"):
    with open(record, "a") as file:
        print(os.getpid(), token, file=file)
    return partial(model, token)


def loads():
    """The process and the token of each load so far."""
    lines = map(str.split, Path("loads").read_text().splitlines())
    return [(int(process), token) for process, token in lines]


@pytest.fixture
def join():
    """Makes a client of the test's own process."""
    name = uuid.uuid4().hex

    def client(token="a", **options):
        return SharedModel(name, torch.device("cpu"), token, partial(load, token, **options))

    yield client
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if model_server.__name__ in child.cmdline():
                child.kill()


def test_clients_that_start_together_share_one_process_and_each_gets_its_own_answers(join):
    def work(number):
        client = join("ab"[number % 2])
        return [client((number, step)) for step in range(20)]

    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(work, range(6)))
    process = loads()[0][0]
    assert process != os.getpid()
    assert sorted(loads()) == [(process, "a"), (process, "b")]
    for number, found in enumerate(answers):
        assert found == [(process, "ab"[number % 2], (number, step)) for step in range(20)]


def test_it_keeps_the_models_in_use_and_one_more_and_survives_a_loader_that_fails(join):
    in_use = join("a")
    paused = {}
    for token in "bcd":
        paused[token] = join(token)
        paused[token].pause()
    assert "FileNotFoundError" in refusal(join, "e", record="no/such/folder")
    answers = [client("x") for client in (in_use, paused["d"], paused["b"])]
    assert [token for _, token, _ in answers] == ["a", "d", "b"]
    assert loads() == [(answers[0][0], token) for token in "abcdb"]


def test_after_an_error_the_next_batch_gets_a_new_process_though_a_child_lives_on(join):
    first = join()
    second = join()
    child = first("fork")
    try:
        assert refusal(first, "fail") == "the batch is bad."
        assert second("x") == (*loads()[1], "x")
        assert first("y") == (*loads()[1], "y")
    finally:
        os.kill(child, signal.SIGKILL)
    assert len(set(loads())) == 2


@pytest.mark.slow
def test_a_stuck_call_of_a_killed_client_does_not_hold_up_the_next(join):
    waiting = join()
    doomed = multiprocessing.get_context("fork").Process(target=lambda: join()("stall"))
    doomed.start()
    while not Path("stalled").exists():
        time.sleep(0.05)
    doomed.kill()
    doomed.join()
    assert waiting("x") == (*loads()[1], "x")


@pytest.mark.slow
def test_a_batch_that_always_kills_the_process_is_an_error(join):
    assert "has died 3 times" in refusal(join(), "crash")
    assert len(set(loads())) == 3


def test_it_ends_when_it_has_had_no_client_for_a_while(monkeypatch):
    monkeypatch.setattr(model_server, "_IDLE_S", 0.1)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{uuid.uuid4().hex}")
        listener.listen()
        server = model_server.ModelServer(listener, CPU)
        process = multiprocessing.get_context("fork").Process(target=server.run, daemon=True)
        process.start()
    process.join(timeout=60)
    assert process.exitcode == 0
