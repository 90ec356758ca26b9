"""`sparkdl demo`: a whole job on a sample of Fashion-MNIST, whose files stay as a template."""

import io
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from sparkdl.cli.job import run_job
from sparkdl.cli.options import read_options
from sparkdl.config import Config, given_settings
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.spark.startup import command_session
from sparkdl.storage.drafts import drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display, local_path

_CREDIT = "FASHION-MNIST.txt"
_MAIN = '''\
"""The script for spark-submit. It takes the same flags as the sparkdl command."""

from sparkdl.cli.main import run

if __name__ == "__main__":
    run()
'''
_COMMON = "-conf solver.prototxt -clusterSize 2 -model out/fashion.caffemodel"
_TRAIN = "-train"
_TEST = "-test -output out/test.txt"
_EXTRACT = "-features hidden,scores -label label -output out/features -outputFormat parquet"


def run_demo(args: Sequence[str]) -> None:
    options = read_options(args, [Config.outputPath])
    given = Config(None, options.rest)
    folder = given.outputPath if "outputPath" in given_settings(given) else "sparkdl-demo"
    if local_path(folder) is None:
        raise SparkdlError(f"the demo's -output must be a local folder, not {folder}.")
    folder = absolute(folder)
    working_directory = os.getcwd()
    _write_files(Path(folder))
    log.info("The demo's files are in %s. Starting Spark.", display(folder))
    with command_session(options.master, 2, options.verbose) as session:
        os.chdir(folder)
        try:
            for flags in (f"{_TRAIN} {_TEST}", f"{_EXTRACT} -overwrite"):
                run_job(session, Config(session, f"{_COMMON} {flags}".split()))
        finally:
            os.chdir(working_directory)
    print(
        "\nTo use your own data, edit net.prototxt. To train and extract again:\n\n"
        f"  cd {shlex.quote(display(folder))} && {_spark_submit()} --master 'local[2]' "
        f"sparkdl_main.py {_COMMON} {_TRAIN} {_EXTRACT} -overwrite"
    )


def _write_files(folder: Path) -> None:
    """Writes only the files that are missing, so that the user's edits are kept."""
    storage = Storage()
    shipped = files("sparkdl.cli") / "demo_files"
    names = (_CREDIT, "solver.prototxt", "net.prototxt")
    template = {name: (shipped / name).read_bytes() for name in names}
    template["sparkdl_main.py"] = _MAIN.encode()
    if not (folder / _CREDIT).exists():
        for name in (*names, "train_lmdb", "test_lmdb", "out"):
            if (folder / name).exists():
                raise SparkdlError(
                    f"{display(str(folder))} is not a demo's folder, and has its own {name}. "
                    "Give the demo another with -output."
                )
    for name, data in template.items():
        if not (folder / name).exists():
            storage.publish(str(folder / name), data)
    sample = np.load(io.BytesIO((shipped / "fashion_mnist.npz").read_bytes()))
    for split in ("train", "test"):
        target = str(folder / f"{split}_lmdb")
        if not os.path.exists(target):
            records = image_records(sample[f"{split}_images"], sample[f"{split}_labels"])
            with drafting(storage, target) as draft:
                write_database(draft, records)


def _spark_submit() -> str:
    """Returns a command that runs spark-submit with this Python, whatever is on the PATH."""
    python = shutil.which("python3")
    home = os.path.dirname(sys.executable)
    if python and os.path.dirname(python) == home:
        return "spark-submit"
    return f'PATH={shlex.quote(home)}:"$PATH" spark-submit'
