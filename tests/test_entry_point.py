"""What the image's entry point does with the arguments and variables of Spark on Kubernetes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

NODE = Path(__file__).parents[1] / "docker" / "node"


def run_node(*words, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, **variables}
    command = ["bash", NODE, *words]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_an_executor_gets_its_options_whole_and_in_order():
    java = Path("bin/java")
    java.parent.mkdir()
    java.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    java.chmod(0o755)
    options = [f"-Dnumber={place} with * and=signs" for place in range(12)]
    words = run_node(
        "executor",
        JAVA_HOME=os.getcwd(),
        SPARK_CONF_DIR="/conf",
        SPARK_CLASSPATH="/extra.jar",
        SPARK_EXECUTOR_MEMORY="900m",
        SPARK_APPLICATION_ID="app",
        SPARK_DRIVER_URL="spark://driver",
        SPARK_EXECUTOR_ID="7",
        SPARK_EXECUTOR_CORES="3",
        SPARK_RESOURCE_PROFILE_ID="1",
        SPARK_EXECUTOR_POD_NAME="pod",
        SPARK_EXECUTOR_POD_IP="127.0.1.7",
        **{f"SPARK_JAVA_OPT_{place}": option for place, option in enumerate(options)},
    )
    assert words[:15] == [*options, "-Xms900m", "-Xmx900m", "-cp"]
    classpath = words[15].split(":")
    assert classpath[0] == "/conf"
    assert classpath[classpath.index("/extra.jar") + 1].endswith("/pyspark/jars/*")
    assert words[16].endswith(".KubernetesExecutorBackend")
    assert dict(zip(words[17::2], words[18::2], strict=True)) == {
        "--app-id": "app",
        "--driver-url": "spark://driver",
        "--executor-id": "7",
        "--cores": "3",
        "--resourceProfileId": "1",
        "--podName": "pod",
        "--hostname": "127.0.1.7",
    }


@pytest.mark.spark
@pytest.mark.slow
def test_a_driver_runs_its_script_as_a_client_at_its_pods_address():
    Path("spark.properties").write_text("spark.master=local\nspark.submit.deployMode=cluster\n")
    Path("job.py").write_text(
        "import sys, pyspark\n"
        "pyspark.SparkContext._ensure_initialized()\n"
        "conf = pyspark.SparkConf()\n"
        "print(conf.get('spark.submit.deployMode'), conf.get('spark.driver.bindAddress'))\n"
        "print(sys.argv[1:])\n"
    )
    words = "--properties-file spark.properties --class org.apache.spark.deploy.PythonRunner job.py"
    shown = run_node("driver", *words.split(), "two words", SPARK_DRIVER_BIND_ADDRESS="127.0.1.7")
    assert shown[-2:] == ["client 127.0.1.7", "['two words']"]
