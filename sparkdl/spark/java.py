"""Checks that there is a Java on which this version of Spark runs."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from sparkdl.errors import SparkdlError


class _Accepted(NamedTuple):
    #: The versions that Spark's documentation names.
    described: str
    oldest: int
    #: The first that is known to break it.
    too_new: int | None = None


def require_java(spark_version: tuple[int, ...]) -> None:
    accepted = _accepted_by(spark_version)
    needs = f"Spark {spark_version[0]}.{spark_version[1]} needs Java {accepted.described}"
    advice = (
        "Install it with `sudo apt-get install openjdk-17-jre-headless` (or 21, if Spark is 4.0 or "
        "newer), `brew install openjdk@17` or `conda install -c conda-forge openjdk=17`, and set "
        "JAVA_HOME if it is not the one on the PATH."
    )
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise SparkdlError(f"{needs}, and there is none {where}. {advice}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    # Java 8 calls itself 1.8.
    found = re.search(r'version "((?:1\.)?(\d+)[^"]*)"', banner)
    if found is None:
        return
    major = int(found[2])
    if major < accepted.oldest or (accepted.too_new and major >= accepted.too_new):
        raise SparkdlError(f"{needs}, not {found[1]}. {advice}")


def _accepted_by(spark_version: tuple[int, ...]) -> _Accepted:
    if spark_version < (4, 0):
        # It starts on Java 21, but its Arrow library cannot allocate memory there.
        return _Accepted("8, 11 or 17", oldest=8, too_new=21)
    if spark_version < (4, 2):
        # Java 25 has switched off calls that its Hadoop and Arrow libraries make.
        return _Accepted("17 or 21", oldest=17, too_new=25)
    return _Accepted("17 or newer", oldest=17)
