"""The step that runs Spark ML's stages."""

from pathlib import Path

from hadoop_check.site import HDFS, S3, Site
from hadoop_check.submitting import require


def fit_save_and_load(site: Site) -> None:
    """Cluster mode, on HDFS and S3. A pipeline goes on from a checkpoint, is saved and loaded."""
    folders = [site.new_folder(root, "ml") for root in (HDFS, S3)]
    options = ["--num-executors", 2, "--conf", "spark.yarn.maxAppAttempts=1"]
    with site.submit("cluster", [*options, Path(__file__).with_name("ml_job.py"), *folders]) as job:
        output = job.finish()
        for folder in folders:
            require(f"Checked {folder}" in output, f"the job has not checked {folder}.")
            names = sorted(site.storage.names(folder))
            require(names == ["checkpoints", "pipeline", "rows", "stage"], f"{folder} has {names}.")
