"""Runs a saved classifier over a source's records in this process, as `transform` would."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.records import Encoded, Records
from sparkdl.data.sources.columns import IMAGE_FIELDS
from sparkdl.data.sources.origin import Origin
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.devices import DeviceRequest, local_devices, place
from sparkdl.engine.prediction import TaskPredictor
from sparkdl.errors import BadRecord
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.inputs.opening import open_dataset
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.batches import IMAGE
from sparkdl.models.vision.tasks import VALUES, ImageOutputs
from sparkdl.report.progress import RecordCounter
from sparkdl.report.skips import SkipLog
from sparkdl.storage.files import Storage

_BATCH_SIZE = 32
_IMAGE = pa.struct({"data": pa.binary(), **dict.fromkeys(IMAGE_FIELDS, pa.int32())})
_OUTPUTS = pa.schema({VALUES: pa.list_(pa.float32())})


def score_images(
    backbone: Backbone, storage: Storage, origin: Origin, accelerator: str, skips_bad: bool
) -> Iterator[tuple[list[str], Array]]:
    """Yields the ids and the scores of each batch's good records."""
    # A layer with one top reads no labels.
    dataset = open_dataset(origin, pb.LayerParameter(top=["data"]), ReadOptions(storage))
    request = DeviceRequest(accelerator, gpu_mode=None, first_gpu=0)
    (device,) = place(request, [local_devices(request)]).devices
    readout = backbone.readout(None, _BATCH_SIZE)
    task = ImageOutputs(backbone=backbone, readout=readout)
    predictor = TaskPredictor(TaskBundle(task), Accelerator.of(device))
    read = dataset.open()
    skips = SkipLog()
    with closing(RecordCounter("Classifying", len(dataset))) as counter:
        for start in range(0, len(dataset), _BATCH_SIZE):
            records = read(range(start, min(start + _BATCH_SIZE, len(dataset))))
            scores, causes = _score(predictor, records)
            for index, cause in sorted(causes.items()):
                record = f'{dataset.name}, record "{records.id_of(index)}"'
                if not skips_bad:
                    raise BadRecord(cause).stopping(record)
                skips.add({record: cause})
            counter.add(records.count)
            ids = [records.id_of(index) for index in range(records.count) if index not in causes]
            yield ids, scores.reshape(len(ids), readout.width)
    skips.summarize()


def _score(predictor: TaskPredictor, records: Records) -> tuple[Array, dict[int, str]]:
    """The good records' scores end to end, and the cause for the place of each bad one."""
    images, unread = _as_structs(records)
    rows = pa.record_batch({IMAGE: pa.array(images, _IMAGE)})
    (found,) = predictor.predict([rows], _OUTPUTS, _BATCH_SIZE)
    return found.outputs.column(VALUES).flatten().to_numpy(), {**found.errors, **unread}


def _as_structs(records: Records) -> tuple[list[dict[str, Any] | None], dict[int, str]]:
    """The images, and the cause for the place of each one that cannot be read."""
    images: list[dict[str, Any] | None] = []
    causes = {}
    for index in range(records.count):
        try:
            images.append(_as_struct(records.value(0, index)))
        except BadRecord as error:
            images.append(None)
            causes[index] = str(error)
    return images, causes


def _as_struct(value: object) -> dict[str, Any]:
    if isinstance(value, Encoded):
        return {"data": value.data, "encoded": 1}
    if not (isinstance(value, np.ndarray) and value.ndim == 3):
        raise BadRecord("it has no image.")
    pixels = value if value.dtype == np.uint8 else value.astype(np.float32)
    fields = dict(zip(IMAGE_FIELDS, (*pixels.shape, 0), strict=True))
    return {"data": pixels.transpose(1, 2, 0).tobytes(), **fields}
