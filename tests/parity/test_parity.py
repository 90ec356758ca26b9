from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.formats.data_layers import DATA_LAYER_TYPES
from sparkdl.models.caffe.formats.states import parse_state
from sparkdl.models.caffe.layers.base import FORK_TYPES, LAYER_TYPES
from tests.parity import layers, recordings
from tests.parity.layer_cases import LAYER_CASES
from tests.parity.solver_cases import SOLVER_CASES
from tests.parity.solvers import HALF, WHOLE, train_with_caffe
from tests.support import assert_same_weights, make_solver, on_each_device


@on_each_device
@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_agrees_with_caffe(name, device):
    with Accelerator.of(torch.device(device)).settings():
        layers.compare(LAYER_CASES[name], recordings.load("layers", name), device)


def test_every_layer_type_has_a_case():
    text = "".join(case.prototxt() for case in LAYER_CASES.values())
    lacking = {kind for kind in LAYER_TYPES if f'type: "{kind}"' not in text}
    # test_definitions.py has those that Caffe 1.0 lacks, and the one with no top.
    assert lacking - FORK_TYPES == {*DATA_LAYER_TYPES, "Clip", "Swish", "HDF5Output", "Torch"}


def unpack(name):
    """Writes the case's files, with Caffe's own in the folder `caffe`."""
    run, recorded = SOLVER_CASES[name], recordings.load("solvers", name)
    run.write()
    Path("caffe").mkdir()
    for file, content in recordings.group(recorded, "file").items():
        Path("caffe", file).write_bytes(content.tobytes())
    return run, recorded


@on_each_device
@pytest.mark.parametrize("name", SOLVER_CASES)
def test_training_agrees_with_caffe(name, device):
    run, recorded = unpack(name)
    solver = make_solver(
        snapshotModelFile="caffe/start.caffemodel", shuffle=False, accelerator=device
    )
    solver.solve()

    model, state = (
        f"snap_iter_{WHOLE}.{kind}{run.suffix}" for kind in ("caffemodel", "solverstate")
    )
    assert_same_weights(model, f"caffe/{model}", 2e-5)
    ours, theirs = (
        parse_state(Path(path).read_bytes(), path) for path in (state, f"caffe/{state}")
    )
    assert (ours.iteration, ours.current_step) == (theirs.iteration, theirs.current_step)
    for our_history, their_history in zip(ours.history, theirs.history, strict=True):
        np.testing.assert_allclose(our_history, their_history, rtol=1e-3, atol=2e-5)
    validations = [row["validation"] for row in solver.history if row["validation"]]
    scores = [value for each in validations for values in each.values() for value in values]
    np.testing.assert_allclose(scores, recorded["validation"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name, run in SOLVER_CASES.items() if run.resumes])
def test_resuming_caffes_snapshot_ends_where_caffe_did(name):
    run, _ = unpack(name)
    state = f"caffe/snap_iter_{HALF}.solverstate{run.suffix}"
    solver = make_solver(snapshotStateFile=state, shuffle=False)
    assert solver.iter == HALF
    solver.step(WHOLE - HALF)
    assert_same_weights(solver.net, f"caffe/snap_iter_{WHOLE}.caffemodel{run.suffix}", 2e-5)


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_real_caffe_resumes_our_snapshot_as_it_does_its_own(caffe, name):
    run, _ = unpack(name)
    state, model = (
        f"snap_iter_{HALF}.solverstate{run.suffix}",
        f"snap_iter_{WHOLE}.caffemodel{run.suffix}",
    )
    make_solver(snapshotModelFile="caffe/start.caffemodel", shuffle=False).step(HALF)
    train_with_caffe(caffe, "-snapshot", state)
    from_ours = Path(model).read_bytes()
    for path in Path("caffe").iterdir():
        path.replace(path.name)
    train_with_caffe(caffe, "-snapshot", state)
    assert_same_weights(from_ours, model, 2e-5)
