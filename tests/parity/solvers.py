"""Has real Caffe train a small net, and keeps its files and its validation scores."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from sparkdl import Net
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.support import (
    BODY,
    data_layer,
    encoded_datum,
    float_datum,
    images_and_labels,
    make_solver,
    write_blob,
    write_datums,
    write_project,
)

#: Caffe takes a snapshot half way, and another at the end.
HALF, WHOLE = 5, 10


@dataclass(frozen=True)
class Run:
    solver: dict = field(default_factory=dict)
    data: str = data_layer()
    body: str = BODY
    #: False where an unbroken run has state that no snapshot holds.
    resumes: bool = True

    def write(self):
        images, labels = images_and_labels(13)
        write_datums("float_db", map(float_datum, images / np.float32(3), labels))
        write_datums("png_db", map(encoded_datum, images, labels))
        write_blob("mean.binaryproto", images.mean(0, keepdims=True))
        length = {"max_iter": WHOLE, "snapshot": HALF, "test_iter": 3, "test_interval": HALF}
        write_project(self.data, self.body, **(length | self.solver))

    @property
    def suffix(self):
        return ".h5" if self.solver.get("snapshot_format") == "HDF5" else ""


def train_with_caffe(caffe, *flags):
    """Returns Caffe's log."""
    command = [caffe / "bin" / "caffe", "train", "-solver", "solver.prototxt", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-1500:]
    return done.stderr


def record(caffe, run):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run.write()
        start: Net = make_solver().net
        Path("start.caffemodel").write_bytes(model_bytes(start, as_hdf5=False))
        log = train_with_caffe(caffe, "-weights", "start.caffemodel")
        files = [Path("start.caffemodel"), *sorted(Path().glob("snap_iter_*"))]
        found = {f"file:{path}": np.frombuffer(path.read_bytes(), np.uint8) for path in files}
    scores = re.findall(r"Test net output #\d+: \S+ = (\S+)", log)
    return found | {"validation": np.float32(scores)}
