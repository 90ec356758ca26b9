"""CSV that a spreadsheet shows as it was meant."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@\t\r'].*|[\s$(]*[.,]?\d([\d\s.,:/%)-]|e\+?|[ap]m|{_MONTH})*|{_MONTH}[\s./-]*\d[\d\s.,/-]*|true|false",
    re.IGNORECASE | re.DOTALL,
)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Text that would not stay text gets an apostrophe in front."""
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    text = buffer.getvalue()
    # Excel needs the mark to read UTF-8, but some programs take it for part of the first title.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.7g}"
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value
