"""The steps that run CaffeOnSpark's command line for LeNet."""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import architectures
import numpy as np

from hadoop_check.packing import ROOT
from hadoop_check.site import HDFS, S3, Site
from hadoop_check.streams import SAMPLE, sorted_parquet
from hadoop_check.submitting import Application, require
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.models.caffe.formats.models import read_model

_SOLVER = """net: "lenet_memory_train_test.prototxt"
base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "inv" gamma: 0.0001 power: 0.75
max_iter: 300 display: 50 test_interval: 150 test_iter: 2 random_seed: 1
snapshot: 100 snapshot_prefix: "lenet" solver_mode: CPU
"""
_DATA_LAYER = """layer {{
  name: "data" type: "MemoryData" top: "data" top: "label" include {{ phase: {phase} }}
  source_class: "com.yahoo.ml.caffe.{reader}"
  memory_data_param {{ source: "{source}" batch_size: 32 channels: 1 height: 28 width: 28 }}
  transform_param {{ scale: 0.00390625 }}
}}
"""
_SCORES = """layer {{
  name: "accuracy" type: "Accuracy" bottom: "{top}" bottom: "label" top: "accuracy"
  include {{ phase: TEST }}
}}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "{top}" bottom: "label" top: "loss" }}
"""
_FIRST_SNAPSHOT = r"Saved the snapshot \S+_iter_100\.solverstate"
_RESTART = r"Restarting from iteration [12]00"
_STREAM = ("-stream", "-cacheSize", "1m")
_TWO_EXECUTORS = ("--num-executors", 2)
_DYNAMIC = ("enabled=true", "minExecutors=0", "maxExecutors=2", "executorIdleTimeout=30s")
#: On the servers, the checksum of the weights that the unbroken run has ended with.
_REFERENCE = f"{HDFS}/unbroken.sha256"


def client_mode(site: Site) -> None:
    """Client mode, on HDFS. The other steps must end with this run's weights."""
    folder = site.new_folder(HDFS, "client")
    with _lenet(site, "client", HDFS, folder) as job:
        job.finish()
        nodes = {log.parents[2].name for log in job.container_logs()[1:]}
        require(len(nodes) == 2, f"the executors ran only on {nodes}.")
        _check_outputs(site, folder)
    site.storage.publish(_REFERENCE, _checksum(site, folder))


def cluster_mode(site: Site) -> None:
    """Cluster mode, on S3, in place of an older model and older features."""
    folder = site.new_folder(S3, "cluster")
    site.storage.publish(f"{folder}/lenet.model", b"older")
    site.storage.publish(f"{folder}/features/part-older.json", b'{"SampleID": "older"}')
    with _lenet(site, "cluster", S3, folder, flags=["-overwrite"]) as job:
        job.finish()
        _check_outputs(site, folder)
    _check_bits(site, folder)


def killed_executor(site: Site) -> None:
    """Client mode, on S3. An executor's container is killed after the first snapshot."""
    folder = site.new_folder(S3, "killed-executor")
    with _lenet(site, "client", S3, folder) as job:
        job.wait_for_output(_FIRST_SNAPSHOT)
        job.kill_container(job.container_logs()[-1].name)
        output = job.finish()
        require(re.search(_RESTART, output), "the job has not restarted.")
        _check_outputs(site, folder)
    _check_bits(site, folder)


def killed_driver(site: Site) -> None:
    """Cluster mode, on HDFS. The driver's container is killed, and YARN's second try goes on."""
    folder = site.new_folder(HDFS, "killed-driver")
    with _lenet(site, "cluster", HDFS, folder, flags=["-snapshot", "latest"]) as job:
        job.wait_for_output(_FIRST_SNAPSHOT)
        job.kill_container(job.container_logs()[0].name)
        output = job.finish()
        resumed = re.search(r"Resuming from \S+_iter_[12]00\.solverstate", output)
        require(resumed, "the second attempt has not gone on from a snapshot.")
        _check_outputs(site, folder)
    _check_bits(site, folder)


def dynamic_allocation(site: Site) -> None:
    """Cluster mode, on HDFS. It starts with no executor, and gives all of them back."""
    folder = site.new_folder(HDFS, "dynamic")
    options = ["--conf", "spark.yarn.maxAppAttempts=1"]
    for setting in _DYNAMIC:
        options += ["--conf", f"spark.dynamicAllocation.{setting}"]
    script = Path(__file__).with_name("dynamic_job.py")
    with _lenet(site, "cluster", HDFS, folder, options, ["-clusterSize", 2], script) as job:
        job.finish()
        _check_outputs(site, folder)
    _check_bits(site, folder)


def local_output(site: Site) -> None:
    """Cluster mode, with outputs that would be deleted with the container. YARN must say FAILED."""
    options = ["--num-executors", 1, "--conf", "spark.yarn.maxAppAttempts=1"]
    with _lenet(site, "cluster", HDFS, "out", options) as job:
        output = job.finish(succeeds=False)
        require(re.search("Error: .* would be lost", output), "the job does not say why it failed.")


def streamed(site: Site) -> None:
    """With -stream from HDFS, and then from S3 while an executor's container is killed."""
    unbroken = site.new_folder(HDFS, "streamed")
    with _lenet(site, "client", HDFS, unbroken, flags=_STREAM) as job:
        require("streamed:" in job.finish(), "the job does not say that it streams.")
        _check_outputs(site, unbroken)
    restarted = site.new_folder(S3, "streamed")
    with _lenet(site, "cluster", S3, restarted, flags=_STREAM) as job:
        job.wait_for_output(_FIRST_SNAPSHOT)
        job.kill_container(job.container_logs()[-1].name)
        require(re.search(_RESTART, job.finish()), "the job has not restarted.")
        _check_outputs(site, restarted)
    is_same = _checksum(site, restarted) == _checksum(site, unbroken)
    require(is_same, "the weights differ from those of the unbroken run.")
    print("  The weights have the bits of the unbroken run.", flush=True)


def _lenet(
    site: Site,
    mode: str,
    root: str,
    folder: str,
    options: Sequence[object] = _TWO_EXECUTORS,
    flags: Sequence[object] = (),
    script: Path = ROOT / "sparkdl_main.py",
) -> AbstractContextManager[Application]:
    """Submits the job. Its sources lie under `root`, and its outputs go into `folder`."""
    files = ",".join(map(str, _write_inputs(site, root, as_parquet="-stream" in flags)))
    line = (
        "-train -features accuracy,loss -label label -conf lenet_memory_solver.prototxt -devices 1 "
        f"-connection ethernet -model {folder}/lenet.model -output {folder}/features"
    )
    # On a busy machine, a node takes minutes to unpack the environment.
    line += " -timeout 900"
    return site.submit(mode, [*options, "--files", files, script, *line.split(), *flags])


def _write_inputs(site: Site, root: str, as_parquet: bool) -> list[Path]:
    """Uploads the two sources, and returns the solver and the net, which are local files."""
    folder = Path(tempfile.mkdtemp(dir=site.servers.folder))
    sample = np.load(SAMPLE)
    net = 'name: "LeNet"\n'
    for split in ("train", "test"):
        if as_parquet:
            source = sorted_parquet(site, root, split)
        else:
            records = image_records(sample[f"{split}_images"], sample[f"{split}_labels"])
            write_database(str(folder / split), records)
            source = site.upload_once(folder / split, f"{root}/{split}_lmdb")
        reader = "ImageDataFrame" if as_parquet else "LMDB"
        net += _DATA_LAYER.format(phase=split.upper(), source=source, reader=reader)
    body, top = architectures.as_prototxt(architectures.lenet(), "data")
    texts = {
        folder / "lenet_memory_solver.prototxt": _SOLVER,
        folder / "lenet_memory_train_test.prototxt": net + body + _SCORES.format(top=top),
    }
    for path, text in texts.items():
        path.write_text(text)
    return list(texts)


def _check_outputs(site: Site, folder: str) -> None:
    expected = {"lenet.model", "features"}
    for iteration in (100, 200, 300):
        expected |= {f"lenet_iter_{iteration}.{kind}" for kind in ("caffemodel", "solverstate")}
    names = set(site.storage.names(folder))
    require(names == expected, f"{folder} has {sorted(names)}.")
    rows = site.session.read.json(f"{folder}/features").collect()
    records = len(np.load(SAMPLE)["test_labels"])
    has_each_once = len(rows) == len({row.SampleID for row in rows}) == records
    require(has_each_once, f"there are {len(rows)} rows of features for {records} records.")
    accuracy = np.mean([row.accuracy[0] for row in rows])
    require(accuracy > 0.6, f"the accuracy is only {accuracy:.3f}.")
    print(f"  The features of {records} records give an accuracy of {accuracy:.3f}.", flush=True)


def _checksum(site: Site, folder: str) -> bytes:
    """It covers only the weights, since the model's file also names the sources."""
    digest = hashlib.sha256()
    for blobs in read_model(site.storage, f"{folder}/lenet.model").layers.values():
        for values in blobs.values():
            digest.update(values.tobytes())
    return digest.hexdigest().encode()


def _check_bits(site: Site, folder: str) -> None:
    if not site.storage.exists(_REFERENCE):
        client_mode(site)
    is_same = _checksum(site, folder) == site.storage.read(_REFERENCE)
    require(is_same, "the weights differ from those of the unbroken run.")
    print("  The weights have the bits of the unbroken run.", flush=True)
