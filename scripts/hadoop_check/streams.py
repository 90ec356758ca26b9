"""The step that fits a stage on Shards, and the files that are streamed."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hadoop_check.packing import ROOT
from hadoop_check.site import HDFS, S3, Site
from hadoop_check.submitting import require
from sparkdl.cli import convert
from sparkdl.data.images.decoding import encode_image

SAMPLE = ROOT / "sparkdl/cli/demo_files/fashion_mnist.npz"


def fit_on_shards(site: Site) -> None:
    """Cluster mode. A classifier streams parquet and convert's tar files, from HDFS and S3."""
    arguments = []
    for root in (HDFS, S3):
        parquet = [sorted_parquet(site, root, split) for split in ("train", "test")]
        tars = [_converted(site, path) for path in parquet]
        arguments += ["parquet", *parquet, "webdataset", *tars]
    options = ["--num-executors", 2, "--conf", "spark.yarn.maxAppAttempts=1"]
    script = Path(__file__).with_name("streams_job.py")
    with site.submit("cluster", [*options, script, *arguments]) as job:
        results = re.findall(r"Checked .*", job.finish())
        require(len(results) == 4, f"the job has checked only {results}.")
    print("\n".join(f"  {result}" for result in results), flush=True)


def sorted_parquet(site: Site, root: str, split: str) -> str:
    """Uploads the sample of Fashion-MNIST, with a file for each class, and returns its folder."""
    folder = Path(tempfile.mkdtemp(dir=site.servers.folder))
    sample = np.load(SAMPLE)
    images = sample[f"{split}_images"].reshape(-1, 28, 28, 1)
    labels = sample[f"{split}_labels"]
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        files = [encode_image(image, "png") for image in images[rows]]
        table = pa.table({"id": rows, "data": files, "label": labels[rows].astype(np.int32)})
        pq.write_table(table, folder / f"{label}.parquet")
    return site.upload_once(folder, f"{root}/{split}_parquet")


def _converted(site: Site, source: str) -> str:
    target = site.new_folder(*source.rsplit("/", 1))
    flags = ["-output", target, "-outputFormat", "webdataset", "-shardSize", "1m", "-gray"]
    convert._convert(site.session, convert.Flags(flags), source)
    return target
