"""Lets trainers reach files by themselves, with the settings that Spark would use for them."""

from collections.abc import Iterable
from typing import Any

from sparkdl.data.streams.filesystems import FileAccess, split_uri
from sparkdl.logs import warn_once
from sparkdl.spark.failures import explained
from sparkdl.spark.s3_settings import SECRET_SETTINGS, s3_access
from sparkdl.spark.session import is_connect, session_of
from sparkdl.storage.paths import local_path

#: These say where the name nodes are, and how a client talks to them and to the data nodes.
_HDFS_PREFIXES = ("fs.defaultFS", "dfs.", "ipc.client.", "hadoop.rpc.")
_KEY_STORES = "hadoop.security.credential.provider.path"
_REDACTED = "*********(redacted)"


def file_access_of(session: Any, uri: str) -> FileAccess:
    """`session` may also be a SparkContext. The result serves the bucket or cluster of `uri`."""
    if local_path(uri) is not None:
        return FileAccess()
    scheme, authority, _ = split_uri(uri)
    with explained(f"give its settings for {uri}"):
        hadoop = _ConnectSettings(session) if is_connect(session) else _ClassicSettings(session)
        if scheme == "hdfs":
            return FileAccess(hdfs_settings=tuple(sorted(hadoop.chosen(_HDFS_PREFIXES).items())))
        settings = hadoop.chosen(["fs.s3"])
        settings.update(hadoop.stored_secrets(authority))
    return FileAccess(s3=s3_access(settings, scheme, authority, hides_keys=is_connect(session)))


class _ClassicSettings:
    """What `spark.read` would use: Hadoop's files, spark.hadoop.*, and the session's settings."""

    def __init__(self, session: Any) -> None:
        spark: Any = session_of(session)
        self._conf = spark._jsparkSession.sessionState().newHadoopConf()

    def chosen(self, prefixes: Iterable[str]) -> dict[str, str]:
        """Returns the settings with these prefixes, without Hadoop's own defaults."""
        found = {}
        for prefix in prefixes:
            for rest, value in self._conf.getPropsWithPrefix(prefix).items():
                sources = self._conf.getPropertySources(prefix + rest) or [""]
                if not sources[0].endswith("-default.xml"):
                    found[prefix + rest] = value
        return found

    def stored_secrets(self, bucket: str) -> dict[str, str]:
        """Returns the keys that Hadoop's credential providers hold, such as a jceks file."""
        prefixes = (f"fs.s3a.bucket.{bucket}.", "fs.s3a.")
        own, shared = (self._conf.get(f"{p}security.credential.provider.path") for p in prefixes)
        stores = list(filter(None, [own or shared, self._conf.get(_KEY_STORES)]))
        if not stores:
            return {}
        self._conf.set(_KEY_STORES, ",".join(stores))
        names = [prefix + name for prefix in prefixes for name in SECRET_SETTINGS]
        secrets = {name: self._conf.getPassword(name) for name in names}
        return {name: "".join(letters) for name, letters in secrets.items() if letters}


class _ConnectSettings:
    """A client sees the server's spark.hadoop.* and the session's settings, but no secrets."""

    def __init__(self, session: Any) -> None:
        values = {name: value for name, value in session.conf.getAll.items() if value != _REDACTED}
        prefix = "spark.hadoop."
        self._values = {
            name.removeprefix(prefix): value
            for name, value in values.items()
            if name.startswith(prefix)
        }
        self._values.update(values)
        warn_once(
            "over Spark Connect, streaming takes Hadoop's settings from spark.hadoop.* and from "
            "spark.conf. It does not see the server's core-site.xml."
        )

    def chosen(self, prefixes: Iterable[str]) -> dict[str, str]:
        starts = tuple(prefixes)
        return {name: value for name, value in self._values.items() if name.startswith(starts)}

    def stored_secrets(self, bucket: str) -> dict[str, str]:
        return {}
