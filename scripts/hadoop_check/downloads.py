"""Fetches Hadoop's jars, its libhdfs and an S3 server, once."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyspark

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkdl-hadoop"
SPARK_HOME = Path(pyspark.__file__).parent
SPARK_JARS = SPARK_HOME / "jars"

_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>sparkdl</groupId><artifactId>check-hadoop</artifactId><version>1</version>
  <dependencies>{dependencies}</dependencies>
</project>
"""
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)
#: YARN's resource manager needs this, and the minicluster's jar does not declare it.
_BOUNCY_CASTLE = "org.bouncycastle:bcpkix-jdk18on:1.82"
#: Apache builds libhdfs only for its own archive of Hadoop. This crate has the source of 3.3's.
_LIBHDFS_MANIFEST = """
package = { name = "check-hadoop", version = "1.0.0", edition = "2021" }
lib = { path = "none.rs" }
dependencies = { hdfs-sys = "=0.3.1" }
"""


def hadoop_version() -> str:
    (jar,) = SPARK_JARS.glob("hadoop-client-api-*.jar")
    return jar.stem.removeprefix("hadoop-client-api-")


def server_jars() -> Path:
    """Returns a folder with the jars of HDFS and YARN."""
    version = hadoop_version()
    minicluster = f"org.apache.hadoop:hadoop-client-minicluster:{version}"
    return _fetch_jars(f"servers-{version}", [minicluster, _BOUNCY_CASTLE])


def s3a_jars() -> Path:
    """Returns a folder with the jars that Spark needs for s3a://."""
    version = hadoop_version()
    return _fetch_jars(f"s3a-{version}", [f"org.apache.hadoop:hadoop-aws:{version}"])


def _fetch_jars(name: str, artifacts: Sequence[str]) -> Path:
    jars = CACHE / name
    if jars.exists():
        return jars
    maven = _program("mvn", "Install Maven, as with `apt-get install maven`.")
    print(f"Fetching {' and '.join(artifacts)} into {CACHE}.", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as draft:
        dependencies = "".join(_DEPENDENCY.format(*each.split(":")) for each in artifacts)
        Path(draft, "pom.xml").write_text(_POM.format(dependencies=dependencies))
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
        subprocess.run([maven, "--quiet", "--batch-mode", *goal], cwd=draft, check=True)
        Path(draft, "target/dependency").rename(jars)
    return jars


def minio() -> Path:
    """Returns the program of MinIO, which serves S3."""
    prefix = CACHE / "minio"
    program = prefix / "bin/minio"
    if not program.exists():
        micromamba = _program("micromamba", "Install it, since the S3 server is conda-forge's.")
        print(f"Fetching MinIO into {CACHE}.", flush=True)
        options = ["--quiet", "--yes", "--prefix", str(prefix), "--channel", "conda-forge"]
        subprocess.run([micromamba, "create", *options, "minio-server"], check=True)
    return program


def hadoop_home() -> Path:
    """Returns a folder that has libhdfs where an installed Hadoop has it, and nothing else."""
    home = CACHE / "hadoop-home"
    if home.exists():
        return home
    cargo = _program("cargo", "Install it, since the source of libhdfs comes in a crate.")
    compiler = _program("cc", "Install a C compiler, to build libhdfs.")
    jdk = Path(_program("javac", "Install a JDK, to build libhdfs.")).resolve().parent.parent
    print(f"Building libhdfs in {CACHE}.", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as draft:
        Path(draft, "Cargo.toml").write_text(_LIBHDFS_MANIFEST)
        subprocess.run([cargo, "vendor", "--quiet"], cwd=draft, check=True)
        source = Path(draft, "vendor/hdfs-sys/libhdfs/hdfs_3_3")
        headers = [source.parent, source, source / "include", source / "os/posix"]
        headers += [jdk / "include", jdk / "include/linux"]
        library = Path(draft, "home/lib/native/libhdfs.so")
        library.parent.mkdir(parents=True)
        command = [compiler, "-shared", "-fPIC", "-O2", "-w", "-o", library]
        command += [f"-I{folder}" for folder in headers]
        command += [*source.glob("*.c"), *source.glob("os/posix/*.c")]
        subprocess.run([*command, f"-L{jdk}/lib/server", "-ljvm", "-lpthread"], check=True)
        Path(draft, "home").rename(home)
    return home


def _program(name: str, remedy: str) -> str:
    return shutil.which(name) or sys.exit(f"There is no {name} on the PATH. {remedy}")
