import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import sparkdl
from sparkdl import Config
from sparkdl.config import SETTINGS, given_settings
from tests.support import data_layer, refusal, write_project

DEFAULTS = {
    "isTraining": False,
    "isTest": False,
    "isFeature": False,
    "features": [],
    "label": "label",
    "modelPath": None,
    "outputPath": "output",
    "outputFormat": "json",
    "clusterSize": 1,
    "devices": 1,
    "connection": 0,
    "lmdb_partitions": 1,
    "isRddPersistent": False,
    "resize": False,
    "shuffle": None,
    "accelerator": "auto",
    "transform_thread_per_device": None,
}


def test_defaults():
    assert {name: getattr(Config(), name) for name in DEFAULTS} == DEFAULTS
    assert Config(None, []).label is None
    assert Config(clusterSize=3).lmdb_partitions == 3


def test_every_constructor_form_gives_the_same_settings():
    flags = (
        "-conf s --train -features a,b -clusterSize=2 -connection ethernet -noShuffle -persistent"
    )
    by_flag = {"-conf": "s", "train": "", "features": "a, b", "--clusterSize": "2"}
    by_flag |= {"connection": "ETHERNET", "noShuffle": "true", "persistent": None, "test": "false"}
    by_name = {
        "protoFile": Path("s"),
        "isTraining": True,
        "features": ["a", "b"],
        "isFeature": True,
    }
    by_name |= {"clusterSize": 2, "connection": 2, "shuffle": False, "isRddPersistent": True}
    forms = [Config(None, flags.split()), Config(None, by_flag), Config(**by_name), Config(by_name)]
    assert len({str(conf) for conf in forms}) == 1
    assert {"protoFile: s", "features: ['a', 'b']", "connection: 2", "shuffle: False"} <= set(
        str(forms[0]).splitlines()
    )


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("model", "modelPath"),
        ("weights", "snapshotModelFile"),
        ("snapshot", "snapshotStateFile"),
        ("output", "outputPath"),
        *((name, name) for name in ("label", "outputFormat", "imageRoot", "labelFile")),
    ],
)
def test_flag_sets_its_attribute(flag, name):
    assert getattr(Config(None, [f"-{flag}", "a=b c"]), name) == "a=b c"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-clustersize 2", 'Did you mean "-clusterSize"?'),
        ("-modelPath m", 'Did you mean "-model"?'),
        ("-feat a", "there is no flag -feat"),
        ("-model -train", "-model needs a value"),
        ("-devices 0", "devices must be a whole number, 1 or more, not '0'"),
        ("-devices -1", "devices must be a whole number"),
        ("-clusterSize 1.5", "clusterSize must be a whole number"),
        ("-connection wifi", "The choices are: none, infiniband"),
        ("-accelerator GPU", 'Did you mean "cuda"?'),
        ("-accelerator tpu", 'Did you mean "xla"?'),
        ("-accelerator cudda", 'Did you mean "cuda"?'),
        ("-features a, b", '"b" is neither a flag'),
        ("\u2013train", "typographic dash"),
        ("-vocabSize 9", "COCO caption tools"),
    ],
)
def test_bad_flag(flags, message):
    assert message in refusal(Config, None, flags.split())


def test_a_switch_may_be_given_a_value():
    conf = Config(None, ["-modelAvg", "True", "-overwrite", "false", "-noShuffle", "-resize=no"])
    assert (conf.modelAvg, conf.overwrite, conf.shuffle, conf.resize) == (True, False, False, False)


def test_mistyped_and_read_only_attributes():
    conf = Config()
    assert 'Did you mean "clusterSize"?' in refusal(setattr, conf, "clustersize", 2)
    assert 'Did you mean "modelPath"?' in refusal(Config, model="m")
    assert "read-only" in refusal(setattr, conf, "netParam", None)
    assert not hasattr(conf, "nonsense")


def test_the_last_of_test_and_features_wins(caplog):
    conf = Config(None, ["-test", "-features", "a"])
    assert (conf.isTest, conf.isFeature) == (False, True)
    conf.isTest = True
    assert (conf.isTest, conf.isFeature) == (True, False)
    assert caplog.text.count("exclude each other") == 2


def test_configs_share_no_state():
    first = Config()
    first.features.append("a")
    second = copy.copy(first)
    second.features.append("b")
    assert (first.features, second.features, Config().features) == (
        ["a", "label"],
        ["a", "b", "label"],
        [],
    )


def test_data_layer_ids():
    layers = [data_layer(extra=f"include {{ phase: {phase} }}") for phase in ("TEST", "TRAIN")]
    write_project("".join(layers))
    conf = Config(protoFile="solver.prototxt")
    assert (conf.train_data_layer_id, conf.test_data_layer_id) == (1, 0)


def test_a_changed_file_is_read_again_and_edits_take_effect():
    write_project()
    conf = Config(protoFile="solver.prototxt")
    held = conf.solverParameter
    write_project(max_iter=9)
    assert conf.solverParameter.max_iter == 9
    held.max_iter = 3
    conf.netParam.layer[1].convolution_param.num_output = 5
    solver = sparkdl.Solver(conf)
    held.max_iter = 4
    solver.solve()
    assert (solver.iter, len(solver.net.params["conv"][0])) == (3, 5)


def test_a_change_on_disk_and_in_memory_is_an_error():
    write_project()
    conf = Config(protoFile="solver.prototxt")
    conf.solverParameter.base_lr = 1
    write_project(max_iter=9)
    assert "edited in memory too" in refusal(getattr, conf, "solverParameter")
    conf.protoFile = conf.protoFile
    assert conf.solverParameter.max_iter == 9


def test_a_pickle_keeps_edits_and_a_copy_reads_afresh():
    write_project(max_iter=9)
    conf = Config(protoFile="solver.prototxt", devices=2)
    conf.solverParameter.max_iter = 3
    loaded = pickle.loads(pickle.dumps(conf))
    assert (loaded.devices, loaded.solverParameter.max_iter) == (2, 3)
    assert copy.copy(conf).solverParameter.max_iter == 9
    assert copy.deepcopy(conf).solverParameter.max_iter == 9


def test_a_pickle_of_the_first_release_keeps_its_settings():
    pickled = (
        b"\x80\x02csparkdl.config\nConfig\n)\x81}(X\x03\x00\x00\x00_scNX\x07\x00\x00\x00_values"
        b"}X\x07\x00\x00\x00devicesK\x02sub."
    )
    conf = pickle.loads(pickled)
    conf.protoFile = "s"
    assert given_settings(conf) == {"devices": 2, "protoFile": "s"}


def test_given_settings_are_those_that_the_user_has_set():
    conf = Config(devices=1, modelPath="m", label="y")
    str(conf)
    conf.modelPath = ""
    conf.label = None
    assert given_settings(conf) == {"devices": 1}


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [name for name in SETTINGS if f"`{name}`" not in page] == []
    assert [s.flag for s in SETTINGS.values() if s.flag and f"`-{s.flag}" not in page] == []


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import sparkdl", "torch pyspark"),
        ("from sparkdl.cli.main import main; main(['--help'])", "torch pyspark"),
        ("from sparkdl import Config, Net, Solver", "pyspark"),
        ("import sparkdl.spark.task", "torch"),
    ],
)
def test_imports_stay_light(code, unwanted):
    check = f"{code}; import sys; sys.exit(bool(sys.modules.keys() & {unwanted.split()}))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def test_features_show_the_label():
    conf = Config(["-features", "a,b", "-label", "y"])
    assert conf.features == ["a", "b", "y"]
    conf.features.append("c")
    conf.features += ["d"]
    conf.label = "z"
    assert conf.features == ["a", "b", "c", "d", "z"]
    conf.features = ["z", "a"]
    assert conf.features == ["z", "a"]
    conf.label = None
    assert conf.features == ["z", "a"]
