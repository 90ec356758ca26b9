"""Only settings are translated here. Nothing is connected to."""

import pytest

from sparkdl.data.streams.filesystems import FileAccess, Proxy, S3Access
from sparkdl.spark.file_access import file_access_of
from sparkdl.spark.s3_settings import s3_access
from tests.support import refusal

S3A = "org.apache.hadoop.fs.s3a"
PROVIDER = "aws.credentials.provider"
KEYS = {"access.key": "my-id", "secret.key": "my-secret"}
WITH_KEYS = {"access_key": "my-id", "secret_key": "my-secret"}
ROLE = {PROVIDER: f"{S3A}.auth.AssumedRoleCredentialProvider", "assumed.role.arn": "arn:role"}


def translated(settings, scheme="s3a"):
    named = {name if name[:3] == "fs." else f"fs.s3a.{name}": v for name, v in settings.items()}
    return s3_access(named, scheme, "data")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        (KEYS, WITH_KEYS),
        (KEYS | {"session.token": "t"}, WITH_KEYS | {"session_token": "t"}),
        (KEYS | {"session.token": "t", PROVIDER: f"{S3A}.SimpleAWSCredentialsProvider"}, WITH_KEYS),
        (KEYS | {PROVIDER: f"{S3A}.AnonymousAWSCredentialsProvider"}, {"anonymous": True}),
        (KEYS | {PROVIDER: "com.amazonaws.auth.InstanceProfileCredentialsProvider"}, {}),
        (KEYS | {PROVIDER: f"\n {S3A}.SimpleAWSCredentialsProvider,\n my.Own"}, WITH_KEYS),
        (
            ROLE | {"assumed.role.session.name": "job", "assumed.role.external.id": "x"},
            {"role": "arn:role", "role_session": "job", "external_id": "x"},
        ),
        (
            KEYS | {"bucket.data.access.key": "own", "bucket.other.secret.key": "foreign"},
            WITH_KEYS | {"access_key": "own"},
        ),
        ({"endpoint": "store:9000"}, {"endpoint": "https://store:9000", "virtual_hosts": True}),
        (
            {"endpoint": "store", "connection.ssl.enabled": "false", "path.style.access": "true"},
            {"endpoint": "http://store"},
        ),
        ({"endpoint": "http://store", "bucket.data.endpoint": ""}, {}),
        ({"endpoint": "s3.amazonaws.com", "endpoint.region": "eu-west-1"}, {"region": "eu-west-1"}),
        (
            {"endpoint": "s3.us-gov-west-1.amazonaws.com", "path.style.access": "true"},
            {"endpoint": "https://s3.us-gov-west-1.amazonaws.com", "region": "us-gov-west-1"},
        ),
        (
            {"proxy.host": "p", "proxy.port": "8", "proxy.username": "u", "proxy.password": "a@b"},
            {"proxy": Proxy(scheme="http", host="p", port=8, username="u", password="a@b")},
        ),
        (
            {"proxy.host": "p", "proxy.port": "-1", "proxy.ssl.enabled": "true"},
            {"proxy": Proxy(scheme="https", host="p", port=443)},
        ),
        ({"encryption.algorithm": "SSE-KMS", "requester.pays.enabled": "false"}, {}),
    ],
)
def test_settings_are_translated(settings, expected):
    assert translated(settings) == S3Access(**expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({PROVIDER: "my.SimpleAWSCredentialsProvider"}, "my.SimpleAWSCredentialsProvider"),
        ({PROVIDER: f"{S3A}.TemporaryAWSCredentialsProvider"}, "not all set"),
        (ROLE, "only with the credentials of the host"),
        (ROLE | {"assumed.role.policy": "{}"}, "fs.s3a.assumed.role.policy"),
        (ROLE | {"assumed.role.arn": ""}, "assumed.role.arn is not set"),
        ({"bucket.data.encryption.algorithm": "CSE-KMS"}, "data.encryption.algorithm is CSE-KMS"),
        ({"server-side-encryption-algorithm": "SSE-C"}, "cannot decrypt"),
        ({"delegation.token.binding": "Session"}, "fs.s3a.delegation.token.binding"),
        ({"proxy.host": "p:8"}, "fs.s3a.proxy.host must be only"),
        ({"proxy.host": "u:my-password@p"}, "fs.s3a.proxy.host must be only"),
        ({"proxy.host": "p", "proxy.port": "80a"}, "not a port"),
        ({"requester.pays.enabled": "true"}, "fs.s3a.requester.pays.enabled"),
    ],
)
def test_what_cannot_be_translated_is_refused(settings, expected):
    message = refusal(translated, KEYS | settings)
    assert expected in message
    assert "as a DataFrame" in message
    assert "my-" not in message


def test_a_fallback_that_is_not_made_is_announced(caplog):
    chain = f"{S3A}.auth.IAMInstanceCredentialsProvider,{S3A}.SimpleAWSCredentialsProvider"
    assert translated(KEYS | {PROVIDER: chain}) == S3Access()
    assert "does not fall back to SimpleAWSCredentialsProvider" in caplog.text


def test_hidden_keys_are_announced_and_no_visible_part_of_them_is_used(caplog):
    settings = {f"fs.s3a.{name}": value for name, value in KEYS.items()}
    assert s3_access(settings, "s3a", "data", hides_keys=True) == S3Access()
    assert "use their own AWS credentials" in caplog.text


def test_s3_has_its_own_keys_unless_s3a_serves_it():
    settings = KEYS | {"fs.s3.awsAccessKeyId": "old", "fs.s3.awsSecretAccessKey": "older"}
    assert translated(settings, "s3") == S3Access(access_key="old", secret_key="older")
    assert translated(settings, "s3a") == S3Access(**WITH_KEYS)
    mapped = settings | {"fs.s3.impl": f"{S3A}.S3AFileSystem"}
    assert translated(mapped, "s3") == S3Access(**WITH_KEYS)
    assert "fs.s3.cse.enabled" in refusal(translated, {"fs.s3.cse.enabled": "true"}, "s3")


def test_a_sessions_settings_and_its_key_store_are_read(spark, tmp_path):
    store = f"localjceks://file{tmp_path}/keys.jceks"
    hadoop = spark._jvm.org.apache.hadoop
    conf = hadoop.conf.Configuration()
    conf.set("hadoop.security.credential.provider.path", store)
    provider = hadoop.security.alias.CredentialProviderFactory.getProviders(conf)[0]
    letters = spark.sparkContext._gateway.new_array(spark._jvm.char, 6)
    for place, letter in enumerate("stored"):
        letters[place] = letter
    provider.createCredentialEntry("fs.s3a.bucket.data.secret.key", letters)
    provider.flush()
    session = spark.newSession()
    session.conf.set("fs.s3a.bucket.data.access.key", "my-id")
    session.conf.set("fs.s3a.bucket.data.endpoint.region", "${dfs.nameservices}-1")
    session.conf.set("fs.s3a.security.credential.provider.path", store)
    session.conf.set("dfs.nameservices", "pair")
    s3 = file_access_of(session, "s3a://data/x").s3
    assert (s3.access_key, s3.secret_key, s3.region) == ("my-id", "stored", "pair-1")
    assert file_access_of(session, "s3a://other/x").s3.secret_key != "stored"
    hdfs = file_access_of(session, "hdfs://pair/x")
    assert dict(hdfs.hdfs_settings)["dfs.nameservices"] == "pair"
    assert hdfs.s3 == S3Access()
    assert file_access_of(session, "rows") == FileAccess()
    assert "cannot be streamed" in refusal(file_access_of, session, "viewfs://test/d")
