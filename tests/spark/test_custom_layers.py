import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from sparkdl import CaffeOnSpark, Config, DataSource, register_layer
from tests.parity.solver_cases import NORMALIZED
from tests.support import (
    BODY,
    FIXTURES,
    assert_same_weights,
    data_layer,
    make_solver,
    weights_of,
    write_lmdb,
    write_project,
)

CUSTOM = (
    BODY.replace('"ReLU"', '"Local"')
    + """
layer { name: "zero" type: "Power" bottom: "ip" top: "zero" power_param { scale: 0 } }
layer { name: "small" type: "Python" bottom: "ip" bottom: "zero" top: "small" loss_weight: 1
  python_param { module: "package.losses" layer: "HalfSquares" } }
layer { name: "out" type: "HDF5Output" bottom: "ip" bottom: "label"
  hdf5_output_param { file_name: "rows.h5" } }
"""
)
SUBCLASS = """import helper
class HalfSquares(helper.HalfSquares):
    def forward(self, bottom, top):
        assert MODE == "set"
        super().forward(bottom, top)
"""


def job(spark, **settings):
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", clusterSize=2, **settings)
    sources = [DataSource(spark).getSource(conf, training) for training in (True, False)]
    return CaffeOnSpark(spark), *sources


def written_labels():
    with h5py.File("rows.h5") as file:
        return file["label"][:].ravel().tolist()


def test_users_layers_run_on_executors_that_cannot_import_them(spark, capsys):
    @register_layer("Local")
    class Local(torch.nn.Module):
        def forward(self, x):
            return x.tanh()

    Path("package").mkdir()
    shutil.copy(FIXTURES / "pycaffe_layers.py", "helper.py")
    Path("package/losses.py").write_text(SUBCLASS)
    _, labels = write_lmdb("db")
    write_project(data_layer(batch=4), CUSTOM)
    alone = make_solver()
    sys.modules["package.losses"].MODE = "set"
    alone.solve()
    write_project(data_layer(batch=2), CUSTOM, debug_info="true", display=8)
    driver, training, testing = job(spark)
    driver.train(training)
    assert_same_weights("m", alone.net, 1e-5)
    assert len(written_labels()) == 8 * 4
    assert capsys.readouterr().err.count("[Backward] All net params") == 1
    assert set(driver.test(testing)) == {"accuracy", "loss", "small"}
    assert written_labels() == labels.tolist()


@pytest.mark.slow
def test_a_python_data_layer_trains_and_tests(spark):
    shutil.copy(FIXTURES / "pycaffe_layers.py", "counting.py")
    net = """layer { name: "data" type: "Python" top: "x" top: "y"
      python_param { module: "counting" layer: "Counter" param_str: "3" } }
    layer { name: "ip" type: "InnerProduct" bottom: "x" top: "ip"
      inner_product_param { num_output: 1 } }
    layer { name: "loss" type: "EuclideanLoss" bottom: "ip" bottom: "y" top: "loss" }"""
    write_project("", net, records=0, base_lr=0.005, test_iter=3)
    (alone := make_solver()).solve()
    driver, training, testing = job(spark, features=["x"])
    driver.train(training)
    assert_same_weights("m", alone.net, 1e-5)
    assert [row.x[1] for row in driver.features(testing).collect()] == [1, 1, 2, 2, 3, 3]


def test_batchnorm_saves_the_mean_of_all_trainers_statistics(spark):
    write_project(data_layer(batch=6), NORMALIZED, base_lr=0)
    (alone := make_solver()).solve()
    write_project(data_layer(batch=3), NORMALIZED, base_lr=0)
    driver, training, _ = job(spark)
    driver.train(training)
    for key in (("bn", 0), ("bn", 2)):
        np.testing.assert_allclose(weights_of("m")[key], weights_of(alone.net)[key], atol=1e-5)
