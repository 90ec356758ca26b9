"""Draws boxes or a mask over an image, as SVG with a caption."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import format_count
from sparkdl.report.pages import Markup, escape, shortened
from sparkdl.report.thumbnails import data_url

#: The longer side of a drawing, in the page's pixels.
_SIDE = 320
_MAX_BOXES = 20
_MAX_LEGEND = 8
_MAX_NAME = 24
#: Hues that are this share of the circle apart stay distinct for the most classes.
_GOLDEN_RATIO = 0.618034


class Box(NamedTuple):
    #: The left, top, right and bottom, as shares of the image's size.
    corners: Sequence[float]
    #: The number of its class, which gives it its colour.
    label: int
    name: str
    score: float | None


@dataclass(frozen=True)
class Boxes:
    boxes: Sequence[Box]
    #: The image's height and width, if they are known.
    size: tuple[int, int] | None


@dataclass(frozen=True)
class Mask:
    #: A class number for each pixel. The largest value of the array's type stands for none.
    labels: Array
    #: The names of the classes to list, with the most important first.
    names: Mapping[int, str]


def draw(overlay: Boxes | Mask, image: Array | None) -> Markup:
    """`image` is grey or BGR bytes, as height x width x channels. Without it, a blank is used."""
    own_size = overlay.size if isinstance(overlay, Boxes) else overlay.labels.shape
    size = own_size or (image.shape[:2] if image is not None else (1, 1))
    height, width = (max(1, round(each * _SIDE / max(size))) for each in size)
    if image is None:
        parts = ['<rect width="100%" height="100%" fill="#eef0f4"/>']
    else:
        parts = [_picture(image, opacity=1)]
    if isinstance(overlay, Boxes):
        shown = sorted(overlay.boxes, key=lambda box: -(box.score or 0))[:_MAX_BOXES]
        # The best are drawn last, and so on top.
        parts += [_box(box, height, width) for box in reversed(shown)]
        caption = _count_boxes(overlay.boxes)
    else:
        colours = _coloured(overlay.labels, height, width)
        parts.append(_picture(colours, opacity=1 if image is None else 0.55))
        caption = _legend(overlay.names)
    if image is None:
        caption += " (no image found)"
    drawing = f'<svg width="{width}" height="{height}" font-size="11">{"".join(parts)}</svg>'
    return Markup(drawing + caption)


def _picture(pixels: Array, opacity: float) -> str:
    return (
        f'<image width="100%" height="100%" preserveAspectRatio="none" opacity="{opacity}" '
        f'href="{data_url(pixels, 2 * _SIDE)}"/>'
    )


def _box(box: Box, height: int, width: int) -> str:
    left, top, right, bottom = np.clip(box.corners, 0, 1) * (width, height, width, height)
    colour = _css_colour(box.label)
    words = [] if not box.name else [shortened(box.name, _MAX_NAME)]
    if box.score is not None:
        words.append(f"{box.score:.2f}")
    return (
        f'<rect x="{left:.1f}" y="{top:.1f}" width="{max(0, right - left):.1f}" '
        f'height="{max(0, bottom - top):.1f}" fill="none" stroke="{colour}" stroke-width="2"/>'
        f'<text x="{left + 3:.1f}" y="{min(top + 12, height - 2):.1f}" fill="#fff" stroke="#000" '
        f'stroke-width="2.5" paint-order="stroke">{escape(" ".join(words))}</text>'
    )


def _count_boxes(boxes: Sequence[Box]) -> str:
    count = "1 box" if len(boxes) == 1 else f"{len(boxes):,} boxes"
    if len(boxes) <= _MAX_BOXES:
        return count
    which = "first" if boxes[0].score is None else "best"
    return f"the {which} {_MAX_BOXES} of {count}"


def _coloured(labels: Array, height: int, width: int) -> Array:
    """Returns BGR pixels of this height and width."""
    rows, columns = (
        ((np.arange(shown) + 0.5) * whole / shown).astype(int)
        for shown, whole in zip((height, width), labels.shape, strict=True)
    )
    present, places = np.unique(labels[np.ix_(rows, columns)], return_inverse=True)
    unseen = np.iinfo(labels.dtype).max
    palette = [(255, 255, 255) if each == unseen else _colour(each) for each in present.tolist()]
    pixels: Array = np.array(palette, np.uint8)[places.reshape(height, width), ::-1]
    return pixels


def _legend(names: Mapping[int, str]) -> str:
    entries = [
        f'<span style="color: {_css_colour(label)}">■</span>&nbsp;'
        + escape(shortened(name, _MAX_NAME))
        for label, name in list(names.items())[:_MAX_LEGEND]
    ]
    if len(names) > _MAX_LEGEND:
        entries.append(f"and {format_count(len(names) - _MAX_LEGEND, 'other')}")
    return " ".join(entries)


def _colour(label: int) -> tuple[int, ...]:
    """Red, green and blue. Class 0 is black, since it is most often the background."""
    if label == 0:
        return (0, 0, 0)
    shares = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.85, 1)
    return tuple(round(255 * share) for share in shares)


def _css_colour(label: int) -> str:
    return f"#{bytes(_colour(label)).hex()}"
