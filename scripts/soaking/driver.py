"""A driver: `python -m soaking.driver MASTER`. It runs a job for each JSON line of its input."""

import json
import re
import sys
import traceback
from functools import wraps
from pathlib import Path

from pyspark.sql import SparkSession

from soaking import jobs, phases

SPARK_SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
    "spark.cores.max": "2",
    "spark.executor.memory": "600m",
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
    "spark.sql.shuffle.partitions": "2",
    "spark.python.daemon.module": "soaking.daemon",
}
_FINAL_FILE = re.compile(rf"final\.caffemodel|iter(_|ation-){jobs.ITERATIONS}\b")


def report_writing(event: str, arguments: tuple) -> None:
    """An audit hook. It reports each file of a job's that is about to be renamed or deleted."""
    if event not in ("os.rename", "os.remove"):
        return
    path = str(arguments[1] if event == "os.rename" else arguments[0])
    # The hidden files are drafts, and probes of whether a folder can be written.
    if "/outputs/" in path and "/.sparkdl-" not in path:
        phases.report(phases.END if _FINAL_FILE.search(path) else phases.SAVING)


def report_queries(frame_class: type) -> None:
    """Each query is reported after sparkdl has planned it, and before Spark runs it."""

    def reporting(action):
        @wraps(action)
        def call(*arguments, **options):
            phases.report(phases.PREPARING)
            return action(*arguments, **options)

        return call

    for name in ("collect", "toArrow"):
        setattr(frame_class, name, reporting(getattr(frame_class, name)))


def run(session: SparkSession, job: dict) -> str:
    output = Path(job["output"])
    if job["kind"] == "task":
        return jobs.run_task(session, output, job["settings"])
    return jobs.run_caffe(session, output, job["settings"], job["snapshot_format"])


def main(master: str) -> None:
    jobs.write_project(Path())
    session = SparkSession.builder.master(master).config(map=SPARK_SETTINGS).getOrCreate()
    report_queries(type(session.range(0)))
    sys.addaudithook(report_writing)
    for line in sys.stdin:
        try:
            digest = run(session, json.loads(line))
            stored = session.sparkContext._jsc.getPersistentRDDs().size()
        except Exception:
            phases.report(phases.FAILED, error=traceback.format_exc())
            return
        phases.report(phases.FINISHED, digest=digest, stored=stored)
    session.stop()


if __name__ == "__main__":
    main(sys.argv[1])
