"""The step that tries sparkdl's storage on the real file systems, with no application."""

from collections.abc import Callable
from pathlib import Path
from unittest import mock

from hadoop_check.site import HDFS, S3, Site
from hadoop_check.submitting import CheckFailed, require
from sparkdl.spark import storage as hadoop
from sparkdl.spark.outputs import OutputFolder
from sparkdl.storage.drafts import clear_drafts
from sparkdl.storage.moving import INCOMPLETE

_FORMATS = ("json", "parquet", "orc", "csv")


def storage(site: Site) -> None:
    """Files and folders are replaced on HDFS and S3, also by a writer that fails half-way."""
    for root in (HDFS, S3):
        folder = site.new_folder(root, "storage")
        _replace_file(site, f"{folder}/file")
        _copy_folder(site, f"{folder}/source")
        _replace_table(site, f"{folder}/table")
        names = sorted(site.storage.names(folder))
        require(names == ["file", "source", "table"], f"{folder} has {names}.")
    for format in _FORMATS:
        _cut_move_short(site, site.new_folder(S3, f"cut-{format}"), format)


def _replace_file(site: Site, path: str) -> None:
    large = bytes(range(256)) * 40_000
    site.storage.check_writable(path)
    site.storage.publish(path, b"old")

    def write_a_part(stream, data):
        stream.write(bytearray(data[:1000]))
        raise KeyboardInterrupt

    with mock.patch.object(hadoop, "_write_in_chunks", write_a_part):
        _require_failure(lambda: site.storage.publish(path, large), KeyboardInterrupt)
    require(site.storage.read(path) == b"old", f"a failed write has changed {path}.")
    # Setting the old file aside would leave a moment without one, and on S3 it would be a copy.
    with mock.patch.object(site.storage, "rename", side_effect=CheckFailed(f"{path} is moved.")):
        site.storage.publish(path, large)
    require(site.storage.read(path) == large, f"{path} has not been replaced.")


def _copy_folder(site: Site, folder: str) -> None:
    site.storage.publish(f"{folder}/a/b", b"one")
    first = site.storage.local_copy(folder)
    require(site.storage.local_copy(folder) == first, f"{folder} is copied at each use.")
    site.storage.publish(f"{folder}/a/b", b"two")
    copied = Path(site.storage.local_copy(folder), "a/b").read_bytes()
    require(copied == b"two", f"the copy of {folder} is stale.")


def _replace_table(site: Site, path: str) -> None:
    output = OutputFolder(site.session, path, overwrite=True)
    site.storage.publish(path, b"a file")
    output.write(site.session.range(10), "parquet")
    with output.drafting() as draft:
        site.session.range(4).selectExpr("id", "id % 2 as odd").write.partitionBy("odd").save(draft)
    count = site.session.read.parquet(path).count()
    require(count == 4, f"{path} has {count} rows.")


def _cut_move_short(site: Site, path: str, format: str) -> None:
    """Spark must not read the half that has arrived, and the next job must bring the rest."""
    output = OutputFolder(site.session, path, overwrite=True)
    site.storage.publish(f"{path}/part-old", b"old")
    rename = site.storage.rename

    def rename_only_the_first(self, source, target):
        if "/part-00000" not in source:
            raise KeyboardInterrupt
        rename(source, target)

    def read():
        return site.session.read.format(format).schema("id long").load(path).collect()

    with mock.patch.object(hadoop.HadoopStorage, "rename", rename_only_the_first):
        frame = site.session.range(10, numPartitions=2)
        _require_failure(lambda: output.write(frame, format), KeyboardInterrupt)
    require(len(site.storage.names(path)) == 2, f"{path} should have one part and the record.")
    error = _require_failure(read, Exception)
    require(INCOMPLETE in str(error), f"Spark's error does not name the record: {error}")
    clear_drafts(site.storage, path)
    require(sorted(row.id for row in read()) == list(range(10)), f"{path} has lost rows.")


def _require_failure(action: Callable[[], object], kind: type[BaseException]) -> BaseException:
    try:
        action()
    except kind as error:
        return error
    raise CheckFailed("an action that should have failed has succeeded.")
