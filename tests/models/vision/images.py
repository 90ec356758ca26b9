"""Runs image tasks in this process, with no Spark."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from sparkdl.engine.bundle import TaskBundle
from sparkdl.models.targets.labels import CLASSIFICATION, Targets
from sparkdl.models.targets.objective import Objective
from sparkdl.models.vision.loading import load_backbone
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.models.vision.tasks import VALUES, ImageClassification, ImageOutputs
from sparkdl.storage.files import Storage
from sparkdl.storage.stages import METADATA, SavedStage, write_stage
from tests.support import png

#: In BGR order, like all pixels here.
PHOTOS = np.random.RandomState(0).randint(0, 256, (6, 3, 20, 30), np.uint8)
_SIZES = dict.fromkeys(("channels", "height", "width"), pa.int32())
_IMAGE = pa.struct({"data": pa.binary(), **_SIZES, "encoded": pa.bool_()})


def image_file(pixels):
    return {"data": png(pixels), "channels": 0, "height": 0, "width": 0, "encoded": True}


def raw_image(pixels):
    sizes = dict(zip(_SIZES, pixels.shape, strict=True))
    return {"data": pixels.transpose(1, 2, 0).tobytes(), **sizes, "encoded": False}


def rows_of(images, labels=None):
    structs = [image_file(each) if isinstance(each, np.ndarray) else each for each in images]
    labels = [0] * len(images) if labels is None else labels
    return pa.record_batch({"image": pa.array(structs, _IMAGE), "label": labels})


def load(model, **spec):
    return load_backbone(ModelSpec(model=model, **spec), Storage())


def outputs(backbone, images=PHOTOS, layer=None, batch_size=32, **options):
    task = ImageOutputs(backbone=backbone, readout=backbone.readout(layer, batch_size), **options)
    batch = task.make_batch(rows_of(images), training=False, seed=0)
    with torch.no_grad():
        return task.predict(TaskBundle(task).build().eval(), batch)[VALUES].numpy()


def classification(backbone, batch_size=32, classes=(), objective=None, **options):
    readout = backbone.readout(None, batch_size)
    objective = objective or Objective(targets=Targets(CLASSIFICATION, readout.width, classes))
    return ImageClassification(backbone=backbone, readout=readout, objective=objective, **options)


def opened(folder):
    return SavedStage.open(Storage(), str(Path(folder).absolute()))


def save(model, folder, adapter_only=False, **params):
    files, entry = model.to_files(adapter_only)
    metadata = {"class": "sparkdl.ml.ImageClassifierModel", "paramMap": params}
    files[METADATA] = json.dumps(metadata).encode()
    write_stage(Storage(), str(Path(folder).absolute()), files, entry, pickled_params=[])


def pillow(pixels):
    return Image.fromarray(pixels[::-1].transpose(1, 2, 0))


def learning_shapes(module):
    return [tuple(each.shape) for each in module.parameters() if each.requires_grad]
