"""The convolutional parts of the module of a user's task."""

import copy
import inspect

import pyarrow as pa
import pytest
import torch
from torch import nn

import sparkdl
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.inference import library_blocks, prepare_for_inference
from sparkdl.engine.inference.library_blocks import speed_up_library_blocks
from sparkdl.engine.prediction import copied_predictor
from tests.engine.inference.test_fast_pass import IMAGES, operators, random_norm

LEAST_NORMS = library_blocks._LEAST_NORMS
LEAST_VALUES = library_blocks._LEAST_VALUES


@pytest.fixture(autouse=True)
def small_parts_count(monkeypatch):
    monkeypatch.setattr(library_blocks, "_LEAST_NORMS", 2)
    monkeypatch.setattr(library_blocks, "_LEAST_VALUES", 0)


def layers(*first):
    return nn.Sequential(
        *first, nn.Conv2d(3, 3, 3), random_norm(), nn.ReLU(), nn.Conv2d(3, 3, 3), random_norm()
    )


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.body(x).view(len(x), -1) * self.calls


def plain_and_fast(body):
    plain = Net(body).eval()
    fast = copy.deepcopy(plain)
    speed_up_library_blocks(fast)
    return plain, fast


def assert_alike(plain, fast, action=lambda net: net(IMAGES.clone())):
    with torch.no_grad():
        torch.testing.assert_close(action(fast), action(plain))


def test_the_users_code_runs_once_and_sees_the_usual_layout():
    plain, fast = plain_and_fast(layers())
    assert_alike(plain, fast)
    assert_alike(plain, fast, torch.inference_mode()(lambda net: net(IMAGES.clone())))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert inspect.signature(fast.body.forward) == inspect.signature(plain.body.forward)
    assert "aten::batch_norm" not in operators(lambda: fast(IMAGES))


def with_hook(net):
    seen = []
    net.body[0].register_forward_hook(lambda *call: seen.append(call[2].view(-1)))
    return net(IMAGES), seen


def with_other_weights(net):
    net.body[0].weight.data.neg_()
    return net(IMAGES)


def with_gradients(net):
    with torch.enable_grad():
        return torch.autograd.grad(net(IMAGES).sum(), net.body[0].weight)


def with_a_changed_copy(net):
    other = copy.deepcopy(net)
    other.body[0].weight.neg_()
    return other(IMAGES), net(IMAGES)


def channels_last(net):
    images = IMAGES.contiguous(memory_format=torch.channels_last)
    return net.body(images).permute(0, 2, 3, 1).view(-1)


@pytest.mark.parametrize(
    "action",
    [
        with_hook,
        with_other_weights,
        with_gradients,
        with_a_changed_copy,
        channels_last,
        lambda net: (net.train()(IMAGES), net.state_dict()),
        lambda net: net.body[:1](IMAGES).view(-1),
        lambda net: net.body(input=IMAGES),
        lambda net: torch.export.export(net.body, (IMAGES,)).module()(IMAGES),
        lambda net: torch.jit.script(net.body)(IMAGES),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_user_may_do_anything_with_the_module(action):
    plain, fast = plain_and_fast(layers())
    assert_alike(plain, fast)
    assert_alike(plain, fast, action)


@pytest.mark.parametrize(
    ("norms", "count", "is_folded"), [(10, 14, True), (8, 14, False), (10, 13, False)]
)
def test_small_parts_and_small_batches_run_the_plain_way(norms, count, is_folded, monkeypatch):
    monkeypatch.setattr(library_blocks, "_LEAST_NORMS", LEAST_NORMS)
    monkeypatch.setattr(library_blocks, "_LEAST_VALUES", LEAST_VALUES)
    module = nn.Sequential(nn.AvgPool2d(8), *(layers() for _ in range(norms // 2))).eval()
    speed_up_library_blocks(module)
    images = torch.ones(count, 3, 224, 224)
    with torch.no_grad():
        module(images)
    assert ("aten::batch_norm" not in operators(lambda: module(images))) == is_folded


def test_a_part_that_overwrites_its_input_still_does():
    def action(net):
        images = IMAGES.clone()
        return net(images), images

    assert_alike(*plain_and_fast(layers(nn.LeakyReLU(inplace=True))), action)


def test_a_function_inside_a_librarys_layer_is_not_repeated():
    from torchvision.transforms.v2 import Lambda

    calls = []
    module = layers(Lambda(lambda x: calls.append(x) or x + 1)).eval()
    speed_up_library_blocks(module)
    with torch.no_grad():
        module(IMAGES)
    assert len(calls) == 1


def test_a_module_on_a_gpu_keeps_its_forward():
    """The replicas of nn.DataParallel would share a new one, and so the first GPU's weights."""
    module = layers().eval()
    prepare_for_inference(sparkdl.Task(), module, Accelerator.of("cuda"))
    assert "forward" not in vars(module)


def test_a_tasks_predictions_are_folded_and_its_own_module_is_left_alone():
    from torchvision.models.resnet import BasicBlock

    class Features(sparkdl.Task):
        def __init__(self):
            self.block = BasicBlock(3, 3).eval()

        def model(self):
            return self.block

        def predict(self, model, batch):
            return {"y": model(batch["x"].view(-1, 3, 9, 9)).view(-1, 243)}

    task = Features()
    predictor = copied_predictor(TaskBundle(task))
    rows = pa.record_batch({"x": IMAGES.flatten(1).tolist()})

    def predict():
        (found,) = predictor.predict([rows], pa.schema({"y": pa.list_(pa.float32())}), 8)
        return torch.tensor(found.outputs["y"].to_pylist())

    torch.testing.assert_close(predict(), task.block(IMAGES).flatten(1))
    assert "aten::batch_norm" not in operators(predict)
    assert "forward" not in vars(task.block)
