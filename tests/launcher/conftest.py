import pytest

from tests.gang.programs import wait_until
from tests.launcher.launching import launched_processes


@pytest.fixture(autouse=True)
def _nothing_is_left(tmp_path_factory, tmp_path, monkeypatch):
    """No process outlives a launch, and no folder."""
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(scratch))
    monkeypatch.setenv("PROBE", str(tmp_path))
    yield
    wait_until(lambda: not launched_processes(tmp_path) and not any(scratch.iterdir()))
