import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from sparkdl.models.caffe.formats import models
from tests.parity.solver_cases import RECURRENT, rule
from tests.support import (
    BODY,
    assert_same_weights,
    data_layer,
    make_solver,
    write_lmdb,
    write_project,
)

WRITER = """layer { name: "out" type: "HDF5Output" bottom: "ip" bottom: "label"
  hdf5_output_param { file_name: "out/rows.h5" } include { phase: TRAIN } }"""


def test_weights_are_loaded_in_turn_unless_the_flag_is_given():
    nets = []
    for name, body in (("a", BODY), ("b", BODY.replace('name: "conv"', 'name: "other"'))):
        write_project(body=body, random_seed=ord(name))
        (solver := make_solver(modelPath=name)).solve()
        nets.append(solver.net)
    write_project(weights='"a,b"')
    net = make_solver().net
    assert torch.equal(net.params["conv"][0], nets[0].params["conv"][0])
    assert torch.equal(net.params["ip"][0], nets[1].params["ip"][0])
    assert_same_weights(make_solver(snapshotModelFile="a").net, nets[0])


def test_debug_info_reports_at_the_display_interval(capsys):
    write_project(debug_info="true", display=2)
    solver = make_solver()
    start = solver.net.params["ip"][0].abs().mean().item()
    solver.step(3)
    shown = capsys.readouterr().err
    weights = re.findall(r"\[Forward\] Layer ip, param blob 0 data: (.*)", shown)
    assert len(weights) == 2
    assert float(weights[0]) == pytest.approx(start, rel=1e-4)
    for line in ("Layer relu, bottom blob conv diff", "Layer conv, param blob 1 diff", "All net"):
        assert shown.count(f"[Backward] {line}") == 2
    write_project()
    (quiet := make_solver()).step(3)
    assert_same_weights(quiet.net, solver.net)


def test_average_loss_is_over_the_last_iterations():
    losses = []
    for count in (1, 3):
        write_project(display=1, average_loss=count)
        (solver := make_solver()).step(5)
        losses.append([row["loss"] for row in solver.history])
    assert losses[1][-1] == pytest.approx(np.mean(losses[0][-3:]))


def test_several_test_nets_each_have_their_state():
    extra = 'layer { name: "t" type: "Reduction" bottom: "label" top: "t" include { stage: "b" } }'
    states = '[{ stage: "a" }, { stage: "b" }]'
    write_project(body=BODY + extra, test_iter=[1, 2], test_interval=4, test_state=states)
    (solver := make_solver()).step()
    names = {"accuracy", "loss", "#1/accuracy", "#1/loss", "#1/t"}
    assert set(solver.history[0]["validation"]) == names


def test_what_outgrows_protobuf_is_written_as_hdf5(monkeypatch, capsys):
    write_project(**rule("Adam"))
    solver = make_solver(modelPath="m.caffemodel")
    size = 4 * sum(each.numel() for each in solver.net.parameters())
    # The model fits, but not Adam's two buffers.
    monkeypatch.setattr(models, "MAX_BINARY_BYTES", size)
    solver.solve()
    assert "so it is written as HDF5" in capsys.readouterr().err
    assert not h5py.is_hdf5("m.caffemodel")
    assert make_solver(snapshotStateFile="snap_iter_8.solverstate.h5").iter == 8
    monkeypatch.setattr(models, "MAX_BINARY_BYTES", size - 1)
    make_solver(modelPath="m.caffemodel").solve()
    assert h5py.is_hdf5("m.caffemodel")
    assert_same_weights("m.caffemodel", solver.net)


def test_a_net_that_carries_state_reads_in_stored_order():
    write_project(body=RECURRENT)
    automatic, ordered, shuffled = (make_solver(shuffle=each) for each in (None, False, True))
    for solver in (automatic, ordered, shuffled):
        solver.step(2)
    assert_same_weights(automatic.net, ordered.net)
    assert not torch.equal(automatic.net.params["ip"][0], shuffled.net.params["ip"][0])


def test_hdf5_output_gets_every_batch():
    _, labels = write_lmdb("db")
    write_project(data_layer(), BODY + WRITER)
    for _ in range(2):
        make_solver(shuffle=False).step(3)
    with h5py.File("out/rows.h5") as file:
        assert file["data"].shape == (12, 3, 1, 1)
        assert file["label"][:].ravel().tolist() == labels[:12].tolist()
    assert [path.name for path in Path("out").iterdir()] == ["rows.h5"]


def test_a_field_that_the_policy_does_not_read_is_pointed_out(capsys):
    write_project(lr_policy='"multistep"', stepsize=5, gamma=0.1)
    make_solver()
    assert 'stepsize has no effect under lr_policy "multistep"' in capsys.readouterr().err
