"""The file systems that rows can be streamed from, and the settings that reach them."""

import os
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache

from pyarrow import fs

from sparkdl.data.streams.libhdfs import connect_hdfs
from sparkdl.errors import SparkdlError, first_line
from sparkdl.storage.paths import local_path

S3_SCHEMES = ("s3", "s3a", "s3n")
#: The AWS SDK gives up after 1 s and 3 s, which a busy host exceeds.
_CONNECT_TIMEOUT_S = 10
_READ_TIMEOUT_S = 60


@dataclass(frozen=True, kw_only=True)
class Proxy:
    """Its fields are pyarrow's proxy_options. An error about a URL would show the password."""

    scheme: str
    host: str
    port: int
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class S3Access:
    """With no keys, no role and not `anonymous`, each process uses its own credentials."""

    #: A URL with its scheme. None stands for AWS_ENDPOINT_URL, or else for Amazon's own S3.
    endpoint: str | None = None
    region: str | None = None
    #: Whether the bucket is part of the endpoint's host name, and not of the path.
    virtual_hosts: bool = False
    anonymous: bool = False
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    role: str | None = None
    role_session: str | None = None
    external_id: str | None = field(default=None, repr=False)
    proxy: Proxy | None = None


@dataclass(frozen=True, kw_only=True)
class FileAccess:
    """How a process reaches files. It travels to the trainers in a pickle.

    It says nothing about what the files hold, and its keys may change between two runs of one fit.
    So it belongs in no fingerprint and in nothing that is saved.
    """

    s3: S3Access = S3Access()
    #: Pairs of a name and a value, which take precedence over this host's files of settings.
    hdfs_settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def resolve(self, uri: str) -> tuple[fs.FileSystem, str]:
        """Returns the file system of `uri`, and the path in it. Repeated calls are cheap."""
        if (local := local_path(uri)) is not None:
            return fs.LocalFileSystem(), os.path.abspath(local)
        scheme, authority, path = split_uri(uri)
        if scheme == "hdfs":
            return connect_hdfs(authority, self.hdfs_settings), path or "/"
        # The choice of a region depends on it, so it is not left to pyarrow.
        endpoint = self.s3.endpoint or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        access = replace(self.s3, endpoint=endpoint)
        return _s3_file_system(access, authority, os.getpid()), authority + path


def split_uri(uri: str) -> tuple[str, str, str]:
    """Returns the scheme, the authority and the path of a remote URI that can be streamed.

    As in Hadoop, the path is taken literally: %, ? and # are characters of a name.
    """
    scheme, _, rest = uri.partition(":")
    scheme = scheme.lower()
    authority = ""
    if rest.startswith("//"):
        authority, slash, path = rest[2:].partition("/")
        rest = slash + path
    if scheme not in (*S3_SCHEMES, "hdfs"):
        raise SparkdlError(
            f"files on {scheme}: cannot be streamed. Only a local path, s3a:, s3: or hdfs: can. "
            "Have Spark read them as a DataFrame instead, or copy them to one of those."
        )
    # The URI is not quoted, since it may hold a secret key. That may have a slash in it.
    if "@" in authority or (scheme in S3_SCHEMES and ":" in authority):
        raise SparkdlError(
            f"this {scheme}: URI has a login or a port where only a name belongs. Give keys and "
            "endpoints in Spark's Hadoop settings, such as fs.s3a.access.key and fs.s3a.endpoint."
        )
    if scheme in S3_SCHEMES and not authority:
        raise SparkdlError(f"{uri} names no bucket. Write {scheme}://BUCKET/PATH.")
    return scheme, authority, rest.rstrip("/")


@lru_cache(maxsize=16)
def _s3_file_system(access: S3Access, bucket: str, process: int) -> fs.FileSystem:
    """`process` keeps a forked child from using the connections of its parent."""
    scheme, _, endpoint = (access.endpoint or "").rpartition("://")
    return fs.S3FileSystem(
        access_key=access.access_key,
        secret_key=access.secret_key,
        session_token=access.session_token,
        anonymous=access.anonymous,
        role_arn=access.role,
        session_name=access.role_session,
        external_id=access.external_id,
        region=access.region or _region_of(bucket, access.endpoint),
        scheme=scheme or None,
        endpoint_override=endpoint or None,
        force_virtual_addressing=access.virtual_hosts,
        proxy_options=asdict(access.proxy) if access.proxy else None,
        connect_timeout=_CONNECT_TIMEOUT_S,
        request_timeout=_READ_TIMEOUT_S,
    )


def _variable(*names: str) -> str | None:
    """Returns the value of the first that is set."""
    return next(filter(None, map(os.environ.get, names)), None)


def _region_of(bucket: str, endpoint: str | None) -> str:
    """Amazon answers only in a bucket's own region. Other servers mostly accept any."""
    configured = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if endpoint:
        return configured or "us-east-1"
    try:
        return str(fs.resolve_s3_region(bucket))
    except OSError as error:
        if configured:
            return configured
        raise SparkdlError(
            f'cannot find the region of the bucket "{bucket}" on Amazon S3: {first_line(error)}. '
            "Check its name. Set fs.s3a.endpoint.region, or fs.s3a.endpoint for another server. "
            "With no Spark, set AWS_REGION or AWS_ENDPOINT_URL."
        ) from None
