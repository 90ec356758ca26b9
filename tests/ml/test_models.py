"""What becomes of `model`, with no Spark."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch import nn

from sparkdl.data.sources.columns import dataset_of, to_store
from sparkdl.ml import hub_models
from sparkdl.ml.backbones import ModelSpec, image_net
from sparkdl.ml.estimator import _adapt
from sparkdl.ml.modules import module_net
from sparkdl.ml.udf import _plan
from sparkdl.models.caffe.inference import Predictor
from sparkdl.storage.files import Storage
from tests.support import png, refusal

PHOTO = np.random.RandomState(0).randint(0, 256, (3, 20, 30), np.uint8)


class HeadFirst(nn.Module):
    def __init__(self, *, classes):
        super().__init__()
        self.head, self.body = nn.Linear(5, classes), nn.Linear(192, 5)
        self.token = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.head(self.body(x.flatten(1)) * self.token)


def classifier(model, frozen=(), size=(8, 8)):
    return image_net(ModelSpec(model, None, size, None, None, 3, frozen), Storage())


def predictor(trained, blob):
    return Predictor(_plan(trained, blob, {}), torch.device("cpu"))


def as_input(trained):
    image = {"data": png(PHOTO), "channels": 0, "height": 0, "width": 0, "encoded": True}
    dataset = dataset_of(to_store({"id": pa.array(["a"]), "0": pa.array([image])}))
    (found,) = predictor(trained, "data").features(range(1), dataset)
    return found.blobs[0][0]


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (HeadFirst, "head"),
        (HeadFirst(classes=10), "head"),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 6), nn.Flatten()), "1"),
    ],
)
def test_a_wildcard_freezes_all_but_the_layer_that_runs_last(model, head):
    module = predictor(classifier(model, ["*"]), "output").net.layers[1].module
    learning = {name: len(each) for name, each in module.named_parameters() if each.requires_grad}
    assert learning == {f"{head}.weight": 3, f"{head}.bias": 3}
    assert "nothing to train" in refusal(classifier, model, ["*", head])


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("DeiT", {"height": 16, "width": 16}),
        ("EfficientNet", {"height": 16, "width": 16}),
        ("Levit", {"shortest_edge": 14}),
        ("MobileViT", {"shortest_edge": 16}),
        ("PoolFormer", {"shortest_edge": 14}),
    ],
)
def test_images_go_in_as_the_hubs_processor_has_them(kind, size):
    import transformers

    settings = {"image_processor_type": f"{kind}ImageProcessor", "size": size, "crop_size": 14}
    if kind == "EfficientNet":
        # Its default filter differs between versions of transformers.
        settings["resample"] = 3
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(".")
    expected = processor(Image.fromarray(PHOTO[::-1].transpose(1, 2, 0)))["pixel_values"][0]
    data = hub_models._processor_layer(hub_models._processor_settings(transformers, "."), 3, None)
    found = as_input(module_net(data, nn.Flatten(), []))
    np.testing.assert_allclose(found, np.asarray(expected).ravel(), atol=1e-4)


def test_a_filter_that_is_not_reproduced_is_announced(capsys):
    settings = {"size": {"height": 16, "width": 16}, "resample": 0}
    hub_models._processor_layer(settings, 3, None)
    assert "resized bilinearly" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "transform"),
    [("height: 20 width: 30", ""), ("height: 8 width: 8", "resize_shorter: 20")],
)
def test_a_prototxt_keeps_its_crop(sizes, transform):
    Path("net.prototxt").write_text(f"""
        layer {{ name: "in" type: "MemoryData" top: "data"
          memory_data_param {{ batch_size: 2 channels: 3 {sizes} }}
          transform_param {{ crop_size: 8 {transform} }} }}
        layer {{ name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
          inner_product_param {{ num_output: 9 }} }}""")
    found = as_input(classifier("net.prototxt", size=None))
    np.testing.assert_array_equal(found, PHOTO[:, 6:14, 11:19].ravel())


def test_only_the_columns_that_must_be_whole_become_long():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.weigh = nn.Embedding(3, 1), nn.Linear(1, 1)

        def forward(self, count, word):
            return {"sum": self.embed(word) + self.weigh(count)}

    adapted, output = _adapt(Mixed(), [(), ()], [True, True])
    assert (adapted.whole, output.shape) == ([False, True], (2, 1))
    assert _adapt(nn.EmbeddingBag(3, 4), [(), ()], [True, True])[1].shape == (2, 4)
