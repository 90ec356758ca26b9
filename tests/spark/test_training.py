import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from sparkdl import CaffeOnSpark, Config, DataSource
from sparkdl.config.storage import storage_of_config
from tests.support import (
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    float_datum,
    images_and_labels,
    make_solver,
    memory_layer,
    png,
    raw_datum,
    refusal,
    trainer_processes,
    write_datums,
    write_project,
)


def train(spark, **settings):
    conf = Config(spark, **({"protoFile": "solver.prototxt", "modelPath": "m"} | settings))
    driver = CaffeOnSpark(spark)
    driver.train(DataSource(spark).getSource(conf, True))
    return driver


def test_four_trainers_equal_one_and_validate_alike(spark, capsys):
    settings = {"test_interval": 4, "test_iter": 3, "iter_size": 2, "clip_gradients": 2}
    test_data = data_layer(batch=5, extra="include { phase: TEST }")
    write_project(data_layer(batch=8, extra="include { phase: TRAIN }") + test_data, **settings)
    alone = make_solver()
    alone.solve()
    write_project(data_layer(batch=2, extra="include { phase: TRAIN }") + test_data, **settings)
    conf = Config(spark.sparkContext, {"conf": "solver.prototxt", "model": "file:out/m.caffemodel"})
    conf.clusterSize, conf.devices, conf.connection = 2, 2, "infiniband"
    driver, sources = CaffeOnSpark(spark.sparkContext), DataSource(spark.sparkContext)
    frame = driver.trainWithValidation(
        sources.getSource(conf, True), sources.getSource(conf, False)
    )

    assert_same_weights("out/m.caffemodel", alone.net, 1e-5)
    assert frame.dtypes == [("accuracy", "array<float>"), ("loss", "array<float>")]
    expected = [list(row["validation"].values()) for row in alone.history if row["validation"]]
    np.testing.assert_allclose(frame.collect(), expected, rtol=1e-4)
    assert len(expected) == 3
    assert driver.history[-1]["loss"] == pytest.approx(alone.history[-1]["loss"], rel=1e-3)
    shown = capsys.readouterr().err
    assert "4 CPU trainers" in shown
    assert "Using sockets" in shown


def test_resuming_through_hadoop_equals_an_unbroken_run(spark):
    data = data_layer(transform="scale: 0.01 crop_size: 7 mirror: true")
    write_project(data, DROPOUT_BODY, snapshot=3, random_seed=None)
    remote, storage = "viewfs://test/d/resume", storage_of_config(Config(spark))
    storage.publish(f"{remote}/solver.prototxt", Path("solver.prototxt").read_bytes())
    Path("net.prototxt").replace("moved")
    storage.publish(f"{remote}/net.prototxt", Path("moved").read_bytes())
    settings = {
        "protoFile": f"{remote}/solver.prototxt",
        "modelPath": f"{remote}/m",
        "clusterSize": 2,
    }
    train(spark, **settings)
    unbroken = storage.read(f"{remote}/m")
    driver = train(spark, snapshotStateFile=f"{remote}/snap_iter_3.solverstate", **settings)
    assert driver.history[0]["iteration"] == 4
    assert storage.read(f"{remote}/m") == unbroken


@pytest.mark.slow
def test_fewer_records_than_trainers(spark):
    write_project(data_layer(batch=6), records=2)
    alone = make_solver()
    alone.solve()
    write_project(data_layer(batch=2))
    train(spark, clusterSize=3)
    assert_same_weights("m", alone.net, 1e-5)


@pytest.mark.slow
def test_a_trainers_error_arrives_with_its_rank(spark):
    images, _ = images_and_labels(16)
    write_datums("db", [raw_datum(image, 7 * (at == 13)) for at, image in enumerate(images)])
    write_project()
    message = refusal(train, spark, clusterSize=2, shuffle=False)
    assert message.startswith("training failed (rank 1 of 2, on ")
    assert 'record "00000013": its label is 7' in message
    assert not Path("m").exists()


@pytest.mark.slow
def test_a_nan_loss_leaves_the_earlier_model_and_snapshots(spark):
    values = images_and_labels(32)[0].astype(np.float32)
    values[22] = np.nan
    write_datums("db", map(float_datum, values))
    write_project(snapshot=2)
    Path("m").write_text("an earlier model")
    assert "NaN at iteration 3" in refusal(train, spark, clusterSize=2, shuffle=False)
    assert Path("m").read_text() == "an earlier model"
    assert [path.name for path in Path().glob("*.solverstate")] == ["snap_iter_2.solverstate"]


def once(path, action):
    """Acts from a thread, as soon as `path` exists."""

    def watch():
        deadline = time.monotonic() + 120
        while not list(Path().glob(path)) and time.monotonic() < deadline:
            time.sleep(0.02)
        action()

    threading.Thread(target=watch, daemon=True).start()


def test_an_interrupt_takes_a_snapshot_and_latest_goes_on_from_it(spark):
    write_project(max_iter=10**9)
    once("*.solverstate", lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="add -snapshot latest"):
        train(spark, clusterSize=2, recoveryInterval=0.1, snapshotStateFile="latest")
    (state,) = Path().glob("*.solverstate")
    reached = int(state.stem.rpartition("_")[2])
    write_project(max_iter=reached + 3, display=1)
    driver = train(
        spark, snapshotStateFile="latest", networkInterface="lo", portRange="41000-41020"
    )
    assert [row["iteration"] - reached for row in driver.history] == [1, 2, 3]


def test_a_users_exception_is_not_tried_again(spark, capsys):
    write_project(memory_layer(), records=0)
    columns = ("binary('x') data", "if(id < 30, 0, raise_error('my mistake')) label")
    broken = spark.range(0, 40, 1, 1).selectExpr(*columns)
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", onBadRecord="skip")
    assert "my mistake" in refusal(
        lambda: CaffeOnSpark(spark).train(DataSource(spark).fromDataFrame(conf, broken, True))
    )
    assert "Restarting" not in capsys.readouterr().err


def test_what_the_driver_refuses_before_any_job(spark):
    write_project()
    jobs = spark.sparkContext.statusTracker().getJobIdsForGroup()
    assert "need 5, have 4" in refusal(train, spark, clusterSize=5)
    assert "cannot write db/data.mdb/m" in refusal(train, spark, modelPath="db/data.mdb/m")
    assert "it is a folder" in refusal(train, spark, modelPath="db")
    assert "No FileSystem for scheme" in refusal(train, spark, modelPath="nofs://a/m")
    conf, driver = Config(spark, protoFile="solver.prototxt"), CaffeOnSpark(spark)
    training, testing = (DataSource(spark).getSource(conf, flag) for flag in (True, False))
    assert "getSource(conf, True)" in refusal(driver.train, testing)
    assert "expected a source" in refusal(driver.train, conf)
    assert "asks for no validation" in refusal(driver.trainWithValidation, training, testing)
    assert "no model is given" in refusal(driver.test, testing)
    assert "no features are named" in refusal(driver.features, testing)
    assert spark.sparkContext.statusTracker().getJobIdsForGroup() == jobs


def test_asp_on_one_trainer_equals_solver(spark):
    write_project(body=DROPOUT_BODY, type='"Adam"', lr_policy='"step"', gamma=0.5, stepsize=3)
    (alone := make_solver()).solve()
    train(spark, updateType="asp")
    assert_same_weights("m", alone.net)


@pytest.mark.slow
def test_a_parameter_server_recovers_from_a_killed_trainer(spark, capsys):
    write_project(max_iter=600, snapshot=100, base_lr=0.005, weight_decay=0)
    once("*.solverstate", lambda: trainer_processes()[1].kill())
    driver = train(spark, clusterSize=2, updateType="SSP", staleness=1)
    assert "killed by SIGKILL" in capsys.readouterr().err
    assert (driver.history[-1]["iteration"], driver.history[-1]["loss"] < 0.1) == (600, True)
    assert [each["rank"] for each in driver.history.trainers] == [0, 1]


@pytest.mark.slow
def test_weighting_counts_each_record_of_uneven_shards_alike(spark):
    write_project(data_layer(batch=3), records=3)
    (alone := make_solver()).solve()
    write_project(data_layer(batch=2))
    images, labels = images_and_labels(3)
    rows = spark.createDataFrame(
        zip(map(png, images), labels.tolist(), strict=True), ["data", "label"]
    )
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", devices=2, weighting=True)
    CaffeOnSpark(spark).train(DataSource(spark).fromDataFrame(conf, rows, True))
    assert_same_weights("m", alone.net, 1e-5)
