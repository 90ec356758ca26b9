import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sparkdl.data.streams.filesystems import FileAccess, Proxy, S3Access, split_uri
from tests.support import refusal

KEYS = {"access_key": "my-id", "secret_key": "my-secret", "session_token": "my-token"}


@pytest.fixture
def server(monkeypatch):
    """Answers every request for a file's size, and keeps the requests in `seen`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "host-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "host-secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.seen.append((self.path, self.headers))
            self.send_response(200)
            self.send_header("Content-Length", "5")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.seen = []
        made.url = f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        yield made
        made.shutdown()


def request_of(server, access, uri="s3a://bucket/file"):
    """Returns the path and the headers of a trainer's request."""
    filesystem, path = pickle.loads(pickle.dumps(access)).resolve(uri)
    assert filesystem.get_file_info(path).size == 5
    return server.seen[-1]


@pytest.mark.parametrize("scheme", ["s3", "s3a", "S3N"])
def test_the_given_keys_sign_the_requests(server, scheme):
    access = FileAccess(s3=S3Access(endpoint=server.url, region="ap-east-1", **KEYS))
    path, headers = request_of(server, access, f"{scheme}://bucket/a b%20#?")
    assert path == "/bucket/a%20b%2520%23%3F"
    assert "Credential=my-id/" in headers["Authorization"]
    assert "/ap-east-1/" in headers["Authorization"]
    assert headers["X-Amz-Security-Token"] == "my-token"


def test_the_default_is_the_hosts_own_credentials(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    _, headers = request_of(server, FileAccess())
    assert "Credential=host-id/" in headers["Authorization"]
    assert "/eu-north-1/" in headers["Authorization"]


def test_anonymous_requests_are_not_signed(server):
    _, headers = request_of(server, FileAccess(s3=S3Access(endpoint=server.url, anonymous=True)))
    assert "Authorization" not in headers


def test_requests_go_through_the_proxy(server, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    proxy = Proxy(scheme="http", host="127.0.0.1", port=server.server_port)
    path, _ = request_of(server, FileAccess(s3=S3Access(endpoint=server.url, proxy=proxy)))
    # Only a proxy is asked for a whole URL.
    assert path == f"{server.url}/bucket/file"


def test_no_secret_is_shown():
    proxy = Proxy(scheme="http", host="proxy", port=80, username="me", password="my-password")
    s3 = S3Access(proxy=proxy, external_id="my-external", **KEYS)
    assert "my-" not in repr(FileAccess(s3=s3, hdfs_settings=(("dfs.password", "my-own"),)))
    for uri in ("s3n://my-id:my-secret@bucket/x", "s3a://my-id:my-sec/ret@bucket/x"):
        assert "my-" not in refusal(FileAccess().resolve, uri)


def test_local_paths_become_absolute():
    Path("a b").write_bytes(b"hello")
    for uri in ("a b", "file:a b", Path("a b").absolute().as_uri()):
        filesystem, path = FileAccess().resolve(uri)
        assert path == os.path.abspath("a b")
        assert filesystem.open_input_file(path).read() == b"hello"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("hdfs:/a/b/", ("hdfs", "", "/a/b")),
        ("hdfs:///a", ("hdfs", "", "/a")),
        ("hdfs://node:8020/a", ("hdfs", "node:8020", "/a")),
        ("s3a://bucket", ("s3a", "bucket", "")),
    ],
)
def test_uris_are_split(uri, expected):
    assert split_uri(uri) == expected


def test_what_cannot_be_streamed_is_refused():
    for scheme in ("gs", "abfss", "viewfs", "https"):
        message = refusal(FileAccess().resolve, f"{scheme}://place/x")
        assert f"{scheme}: cannot be streamed" in message
        assert "as a DataFrame" in message
    assert "names no bucket" in refusal(FileAccess().resolve, "s3a:///x")
