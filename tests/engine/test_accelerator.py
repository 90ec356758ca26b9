import threading
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from sparkdl import Trainer
from sparkdl.data.prefetch import Prefetcher
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.cuda import CudaAccelerator
from tests.engine.tasks import Regression, assert_same_state, make_table


def test_every_tensor_of_a_batch_is_uploaded():
    """The meta device stands for a GPU."""

    @dataclass
    class Boxes:
        corners: list

    pair = namedtuple("Pair", "image boxes")(torch.ones(2), Boxes([torch.ones(1)]))
    moved = CudaAccelerator(torch.device("meta"), "fp32").upload({"pair": pair, "names": ["a"]})
    assert moved["pair"].image.is_meta
    assert moved["pair"].boxes.corners[0].is_meta
    assert moved["names"] == ["a"]


def test_a_dataclass_is_not_initialized_again():
    @dataclass(frozen=True)
    class Doubled:
        values: torch.Tensor

        def __post_init__(self):
            object.__setattr__(self, "values", self.values.repeat(2))

    batch = Doubled(torch.ones(1))
    gpu = CudaAccelerator(torch.device("meta"), "fp32")
    moved = gpu.upload(gpu.upload_ahead(batch))
    assert moved.values.is_meta
    assert moved.values.shape == (2,)
    assert batch.values.is_cpu


def test_a_tensor_that_a_dataclass_derives_is_uploaded_too():
    @dataclass
    class Tokens:
        ids: torch.Tensor

        def __post_init__(self):
            self.mask = self.ids > 0

    moved = CudaAccelerator(torch.device("meta"), "fp32").upload(Tokens(torch.ones(2)))
    assert moved.ids.is_meta
    assert moved.mask.is_meta


def test_dataclasses_that_refer_to_each_other_still_do_on_the_device():
    @dataclass
    class Node:
        values: torch.Tensor
        children: list

        def __post_init__(self):
            for child in self.children:
                child.parent = self

    tree = Node(torch.ones(1), [Node(torch.ones(2), [])])
    moved = CudaAccelerator(torch.device("meta"), "fp32").upload(tree)
    assert moved.children[0].values.is_meta
    assert moved.children[0].parent is moved


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    packed = pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    gpu = CudaAccelerator(torch.device("meta"), "fp32")
    moved = gpu.upload(gpu.upload_ahead({"words": packed}))["words"]
    assert moved.data.is_meta
    assert moved.batch_sizes.tolist() == [2, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1 << 10, 1 << 22])
def test_no_upload_overwrites_a_batch_that_a_slow_gpu_has_yet_to_read(size):
    gpu = CudaAccelerator(torch.device("cuda:0"), "fp32")

    def batches():
        for number in range(40):
            values = gpu.host_bytes((size,))
            values[:] = number
            yield gpu.upload_ahead({"bytes": torch.from_numpy(values), "floats": full(number)})

    def full(number):
        return torch.full((1,), float(number)).expand(size)

    ranges = []
    with closing(Prefetcher(batches(), depth=2)) as prefetcher:
        for batch in prefetcher:
            uploaded = gpu.upload(batch)
            torch.cuda._sleep(20_000_000)
            ranges += [torch.stack(each.float().aminmax()) for each in uploaded.values()]
    assert torch.stack(ranges).flatten().tolist() == [each // 4 for each in range(160)]


@pytest.mark.gpu
def test_the_gpus_time_is_booked_to_the_phase_that_queued_it():
    clock = CudaAccelerator(torch.device("cuda:0"), "fp32").clock()
    for _ in range(20):
        torch.ones(1).to("cuda:0")
        clock.lap("data")
        torch.cuda._sleep(20_000_000)
        clock.lap("gradients")
    clock.settle()
    assert clock.seconds["gradients"] > 3 * clock.seconds["data"] > 0


def test_a_tasks_batches_are_uploaded_off_the_training_thread(monkeypatch):
    class UploadingAhead(Accelerator):
        is_asynchronous = True

        def upload_ahead(self, batch):
            return {**batch, "uploader": threading.current_thread()}

    class Checking(Regression):
        def loss(self, model, batch):
            assert batch["uploader"] is not threading.current_thread()
            return super().loss(model, batch)

    params = {"epochs": 2, "batchSize": 7, "validationIndicatorCol": "held"}
    expected = Trainer(Regression(), **params).fit(make_table())
    monkeypatch.setattr(Accelerator, "of", lambda *_: UploadingAhead(torch.device("cpu"), "fp32"))
    assert_same_state(Trainer(Checking(), **params).fit(make_table()), expected, 0)
