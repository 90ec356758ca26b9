"""Opens the files of a data set in one of the formats that can be streamed."""

from collections.abc import Sequence

from sparkdl.data.streams import parquet, tar_counts
from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.index import FileSet
from sparkdl.data.streams.listing import AccessOf, list_files
from sparkdl.data.streams.webdataset import TarFiles, is_tar_name, refuse_missing_tars
from sparkdl.errors import SparkdlError, format_names

PARQUET = "parquet"
WEBDATASET = "webdataset"


def own_access(uri: str) -> FileAccess:
    """Each process uses the credentials of its environment."""
    return FileAccess()


def open_files(paths: Sequence[str], format: str, access_of: AccessOf = own_access) -> FileSet:
    """Lists the files, and finds their columns. Each path is a file, a folder or a pattern."""
    name = format_names(paths, 2)
    if format == WEBDATASET:
        files = list_files(paths, access_of, is_tar_name, f"{tar_counts.KIND}s")
        refuse_missing_tars(paths, files)
        return TarFiles(name, files)
    files = list_files(paths, access_of, parquet.is_parquet_name, f"{parquet.KIND}s")
    for file in files:
        if is_tar_name(file.name):
            raise SparkdlError(
                f"{file.uri} is a tar, and no parquet file. If it holds the data, give Shards "
                f'format="{WEBDATASET}". Otherwise name the parquet files with a pattern.'
            )
    return parquet.ParquetFiles(name, files)
