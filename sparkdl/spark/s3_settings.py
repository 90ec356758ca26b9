"""Translates Hadoop's settings for S3 into those of pyarrow's client, or refuses them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sparkdl.data.streams.filesystems import Proxy, S3Access
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once

#: The settings below fs.s3a. that may be kept in a key store.
SECRET_SETTINGS = ("access.key", "secret.key", "session.token", "proxy.username", "proxy.password")

_PROVIDERS = "aws.credentials.provider"
_ROLE_PROVIDERS = "assumed.role.credentials.provider"
_TEMPORARY = "TemporaryAWSCredentialsProvider"
_SIMPLE = "SimpleAWSCredentialsProvider"
_VARIABLES = "EnvironmentVariableCredentialsProvider"
_DEFAULT_PROVIDERS = {
    _PROVIDERS: f"{_TEMPORARY},{_SIMPLE},{_VARIABLES}",
    _ROLE_PROVIDERS: f"{_SIMPLE},{_VARIABLES}",
}
_KNOWN_PACKAGES = ("org.apache.hadoop.fs.s3a.", "com.amazonaws.", "software.amazon.awssdk.")
#: These take the credentials of the host or the process, as pyarrow does when it is given none.
_HOST_PROVIDERS = {
    _VARIABLES,
    "ContainerCredentialsProvider",
    "DefaultAWSCredentialsProviderChain",
    "DefaultCredentialsProvider",
    "EC2ContainerCredentialsProviderWrapper",
    "IAMInstanceCredentialsProvider",
    "InstanceProfileCredentialsProvider",
    "ProfileCredentialsProvider",
    "WebIdentityTokenCredentialsProvider",
    "WebIdentityTokenFileCredentialsProvider",
}
#: Each of these changes who reads, or what is read, in a way that pyarrow's client lacks.
_UNSUPPORTED = (
    "accesspoint.arn",
    "access.grants.enabled",
    "custom.signers",
    "delegation.token.binding",
    "endpoint.fips",
    "proxy.domain",
    "requester.pays.enabled",
    "s3.client.factory.impl",
    "signing-algorithm",
)
_UNSUPPORTED_FOR_ROLES = ("assumed.role.policy", "assumed.role.sts.endpoint")
_ENCRYPTION = ("encryption.algorithm", "server-side-encryption-algorithm")
#: With any other, the reader needs the key.
_SERVER_DECRYPTS = ("AES256", "SSE-S3", "SSE-KMS", "DSSE-KMS")
#: What EMRFS calls its own provider, and its encryption on the client.
_UNSUPPORTED_IN_EMRFS = ("fs.s3.customAWSCredentialsProvider", "fs.s3.cse.enabled")
_AMAZON_REGION = re.compile(
    r"\bs3[.-](?:dualstack\.)?([a-z]{2}(?:-[a-z]+)+-\d+)\.(vpce\.)?amazonaws"
)


def s3_access(
    settings: Mapping[str, str], scheme: str, bucket: str, hides_keys: bool = False
) -> S3Access:
    """`settings` are Hadoop's, by their full names. A Connect server `hides_keys` among them."""
    own = _BucketSettings(settings, bucket, hides_keys)
    _refuse_unsupported(own)
    access = _credentials(own, _PROVIDERS)
    if scheme != "s3a" and "S3A" not in settings.get(f"fs.{scheme}.impl", ""):
        access = _older_keys(own, settings, scheme) or access
    endpoint = _endpoint(own)
    named_region = _AMAZON_REGION.search(endpoint or "")
    return replace(
        access,
        endpoint=endpoint,
        region=own.get("endpoint.region") or (named_region[1] if named_region else None),
        virtual_hosts=endpoint is not None and not own.is_on("path.style.access"),
        proxy=_proxy(own),
    )


class _BucketSettings:
    """The settings below fs.s3a., among which those of one bucket take precedence."""

    def __init__(self, settings: Mapping[str, str], bucket: str, hides_keys: bool) -> None:
        self._settings = settings
        self.bucket = bucket
        self.hides_keys = hides_keys

    def full_name(self, name: str) -> str:
        own = f"fs.s3a.bucket.{self.bucket}.{name}"
        return own if own in self._settings else f"fs.s3a.{name}"

    def get(self, name: str) -> str | None:
        return self._settings.get(self.full_name(name), "").strip() or None

    def is_on(self, name: str, default: str = "false") -> bool:
        return (self.get(name) or default).lower() != "false"

    def refusal(self, reason: str) -> SparkdlError:
        return SparkdlError(
            f'cannot stream from the bucket "{self.bucket}": {reason}. Have Spark read the files '
            f"as a DataFrame, or give this bucket other settings, as fs.s3a.bucket.{self.bucket}.*."
        )


def _refuse_unsupported(own: _BucketSettings) -> None:
    for name in filter(own.is_on, _UNSUPPORTED):
        raise own.refusal(f"trainers read with pyarrow, which lacks {own.full_name(name)}")
    for name in filter(own.get, _ENCRYPTION):
        if own.get(name) not in _SERVER_DECRYPTS:
            raise own.refusal(
                f"{own.full_name(name)} is {own.get(name)}, which pyarrow cannot decrypt"
            )


def _credentials(own: _BucketSettings, setting: str) -> S3Access:
    """As in Hadoop, the first provider of the list that has credentials gives them."""
    providers = (own.get(setting) or _DEFAULT_PROVIDERS[setting]).replace(",", " ").split()
    names = [_short_name(provider) for provider in providers]
    keys = S3Access(access_key=own.get("access.key"), secret_key=own.get("secret.key"))
    has_keys = keys.access_key and keys.secret_key
    for place, name in enumerate(names):
        if name in (_TEMPORARY, _SIMPLE) and own.hides_keys:
            warn_once(
                "a Spark Connect server keeps its S3 keys to itself. To stream from the bucket "
                f'"{own.bucket}", this client and each executor use their own AWS credentials, '
                "such as AWS_ACCESS_KEY_ID or the machine's role."
            )
            return S3Access()
        if name == _TEMPORARY:
            if has_keys and own.get("session.token"):
                return replace(keys, session_token=own.get("session.token"))
        elif name == _SIMPLE:
            if has_keys:
                return keys
        elif name in ("AnonymousAWSCredentialsProvider", "AnonymousCredentialsProvider"):
            return S3Access(anonymous=True)
        elif name == "AssumedRoleCredentialProvider" and setting == _PROVIDERS:
            return _assumed_role(own)
        elif name in _HOST_PROVIDERS:
            if unused := [each for each in names[place:] if each not in _HOST_PROVIDERS]:
                warn_once(
                    f'streaming from the bucket "{own.bucket}" uses the AWS credentials of each '
                    f"host. It does not fall back to {unused[0]}, as {own.full_name(setting)} does."
                )
            return S3Access()
        else:
            raise own.refusal(f"{own.full_name(setting)} names {name}, which only Java can run")
    raise own.refusal(
        f"{own.full_name(setting)} asks for fs.s3a.access.key and fs.s3a.secret.key (and, if they "
        "are temporary, fs.s3a.session.token), which are not all set"
    )


def _short_name(provider: str) -> str:
    """A class of the user's own keeps its package, so that it is not taken for Hadoop's."""
    return provider.rpartition(".")[2] if provider.startswith(_KNOWN_PACKAGES) else provider


def _assumed_role(own: _BucketSettings) -> S3Access:
    role = own.get("assumed.role.arn")
    if role is None:
        raise own.refusal("a role is to be assumed, but fs.s3a.assumed.role.arn is not set")
    for name in filter(own.get, _UNSUPPORTED_FOR_ROLES):
        raise own.refusal(f"trainers read with pyarrow, which lacks {own.full_name(name)}")
    if _credentials(own, _ROLE_PROVIDERS) != S3Access():
        raise own.refusal(
            f"pyarrow can assume the role {role} only with the credentials of the host, and not "
            "with fs.s3a.access.key"
        )
    return S3Access(
        role=role,
        role_session=own.get("assumed.role.session.name"),
        external_id=own.get("assumed.role.external.id"),
    )


def _older_keys(own: _BucketSettings, settings: Mapping[str, str], scheme: str) -> S3Access | None:
    """Returns the keys of the clients that serve s3: and s3n: where S3A does not, as on EMR."""
    for name in _UNSUPPORTED_IN_EMRFS:
        if settings.get(name, "").strip().lower() not in ("", "false"):
            raise own.refusal(f"trainers read with pyarrow, which lacks {name}")
    access_key = settings.get(f"fs.{scheme}.awsAccessKeyId")
    secret_key = settings.get(f"fs.{scheme}.awsSecretAccessKey")
    if not (access_key and secret_key):
        return None
    # Spark copies AWS_ACCESS_KEY_ID to the settings of every scheme, but the token only to S3A's.
    token = own.get("session.token") if access_key == own.get("access.key") else None
    return S3Access(access_key=access_key, secret_key=secret_key, session_token=token)


def _endpoint(own: _BucketSettings) -> str | None:
    endpoint = (own.get("endpoint") or "").rstrip("/")
    # Spark 3.5 sets this name by itself. It stands for whichever region has the bucket.
    if endpoint.rpartition("://")[2] in ("", "s3.amazonaws.com"):
        return None
    if "://" in endpoint:
        return endpoint
    scheme = "https" if own.is_on("connection.ssl.enabled", default="true") else "http"
    return f"{scheme}://{endpoint}"


def _proxy(own: _BucketSettings) -> Proxy | None:
    host = own.get("proxy.host")
    if host is None:
        return None
    # The value is not quoted, since a URL may hold a password.
    if not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:]+\]", host):
        raise own.refusal(
            f"{own.full_name('proxy.host')} must be only a host's name. The port and the login "
            "have settings of their own"
        )
    scheme = "https" if own.is_on("proxy.ssl.enabled") else "http"
    port = own.get("proxy.port") or ""
    # To Hadoop, a negative port is one that is not set.
    if re.fullmatch(r"(-\d+)?", port):
        port = {"https": "443", "http": "80"}[scheme]
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise own.refusal(f"{own.full_name('proxy.port')} is {port}, which is not a port")
    return Proxy(
        scheme=scheme,
        host=host,
        port=int(port),
        username=own.get("proxy.username") or "",
        password=own.get("proxy.password") or "",
    )
