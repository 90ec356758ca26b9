"""Training jobs that real Caffe and sparkdl both read, and their data."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import architectures
import fashion_mnist
import numpy as np

from sparkdl.data.images.decoding import encode_image, resize_image
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database

PHOTO_SIZE = 256
_DISTINCT_PHOTOS = 2048
_FIXED = 'base_lr: 0.0002 weight_decay: 0.004 lr_policy: "fixed"'


@dataclass(frozen=True)
class Workload:
    parts: Callable[[], list[architectures.Part]]
    batch: int
    #: What the net takes. A size above 32 is a random crop of a JPEG, mirrored at random.
    shape: tuple[int, int, int]
    mean: float = 0
    scale: float = 1
    recipe: str = _FIXED

    @property
    def name(self) -> str:
        return self.parts.__name__

    @property
    def from_jpeg(self) -> bool:
        return self.shape[1] > 32

    def source(self, split: str = "train") -> str:
        return "photos_lmdb" if self.from_jpeg else f"{self.name}_{split}_lmdb"

    def prototxt(self) -> str:
        transform = f"scale: {self.scale}" + f" mean_value: {self.mean}" * bool(self.mean)
        if self.from_jpeg:
            transform += f" crop_size: {self.shape[1]} mirror: true"
        data = "".join(
            f'layer {{ name: "data" type: "Data" top: "data" top: "label" include {{ phase: '
            f'{split.upper()} }} data_param {{ source: "{self.source(split)}" backend: LMDB '
            f"batch_size: {batch} }} transform_param {{ {transform} }} }}\n"
            for split, batch in (("train", self.batch), ("test", 100))
        )
        body, top = architectures.as_prototxt(self.parts(), "data")
        scored = f'bottom: "{top}" bottom: "label"'
        return (
            f'name: "{self.name}"\n{data}{body}layer {{ name: "accuracy" type: "Accuracy" {scored} '
            'top: "accuracy" include { phase: TEST } }\n'
            f'layer {{ name: "loss" type: "SoftmaxWithLoss" {scored} top: "loss" }}\n'
        )

    def write_data(self, folder: Path, source: Path, photos: int = 2048) -> None:
        """Fashion-MNIST: as it is, padded to CIFAR-10's 3 x 32 x 32, or made into JPEGs."""
        for split in ("train", "test"):
            if (path := folder / self.source(split)).exists():
                continue
            images, labels = fashion_mnist.load(source, split)
            if self.shape[1] == 32:
                images = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, axis=1)
            records = _photos(images, photos) if self.from_jpeg else image_records(images, labels)
            write_database(str(path), records)

    def write_solver(self, folder: Path, settings: str, mode: str = "CPU") -> str:
        """Writes the net too, and returns the solver's file name."""
        (folder / f"{self.name}.prototxt").write_text(self.prototxt())
        (folder / f"{self.name}_solver.prototxt").write_text(
            f'net: "{self.name}.prototxt" {self.recipe} momentum: 0.9 solver_mode: {mode}\n'
            f'snapshot_prefix: "{self.name}" {settings}\n'
        )
        return f"{self.name}_solver.prototxt"


def _photos(images: np.ndarray, count: int) -> Iterator[tuple[bytes, bytes]]:
    """Beyond the first few thousand they repeat, since making one takes longer than using it."""
    values = itertools.cycle(_mosaics(images, min(count, _DISTINCT_PHOTOS)))
    for index in range(count):
        yield b"%08d" % index, next(values)


def _mosaics(images: np.ndarray, count: int) -> Iterator[bytes]:
    """Each has sixteen tinted garments, and the grain of a photograph."""
    random = np.random.RandomState(0)
    for index in range(count):
        tiles = images[random.randint(len(images), size=16), 0, :, :, None]
        tinted = (tiles * random.uniform(0.3, 0.85, (16, 1, 1, 3))).reshape(4, 4, 28, 28, 3)
        mosaic = resize_image(tinted.swapaxes(1, 2).reshape(112, 112, 3), PHOTO_SIZE, PHOTO_SIZE)
        grainy = (mosaic + random.randint(12, size=mosaic.shape)).astype(np.uint8)
        datum = pb.Datum(data=encode_image(grainy, "jpg"), encoded=True, label=index % 10)
        yield datum.SerializeToString()


LENET = Workload(
    architectures.lenet,
    64,
    (1, 28, 28),
    scale=1 / 256,
    recipe='base_lr: 0.01 weight_decay: 0.0005 lr_policy: "inv" gamma: 0.0001 power: 0.75',
)
WORKLOADS = {
    each.name: each
    for each in (
        LENET,
        Workload(architectures.cifar10_quick, 100, (3, 32, 32), 56),
        Workload(architectures.caffenet, 32, (3, 227, 227), 56),
        Workload(architectures.googlenet, 16, (3, 224, 224), 56, 1 / 64),
        Workload(architectures.resnet50, 16, (3, 224, 224), 56, 1 / 64),
    )
}
