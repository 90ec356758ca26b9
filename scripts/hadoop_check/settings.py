"""The settings of Hadoop and Spark, for a cluster that stays on the loopback."""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

from hadoop_check.downloads import SPARK_HOME, SPARK_JARS, s3a_jars

LOOPBACK = "127.0.0.1"
BUCKET = "check"
#: The S3 server is given these made-up keys when it starts.
ACCESS_KEY = "check-hadoop"
SECRET_KEY = "not-a-secret"
#: These JVMs run too briefly to gain from an optimizing compiler or a parallel collector.
JAVA_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]

_SERVICES = ["s3", "hdfs", "hdfs_web", "yarn", "yarn_web", "scheduler", "tracker", "admin"]
_ANY_PORT = f"{LOOPBACK}:0"
_LOGGING = """rootLogger.level = {level}
rootLogger.appenderRef.console.ref = console
appender.console.type = Console
appender.console.name = console
appender.console.target = SYSTEM_ERR
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d{{HH:mm:ss}} %p %c{{1}}: %m%n
"""


def free_ports() -> dict[str, int]:
    """Returns a port for each service whose address must be known before it starts."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in _SERVICES]
        ports = [each.getsockname()[1] for each in sockets]
    return dict(zip(_SERVICES, ports, strict=True))


def environment(folder: Path) -> dict[str, str]:
    """Returns the variables that lead to this cluster, and to no cluster or cloud of the user's."""
    foreign = ("AWS_", "MINIO_", "HADOOP_", "YARN_", "SPARK_", "PYSPARK_", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return {
        **kept,
        "AWS_EC2_METADATA_DISABLED": "true",
        "HADOOP_CONF_DIR": str(folder / "conf"),
        "SPARK_CONF_DIR": str(folder / "spark-conf"),
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_LOCAL_IP": LOOPBACK,
        "_JAVA_OPTIONS": " ".join(JAVA_OPTIONS),
    }


def write_settings(folder: Path, ports: Mapping[str, int], node_python: Path) -> None:
    conf = folder / "conf"
    conf.mkdir()
    _write_xml(conf / "core-site.xml", _core(folder, ports))
    _write_xml(conf / "hdfs-site.xml", _hdfs(folder, ports))
    _write_xml(conf / "yarn-site.xml", _yarn(ports, node_python))
    _write_xml(conf / "capacity-scheduler.xml", _queues())
    (folder / "log4j2.properties").write_text(_LOGGING.format(level="info"))
    spark_conf = folder / "spark-conf"
    spark_conf.mkdir()
    (spark_conf / "log4j2.properties").write_text(_LOGGING.format(level="warn"))
    lines = [f"{name} {value}\n" for name, value in _spark(folder).items()]
    (spark_conf / "spark-defaults.conf").write_text("".join(lines))


def _core(folder: Path, ports: Mapping[str, int]) -> dict[str, object]:
    return {
        "fs.defaultFS": f"hdfs://{LOOPBACK}:{ports['hdfs']}",
        "hadoop.tmp.dir": folder / "hadoop",
        **s3a_settings(f"http://{LOOPBACK}:{ports['s3']}"),
    }


def s3a_settings(endpoint: str) -> dict[str, str]:
    return {
        # With a provider, an endpoint and a region, S3A asks no metadata service for any of them.
        "fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "fs.s3a.access.key": ACCESS_KEY,
        "fs.s3a.secret.key": SECRET_KEY,
        "fs.s3a.endpoint": endpoint,
        "fs.s3a.endpoint.region": "us-east-1",
        "fs.s3a.path.style.access": "true",
        "fs.s3a.connection.ssl.enabled": "false",
    }


def _hdfs(folder: Path, ports: Mapping[str, int]) -> dict[str, object]:
    return {
        "dfs.replication": 1,
        "dfs.namenode.name.dir": (folder / "names").as_uri(),
        "dfs.namenode.http-address": f"{LOOPBACK}:{ports['hdfs_web']}",
        "dfs.datanode.data.dir": (folder / "blocks").as_uri(),
        "dfs.datanode.hostname": "localhost",
        "dfs.datanode.address": _ANY_PORT,
        "dfs.datanode.ipc.address": _ANY_PORT,
        "dfs.datanode.http.address": _ANY_PORT,
    }


def _yarn(ports: Mapping[str, int], node_python: Path) -> dict[str, object]:
    passed_on = (
        "JAVA_HOME,LANG,HADOOP_HOME,HADOOP_CONF_DIR,SPARK_LOCAL_IP,AWS_EC2_METADATA_DISABLED"
    )
    return {
        "yarn.resourcemanager.hostname": LOOPBACK,
        "yarn.resourcemanager.address": f"{LOOPBACK}:{ports['yarn']}",
        "yarn.resourcemanager.webapp.address": f"{LOOPBACK}:{ports['yarn_web']}",
        "yarn.resourcemanager.scheduler.address": f"{LOOPBACK}:{ports['scheduler']}",
        "yarn.resourcemanager.resource-tracker.address": f"{LOOPBACK}:{ports['tracker']}",
        "yarn.resourcemanager.admin.address": f"{LOOPBACK}:{ports['admin']}",
        "yarn.scheduler.minimum-allocation-mb": 256,
        "yarn.nodemanager.hostname": "localhost",
        "yarn.nodemanager.bind-host": LOOPBACK,
        "yarn.nodemanager.address": "localhost:0",
        "yarn.nodemanager.localizer.address": _ANY_PORT,
        "yarn.nodemanager.webapp.address": _ANY_PORT,
        # A node has room for a driver and an executor, but not for two executors.
        "yarn.nodemanager.resource.memory-mb": 4608,
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        "yarn.nodemanager.env-whitelist": f"{passed_on},_JAVA_OPTIONS",
        "yarn.nodemanager.force.path": f"{node_python.parent}:/usr/bin:/bin",
        # Each node manager is told its own folder, as a property of its JVM.
        "yarn.nodemanager.local-dirs": "${node.folder}/local",
        "yarn.nodemanager.log-dirs": "${node.folder}/logs",
    }


def _queues() -> dict[str, object]:
    return {
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.default.capacity": 100,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
    }


def _spark(folder: Path) -> dict[str, object]:
    s3_jars = f"{s3a_jars()}/*"
    return {
        # As on a cluster that has Spark installed on each node, no jar is uploaded.
        "spark.yarn.jars": f"local:{SPARK_JARS}/*",
        "spark.driver.extraClassPath": s3_jars,
        "spark.executor.extraClassPath": s3_jars,
        "spark.driver.memory": "768m",
        "spark.driver.memoryOverhead": "1280m",
        "spark.executor.memory": "768m",
        "spark.executor.memoryOverhead": "1792m",
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": (folder / "warehouse").as_uri(),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # On a busy machine, the driver may need more than the default to start.
        "spark.yarn.am.waitTime": "600s",
    }


def _write_xml(path: Path, values: Mapping[str, object]) -> None:
    root = ElementTree.Element("configuration")
    for name, value in values.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = name
        ElementTree.SubElement(entry, "value").text = str(value)
    ElementTree.ElementTree(root).write(path)
