import errno
import signal
from pathlib import Path

import pytest

from sparkdl.errors import DiskFull, SettingError, SparkdlError, UnknownSettingError
from sparkdl.gang.failures import PeerError, RetryableError, as_error, error_report, exit_report
from sparkdl.storage.files import Storage


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RetryableError("a fault"), RetryableError),
        (OSError(errno.EIO, "a fault"), RetryableError),
        (caused(SparkdlError("cannot read"), OSError(errno.EIO, "a fault")), RetryableError),
        (caused(SparkdlError("a"), caused(SparkdlError("b"), PeerError("closed"))), PeerError),
        (caused(ValueError("the user's own"), OSError(errno.EIO, "a fault")), SparkdlError),
        (caused(DiskFull("no room"), OSError(errno.ENOSPC, "no room")), DiskFull),
        (UnknownSettingError("no such setting"), SettingError),
        (OSError(errno.ENOENT, "Input/output error"), SparkdlError),
        (RuntimeError("uncorrectable ECC error"), SparkdlError),
        (type("PeerError", (Exception,), {})("a namesake"), SparkdlError),
        (SystemExit(1), SparkdlError),
    ],
)
def test_an_errors_type_decides_and_not_its_words(error, kind):
    assert type(as_error(error_report(error, 0), 1)) is kind


def test_a_signal_with_no_name_is_reported_by_its_number():
    number = max(signal.Signals) + 1
    assert exit_report(-number, 0).cause == f"its process was killed by signal {number}."


def test_a_disks_fault_stays_retryable_when_storage_rewords_it(monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    Path("data").touch()
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", fail)
        patch.setattr(Path, "open", fail)
        with pytest.raises(SparkdlError, match="cannot read") as caught:
            Storage().read("data")
    assert type(as_error(error_report(caught.value, 0), 1)) is RetryableError
