"""HTML that a notebook shows and that can be saved, and the escaping of users' text."""

import html
import os
import re
from collections.abc import Iterable, Sequence

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import Storage

STYLE = """
.sparkdl { font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; }
.sparkdl table { border-collapse: collapse; }
.sparkdl th, .sparkdl td { padding: 4px 10px; border-bottom: 1px solid #dde1e8; text-align: left; }
.sparkdl td { overflow-wrap: break-word; max-width: 32em; }
.sparkdl img { height: 84px; max-width: 160px; object-fit: contain; vertical-align: middle; }
.sparkdl td svg { display: block; }
"""


class Markup(str):
    """Text that is HTML already."""


def escape(value: object) -> str:
    """Control characters are shown as their codes, since XML allows none."""
    if isinstance(value, Markup):
        return value
    return html.escape(
        re.sub(
            r"[\x00-\x08\x0b-\x1f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(value)
        )
    )


def shortened(text: str, most: int) -> str:
    """The middle goes, since paths and numbered names differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head, body = line("th", header) if header else "", "".join(line("td", row) for row in rows)
    return Markup(f"<table>{head}{body}</table>")


def document(title: str, body: str, style: str = "") -> bytes:
    """It loads nothing from elsewhere, and runs no script."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<style>{STYLE}{style}</style><body class="sparkdl">{body}</body></html>'
    ).encode()


class Picture:
    """A notebook shows it. Elsewhere, `save` it and open the file."""

    def __init__(self, title: str, markup: str) -> None:
        self._title, self._markup = title, markup

    def save(self, path: str | os.PathLike[str]) -> None:
        """As HTML or, for a drawing and a path that ends in .svg, as SVG."""
        target = os.fspath(path)
        endings = (
            (".html", ".htm", ".svg") if self._markup.startswith("<svg") else (".html", ".htm")
        )
        if not target.lower().endswith(endings):
            raise SparkdlError(f"end {target} in {' or '.join(endings)}, to save {self._title}.")
        as_svg = target.lower().endswith(".svg")
        Storage().publish(
            target, self._markup.encode() if as_svg else document(self._title, self._markup)
        )

    def _repr_html_(self) -> str:
        return (
            f'<style>{STYLE}</style><div class="sparkdl" style="overflow-x: '
            f'auto">{self._markup}</div>'
        )

    def __repr__(self) -> str:
        return f"<{self._title}: a notebook shows it, and .save(path) writes it>"
