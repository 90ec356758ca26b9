"""Small databases, nets and solvers for the tests."""

import itertools
import os
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from sparkdl import Config, Net, Solver, SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import array_to_blob
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.definitions import parse_net
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.models.caffe.formats.models import parse_model

FIXTURES = Path(__file__).parent / "fixtures"
CLASSES = 3
BODY = """
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param { kernel_size: 3 stride: 2 } }
layer { name: "ip" type: "InnerProduct" bottom: "pool" top: "ip"
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "ip" bottom: "label" top: "accuracy"
  include { phase: TEST } }
"""
DROPOUT_BODY = BODY.replace(
    'layer { name: "ip"',
    'layer { name: "drop" type: "Dropout" bottom: "pool" top: "pool" }\nlayer { name: "ip"',
)
SOLVER = {
    "net": '"net.prototxt"',
    "base_lr": 0.05,
    "momentum": 0.8,
    "weight_decay": 0.01,
    "lr_policy": '"fixed"',
    "max_iter": 8,
    "random_seed": 7,
    "solver_mode": "CPU",
    "snapshot_prefix": '"snap"',
}

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def images_and_labels(count, shape=(3, 8, 8), seed=0):
    """Noise, with one channel brightened to give the class away."""
    random = np.random.RandomState(seed)
    labels = random.randint(CLASSES, size=count)
    images = random.randint(180, size=(count, *shape)).astype(np.uint8)
    images[np.arange(count), labels % shape[0]] += 70
    return images, labels


def write_lmdb(path, count=29, shape=(3, 8, 8), seed=0):
    images, labels = images_and_labels(count, shape, seed)
    write_database(str(path), image_records(images, labels))
    return images, labels


def write_datums(path, datums):
    values = [each if isinstance(each, bytes) else each.SerializeToString() for each in datums]
    write_database(str(path), [(b"%08d" % index, value) for index, value in enumerate(values)])


def raw_datum(image, label=0):
    channels, height, width = image.shape
    return pb.Datum(
        channels=channels, height=height, width=width, data=image.tobytes(), label=label
    )


def float_datum(image, label=0):
    datum = raw_datum(image, label)
    datum.ClearField("data")
    datum.float_data.extend(image.ravel().tolist())
    return datum


def encoded_datum(image, label=0, extension=".png"):
    data = cv2.imencode(extension, image.transpose(1, 2, 0))[1].tobytes()
    return pb.Datum(data=data, label=label, encoded=True)


def png(image):
    return encoded_datum(image).data


def write_images(root, images, names):
    for image, name in zip(images, names, strict=True):
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(image))


def blob_bytes(array):
    array_to_blob(blob := pb.BlobProto(), array)
    return blob.SerializeToString()


def write_blob(path, array):
    Path(path).write_bytes(blob_bytes(array))


def data_layer(source="db", batch=4, transform="scale: 0.01 mean_value: 100", extra=""):
    return (
        f'layer {{ name: "data" type: "Data" top: "data" top: "label" {extra}\n'
        f'  data_param {{ source: "{source}" backend: LMDB batch_size: {batch} }}\n'
        f"  transform_param {{ {transform} }} }}"
    )


def memory_layer(
    source="db",
    batch=4,
    shape=(3, 8, 8),
    transform="",
    extra="",
    options="",
    reader="com.yahoo.ml.caffe.LMDB",
):
    sizes = "channels: {} height: {} width: {}".format(*shape)
    return (
        f'layer {{ name: "data" type: "MemoryData" top: "data" top: "label" {extra}\n'
        f'  source_class: "{reader}"\n'
        f'  memory_data_param {{ source: "{source}" batch_size: {batch} {sizes} {options} }}\n'
        f"  transform_param {{ {transform} }} }}"
    )


def write_project(data=None, body=BODY, records=29, **solver):
    """net.prototxt, solver.prototxt and, if it is missing, db. A setting of None is left out."""
    if records and not Path("db").exists():
        write_lmdb("db", records)
    Path("net.prototxt").write_text((data_layer() if data is None else data) + body)
    settings = {name: value for name, value in (SOLVER | solver).items() if value is not None}
    lines = [f"{name}: {value}\n" for name, value in settings.items()]
    Path("solver.prototxt").write_text("".join(lines))


def make_solver(**settings):
    return Solver(Config(protoFile="solver.prototxt", **settings))


def make_net(text, **options):
    return Net(parse_net(text.encode(), "net.prototxt").proto, **options)


def input_layer(name, *shape):
    dims = " ".join(f"dim: {size}" for size in shape)
    options = f"input_param {{ shape {{ {dims} }} }}"
    return f'layer {{ name: "{name}" type: "Input" top: "{name}" {options} }}\n'


def weights_of(source):
    """{(layer, index): array} of a net, a model's path or a model's bytes."""
    if isinstance(source, Net):
        layers = {
            name: dict(enumerate(blob.detach().cpu().numpy().copy() for blob in blobs))
            for name, blobs in source.params.items()
        }
    else:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        layers = parse_model(data, "model").layers
    return {(name, index): blob for name, blobs in layers.items() for index, blob in blobs.items()}


def assert_same_weights(first, second, tolerance=0.0):
    first, second = weights_of(first), weights_of(second)
    assert first
    assert first.keys() == second.keys()
    for key, blob in first.items():
        np.testing.assert_allclose(blob, second[key], tolerance, tolerance, err_msg=str(key))


def refusal(action, *args, **options):
    """The message of the SparkdlError that `action` raises."""
    with pytest.raises(SparkdlError) as caught:
        action(*args, **options)
    return str(caught.value)


def python_path_without_checkout(*first):
    """For a process that must not import sparkdl from here, but must get the same pyspark."""
    checkout = Path(__file__).resolve().parents[1]
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    kept = [each for each in entries if Path(each).resolve() != checkout]
    return os.pathsep.join([*map(str, first), *kept])


def running(program, processes):
    """Those of the processes that are alive and run that module or class, with their words."""
    for process in processes:
        try:
            words = process.cmdline()
        except psutil.Error:
            continue
        if program in words:
            yield process, words


def trainer_processes():
    """The trainers below this process, by rank."""
    trainers = running("sparkdl.gang.worker", psutil.Process().children(recursive=True))
    return {int(words[-1]): process for process, words in trainers}


class Killed(BaseException):
    """What `killed_at_change` raises."""


@contextmanager
def killed_at_change(count):
    """As if the process died just before its `count`th renaming or deleting of a file.

    No later one takes place either, so that nothing is cleared up.
    """
    changes = itertools.count(1)

    def guarded(change):
        def call(*args, **options):
            if next(changes) >= count:
                raise Killed
            return change(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "unlink"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
