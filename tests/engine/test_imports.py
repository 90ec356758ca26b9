"""Which packages a job is found to need."""

import importlib
import subprocess
import sys
from pathlib import Path

import cloudpickle
import h5py
import iniconfig.exceptions
import pytest

from sparkdl import Config, Trainer, pickling, register_layer, user_code
from sparkdl.config.training import TrainingOptions
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.imports import packages_of
from sparkdl.engine.planning import rehearse
from sparkdl.engine.row_facts import RowFacts
from sparkdl.gang.packages import Packages
from sparkdl.models.caffe.imports import packages_of_payload
from sparkdl.models.caffe.shipping import pack
from sparkdl.models.lora import Adapter
from sparkdl.spark.task_function import packages_of_prediction
from tests.engine.tasks import Regression, make_table
from tests.models.vision.hubs import write_timm, write_transformers
from tests.models.vision.images import classification, load
from tests.support import BODY, data_layer, make_solver, refusal, write_project

#: What the trainers of any task import.
ENGINE = {"cloudpickle", "numpy", "psutil", "pyarrow", "torch"}


def users_module(name, text):
    Path(f"{name}.py").write_text(text)
    sys.path.insert(0, str(Path.cwd()))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def packages_of_fit(task, validation_count=0):
    table = make_table()
    rows = RowFacts(len(table), validation_count, table.schema, None, None)
    return rehearse(task, TrainingOptions.of({}), Config(None, []), rows).packages()


def packages_of_solver():
    return packages_of_payload(make_solver()._job)


def test_a_plain_task_needs_only_what_the_engine_imports():
    assert packages_of_fit(Regression()) == Packages(frozenset(ENGINE))


def test_what_a_tasks_pickle_names_is_needed_and_the_rest_of_its_file_is_not():
    module = users_module(
        "own",
        "import h5py, lmdb\n"
        "from google.protobuf.message import Message\n"
        "from tests.engine.tasks import Regression\n"
        "class Own(Regression):\n"
        "    kind = Message\n"
        "    def helper(self): return h5py.File\n",
    )
    assert packages_of_fit(module.Own()).needed == ENGINE | {"h5py", "google.protobuf"}


class ImportsLate(Regression):
    def loss(self, model, batch):
        import lmdb  # noqa: F401

        try:  # noqa: SIM105
            import cv2  # noqa: F401
        except ImportError:
            pass
        if not batch:
            import pandas  # noqa: F401
        sys.path.append("elsewhere")
        import yaml  # noqa: F401

    def predict(self, model, batch):
        from PIL import Image  # noqa: F401

    def metrics(self):
        import torchmetrics

        return {"error": torchmetrics.MeanSquaredError()}

    def evaluate(self, model, batch, metrics):
        pass


def test_only_the_certain_imports_of_the_methods_that_will_run_count():
    task = ImportsLate()
    assert packages_of_fit(task).needed == ENGINE | {"lmdb"}
    assert packages_of_fit(task, validation_count=4).needed == ENGINE | {"lmdb", "torchmetrics"}
    predicting = packages_of_prediction(TaskBundle(task)).needed
    assert "PIL" in predicting
    assert not predicting & {"lmdb", "torchmetrics"}


def test_a_package_that_is_pickled_by_value_is_not_needed():
    assert "iniconfig" in packages_of(iniconfig.exceptions, "it").needed
    cloudpickle.register_pickle_by_value(iniconfig)
    try:
        assert "iniconfig" not in packages_of(iniconfig.exceptions, "it").needed
    finally:
        cloudpickle.unregister_pickle_by_value(iniconfig)


def test_a_package_that_the_driver_lacks_is_left_to_the_executors():
    assert packages_of(None, "nothing", ["only_on_the_executors", "json"]) == Packages()


def test_a_caffe_job_needs_the_packages_of_its_source_and_its_snapshots():
    write_project()
    packages = packages_of_solver()
    assert {"google.protobuf", "lmdb"} <= packages.needed
    assert not packages.needed & {"h5py", "pandas", "cv2", "PIL", "torchmetrics"}
    assert packages.possible == {"cv2"}
    write_project(snapshot_format="HDF5")
    assert packages_of_solver().needed == packages.needed | {"h5py"}


@pytest.mark.parametrize(("test_interval", "is_needed"), [(4, True), (0, False)])
def test_a_test_nets_source_counts_only_if_it_is_read(test_interval, is_needed):
    with h5py.File("test.h5", "w") as file:
        file["data"] = [[[[0.0] * 8] * 8] * 3]
        file["label"] = [0.0]
    Path("files.txt").write_text("test.h5")
    test_layer = (
        'layer { name: "data" type: "HDF5Data" top: "data" top: "label" include { phase: TEST } '
        'hdf5_data_param { source: "files.txt" batch_size: 1 } }'
    )
    data = data_layer(extra="include { phase: TRAIN }") + test_layer
    write_project(data, test_iter=1, test_interval=test_interval)
    assert ("h5py" in packages_of_solver().needed) == is_needed


def python_layer(module, phase):
    return (
        f'layer {{ name: "{module}" type: "Python" bottom: "ip" include {{ phase: {phase} }} '
        f'python_param {{ module: "{module}" layer: "Layer" }} }}'
    )


def test_the_imports_of_the_python_layers_that_are_built_are_followed():
    layer = (
        "class Layer:\n"
        "    def setup(self, bottom, top):\n"
        "        import regex\n"
        "    def reshape(self, bottom, top): pass\n"
    )
    users_module("unused", f"import h5py\n{layer}")
    users_module("helper", "import yaml\n")
    users_module("used", f"import helper\ntry: import PIL\nexcept ImportError: pass\n{layer}")
    write_project(body=BODY + python_layer("used", "TRAIN") + python_layer("unused", "TEST"))
    assert packages_of_solver().needed & {"yaml", "regex", "PIL", "h5py"} == {"yaml", "regex"}


def test_a_registered_layer_brings_the_imports_of_its_file(monkeypatch):
    monkeypatch.setattr(user_code, "REGISTERED", {})
    module = users_module("plain", "import yaml, torch\nclass Same(torch.nn.Identity): pass\n")
    register_layer("Same")(module.Same)
    write_project(body=BODY + 'layer { name: "same" type: "Same" bottom: "ip" top: "same" }')
    assert "yaml" in packages_of_solver().needed


def test_all_missing_packages_are_named_with_the_host():
    packages = Packages(frozenset({"numpy", "absent", "gone.inner"}), frozenset({"lost", "torch"}))
    message = refusal(packages.require)
    assert message.startswith(f"{sys.executable} on ")
    assert "lacks absent, gone.inner, which this job needs, and lost, which its records" in message
    Packages(frozenset({"numpy"}), frozenset({"lost"})).require()


def test_rows_are_not_skipped_for_a_package_that_their_collate_lacks():
    class Partly(Regression):
        def collate(self, rows, training):
            if 3 in rows["id"].to_pylist():
                import absent  # noqa: F401
            return super().collate(rows, training)

    assert "No module named 'absent'" in refusal(
        Trainer(Partly(), onBadRecord="skip").fit, make_table()
    )


def imported_by(code, data):
    """The modules that a new process has after it has run `code`, which may use `data`."""
    script = f"import pickle, sys\ndata = sys.stdin.buffer.read()\n{code}\nprint(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], input=data, stdout=subprocess.PIPE, check=True
    )
    return set(result.stdout.decode().split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "lora", "expected"),
    [(write_timm, False, {"timm"}), (write_transformers, True, {"transformers", "peft"})],
)
def test_a_hub_model_needs_its_libraries_and_really_imports_them(write, lora, expected):
    backbone = load(write(), classes=3, size=(32, 32))
    adapter = Adapter.create(2, backbone.build(1), backbone.head) if lora else None
    task = classification(backbone, adapter=adapter)
    needed = packages_of_fit(task).needed
    assert needed & {"timm", "transformers", "peft"} == expected
    code = "import sparkdl.engine.program\npickle.loads(data).model()"
    assert needed <= imported_by(code, pickling.dumps(task, "the task"))


@pytest.mark.slow
def test_a_caffe_trainer_really_imports_all_that_it_is_said_to_need():
    write_project()
    job = make_solver()._job
    code = "import sparkdl.models.caffe.training.program as program\nprogram.unpack(data, '')"
    assert packages_of_payload(job).needed <= imported_by(code, pack(job, {}))
