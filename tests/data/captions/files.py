"""Made-up COCO files, and their images."""

import json
from pathlib import Path

import cv2
import numpy as np

#: COCO-like data sets have ids that fit neither an int nor a float.
FIRST_ID = 2**53 + 1
CAPTIONS = {"red.png": "A red wall.", "a b/blue%20.png": "A blue\nSky", "grey.png": "One grey café"}
_PIXELS = {"red.png": (0, 0, 255), "a b/blue%20.png": (255, 0, 0), "grey.png": (128,)}


def image(number, **fields):
    return {"id": number, "file_name": f"{number}.jpg", "height": 8, "width": 6} | fields


def annotation(number, image_id, caption):
    return {"id": number, "image_id": image_id, "caption": caption}


def write_json(path="coco.json", **content):
    Path(path).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def write_coco(folder=".", captions=CAPTIONS):
    """Writes coco.json and images/, with one caption for each file. None is for no annotations."""
    for name, pixel in _PIXELS.items():
        path = Path(folder, "images", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), np.full((8, 6, len(pixel)), pixel, np.uint8))
    images = [image(number, file_name=name) for number, name in enumerate(captions or CAPTIONS)]
    texts = enumerate((captions or {}).values())
    annotations = [annotation(FIRST_ID + number, number, text) for number, text in texts]
    write_json(Path(folder, "coco.json"), images=images, annotations=annotations)
