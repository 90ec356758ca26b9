import pytest

from sparkdl.spark.java import require_java
from tests.support import refusal


@pytest.fixture
def install_java(tmp_path, monkeypatch):
    def install(version):
        java = tmp_path / "bin" / "java"
        java.parent.mkdir(exist_ok=True)
        java.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\" 2025-04-15' >&2\n")
        java.chmod(0o755)
        monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    return install


@pytest.mark.parametrize(
    ("spark_version", "accepted", "refused", "needs"),
    [
        ((3, 5), ["1.8.0_472", "11.0.29", "17.0.15"], ["1.7.0_80", "21.0.9"], "8, 11 or 17"),
        ((4, 0), ["17.0.15", "21"], ["1.8.0_472", "11.0.29", "25.0.1"], "17 or 21"),
        ((4, 3), ["17.0.15", "21", "25.0.1"], ["1.8.0_472", "11.0.29"], "17 or newer"),
    ],
)
def test_each_spark_accepts_its_own_java(install_java, spark_version, accepted, refused, needs):
    for version in accepted:
        install_java(version)
        require_java(spark_version)
    for version in refused:
        install_java(version)
        assert f"needs Java {needs}, not {version}." in refusal(require_java, spark_version)
