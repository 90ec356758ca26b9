import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import blob_to_array
from tests.parity.solver_cases import RULES, rule
from tests.support import (
    BODY,
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    float_datum,
    images_and_labels,
    input_layer,
    make_solver,
    raw_datum,
    refusal,
    weights_of,
    write_datums,
    write_lmdb,
    write_project,
)

AUGMENTED = data_layer(transform="scale: 0.01 mean_value: 100 crop_size: 7 mirror: true")


def trained(steps=6, **settings):
    solver = make_solver(**settings)
    solver.step(steps)
    return solver


def test_it_learns_and_keeps_a_history():
    write_project(max_iter=40, base_lr=0.02, display=10, test_interval=20, test_iter=5)
    solver = make_solver(modelPath="out/m.caffemodel")
    solver.solve()
    first, *_, last = solver.history
    assert [row["iteration"] for row in solver.history] == [0, 10, 20, 30, 40]
    assert first["loss"] is None
    assert first["validation"]["accuracy"] < [0.7] < last["validation"]["accuracy"] == [1]
    assert last["rate"] == pytest.approx(0.02)
    assert last["imagesPerSecond"] > 0
    files = ["m.caffemodel", "snap_iter_40.caffemodel", "snap_iter_40.solverstate"]
    assert sorted(path.name for path in Path("out").iterdir()) == files
    assert_same_weights("out/m.caffemodel", solver.net)


def test_a_seed_fixes_the_run_and_leaves_the_callers_generator_alone():
    write_project(AUGMENTED, DROPOUT_BODY)
    before = torch.get_rng_state()
    first = trained()
    assert torch.equal(before, torch.get_rng_state())
    assert_same_weights(first.net, trained(transform_thread_per_device=3).net)
    write_project(AUGMENTED, DROPOUT_BODY, random_seed=None)
    assert not torch.equal(trained().net.params["ip"][0], trained().net.params["ip"][0])


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_resuming_equals_an_unbroken_run(form, name):
    settings = {"random_seed": None, "snapshot_format": form, "iter_size": 2} | rule(name)
    write_project(AUGMENTED, DROPOUT_BODY, **settings)
    unbroken = trained(5, modelPath="old/m")
    state = Path(unbroken.snapshot()).name
    unbroken.step(9)
    shutil.move("old", "new")
    assert_same_weights(trained(9, snapshotStateFile=f"new/{state}").net, unbroken.net)


def test_the_data_continues_when_the_batch_size_changes():
    write_project(data_layer(batch=4))
    state = trained(3).snapshot()
    write_project(data_layer(batch=2))
    saved = Path(trained(5, snapshotStateFile=state).snapshot()).read_bytes()
    assert pb.SolverState.FromString(saved).sparkdl.records_read == [3 * 4 + 5 * 2]


def test_a_state_finds_its_model_or_takes_weights():
    write_project()
    solver = trained()
    state = solver.snapshot()
    Path("snap_iter_6.caffemodel").rename("moved")
    assert "Name it with -weights" in refusal(make_solver, snapshotStateFile=state)
    assert_same_weights(
        make_solver(snapshotStateFile=state, snapshotModelFile="moved").net, solver.net
    )
    write_project(body=BODY.replace('name: "ip"', 'name: "new"'))
    message = refusal(make_solver, snapshotStateFile=state, snapshotModelFile="moved")
    assert "is not a snapshot of this net" in message


@pytest.mark.parametrize("name", RULES)
def test_accumulation_equals_a_large_batch(name):
    write_project(data_layer(batch=6), **rule(name))
    large = trained()
    write_project(data_layer(batch=2), iter_size=3, **rule(name))
    assert_same_weights(trained().net, large.net, 1e-5)


def test_fine_tuning_reports_each_layer(capsys):
    write_project()
    first = trained()
    first.snapshot()
    write_project(body=BODY.replace('name: "ip"', 'name: "head"'))
    tuned = make_solver(snapshotModelFile="snap_iter_6.caffemodel")
    assert torch.equal(tuned.net.params["conv"][0], first.net.params["conv"][0])
    assert capsys.readouterr().err.endswith(
        "  loaded: conv\n  skipped (not in the net): ip\n  fresh (not in the model): head\n"
    )
    write_project(body=BODY.replace('name: "ip"', 'name: "a"').replace('name: "conv"', 'name: "b"'))
    assert "matched by layer name" in refusal(
        make_solver, snapshotModelFile="snap_iter_6.caffemodel"
    )


def test_snapshot_diff_saves_the_last_update():
    write_project(snapshot_diff="true")
    solver = trained(2)
    before = weights_of(solver.net)["ip", 0]
    solver.step(1)
    solver.snapshot()
    saved = pb.NetParameter.FromString(Path("snap_iter_3.caffemodel").read_bytes())
    blob = next(layer for layer in saved.layer if layer.name == "ip").blobs[0]
    np.testing.assert_allclose(blob.diff, (before - blob_to_array(blob)).ravel(), atol=1e-7)


def test_average_loss_smooths_the_history():
    losses = {}
    for window in (1, 3):
        write_project(display=1, average_loss=window)
        losses[window] = [row["loss"] for row in trained(4).history]
    assert losses[3][3] == pytest.approx(np.mean(losses[1][1:]))


def test_two_data_layers_stay_paired_under_the_shuffle():
    _, labels = write_lmdb("db")
    write_datums("labels", [float_datum(np.float32([[[label]]])) for label in labels])
    write_project()
    together = trained()
    parts = [data_layer().replace(' top: "label"', ""), data_layer("labels", transform="")]
    write_project(parts[0] + parts[1].replace(' top: "data"', ""))
    assert_same_weights(trained().net, together.net)


def test_a_label_out_of_range_names_its_record():
    images, _ = images_and_labels(12)
    write_datums("db", [raw_datum(image, 3 * (at == 9)) for at, image in enumerate(images)])
    write_project()
    message = 'db, record "00000009": its label is 3, but layer "loss" has 3 classes, 0 to 2.'
    assert refusal(trained).startswith(message)
    write_project(body=BODY.replace('top: "loss"', 'top: "loss" loss_param { ignore_label: 3 }'))
    assert trained().iter == 6


def test_a_nan_loss_stops_the_run_and_saves_nothing_more():
    images, _ = images_and_labels(16)
    values = images.astype(np.float32)
    values[13] = np.nan
    write_datums("db", map(float_datum, values))
    write_project(snapshot=2)
    Path("m").write_text("an earlier model")
    solver = make_solver(modelPath="m", shuffle=False)
    assert "the loss became NaN at iteration 4" in refusal(solver.solve)
    assert "became NaN or infinite" in refusal(solver.snapshot)
    assert Path("m").read_text() == "an earlier model"
    assert [path.name for path in Path().glob("*.solverstate")] == ["snap_iter_2.solverstate"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr_policy": '"stp"'}, 'lr_policy "stp" is unknown. Did you mean "step"?'),
        ({"lr_policy": None}, "it sets no lr_policy"),
        ({"lr_policy": '"step"', "gamma": 0.1}, "needs a stepsize above 0"),
        ({"iter_size": 0}, "iter_size is 0"),
        ({"type": '"SDG"'}, 'the solver type "SDG"'),
        ({"regularization_type": '"l3"'}, "not L1 or L2"),
        ({"net": None}, "names no net"),
        ({"train_net": '"net.prototxt"'}, "sets net and train_net"),
        ({"net": '"nett.prototxt"'}, 'the net "nett.prototxt" does not exist'),
    ],
)
def test_bad_solver(settings, message):
    write_project(**settings)
    assert refusal(make_solver).startswith("solver.prototxt")
    assert message in refusal(make_solver)


def test_nets_that_cannot_train():
    write_project(input_layer("data", 2, 3, 8, 8) + input_layer("label", 2))
    assert 'nothing gives its top "data"' in refusal(make_solver)
    write_project(body="")
    assert "has no loss" in refusal(make_solver)
    assert "Use CaffeOnSpark for several" in refusal(make_solver, clusterSize=2)


def test_an_unwritable_model_fails_before_the_first_step():
    write_project()
    solver = make_solver(modelPath="net.prototxt/m")
    assert "cannot write net.prototxt/m" in refusal(solver.solve)
    assert solver.iter == 0


def test_a_dropped_solver_lets_go_of_its_threads_and_its_database(loader_threads):
    write_project()
    trained()
    assert loader_threads() == 0
    lmdb.open("db").close()
