"""Recognizes image files by the endings of their names."""

import re

IMAGE_ENDING = r"\.(?:jpe?g|jpe|jfif|png|bmp|tiff?|webp|gif|p[bgpn]m|jp2|tga|avif|heic|heif)"
_IMAGE_NAME = re.compile(rf".+{IMAGE_ENDING}", re.IGNORECASE | re.DOTALL)


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.fullmatch(name) is not None
