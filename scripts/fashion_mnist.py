"""Reads Fashion-MNIST for the scripts beside this file."""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np

from sparkdl.arrays import Array


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fashion-mnist",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        metavar="DIR",
        help="the folder of its four .gz files (default: where Debian's package puts them)",
    )


def load(folder: Path, split: str) -> tuple[Array, Array]:
    """Images (N x 1 x 28 x 28) and labels of the "train" or the "test" split."""
    stem = {"train": "train", "test": "t10k"}[split]
    try:
        images = gzip.decompress((folder / f"{stem}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{stem}-labels-idx1-ubyte.gz").read_bytes())
    except FileNotFoundError as error:
        sys.exit(f"No {error.filename}. Run `apt-get install dataset-fashion-mnist`.")
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return pixels, np.frombuffer(labels, np.uint8, offset=8)
