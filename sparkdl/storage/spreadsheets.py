"""Writes CSV files whose text a spreadsheet does not run as a formula or convert."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMULA = r"\s*[=+\-@\t\r'].*"
_NUMBER_OR_DATE = rf"[\s$(]*[.,]?\d([\d\s.,:/%)-]|e\+?|[ap]m|{_MONTH})*"
_DATE_FROM_MONTH = rf"{_MONTH}[\s./-]*\d[\d\s.,/-]*"
#: What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    f"{_FORMULA}|{_NUMBER_OR_DATE}|{_DATE_FROM_MONTH}|true|false", re.IGNORECASE | re.DOTALL
)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Returns the file. Text that a spreadsheet would change gets an apostrophe in front."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    text = buffer.getvalue()
    # Excel needs a byte-order mark to read UTF-8. Other programs take the mark for a part of the
    # first heading, so plain ASCII goes without it.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, str) and _NOT_TEXT.fullmatch(value):
        return f"'{value}"
    return value
