"""Chooses between a hub model's processor and our faster preprocessing, by running both."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.errors import BadRecord, SparkdlError, format_shape
from sparkdl.logs import log
from sparkdl.models.vision.batches import preprocess
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.processor import Processor, Size
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.models.vision.transforms import noise_images, to_pillow

#: Pillow and torch round differently, and may resize the two axes in another order. These bound
#: what that does to noise, in levels of 0 to 255. Another filter or crop does several times more.
_MOST_DIFFERENCE = 32
_MOST_MEAN_DIFFERENCE = 0.6
#: The heights and widths of the trial images, as multiples of the model's side.
_PROPORTIONS = ((0.4, 0.7), (1, 1), (1.5, 2), (2.3, 1.5), (3, 3), (1.1, 4))


class Choice(NamedTuple):
    preprocessing: Preprocessing
    #: The model's processor, with imageSize, imageMean and imageStd applied to its settings.
    processor: Processor
    #: Whether the processor takes the place of `preprocessing`.
    uses_processor: bool


def choose_preprocessing(own: Processor, channels: int, spec: ModelSpec) -> Choice:
    imitation = own.imitation(channels, None)
    ours = own.imitation(channels, spec.size).with_statistics(spec.mean, spec.std)
    processor = own
    if spec.size:
        processor = processor.with_size(spec.size, keeps_crop=spec.size[0] == spec.size[1])
    if spec.mean or spec.std:
        processor = processor.with_statistics_of(ours)
    for rounds_crop in (False, True):
        if agree(replace(imitation, rounds_crop=rounds_crop), own):
            return Choice(replace(ours, rounds_crop=rounds_crop), processor, uses_processor=False)
    processor, shape = _with_one_shape(processor, ours, spec.size)
    if (spec.mean or spec.std) and not _normalize_alike(ours, processor):
        raise SparkdlError(
            f"the processor of {spec.model} does not take imageMean and imageStd. Unset them, or "
            "give an imageTransform in their place."
        )
    log.info(
        "sparkdl's preprocessing does not give the pixels that the processor of %s gives, so "
        "that processor prepares the images. It may be slower.",
        spec.model,
    )
    return Choice(Preprocessing.of_shape(shape), processor, uses_processor=True)


def agree(preprocessing: Preprocessing, processor: Processor) -> bool:
    """Whether the two give the same values, but for rounding, for images of several shapes."""
    for pixels in _trial_images(preprocessing):
        try:
            theirs = processor.apply(to_pillow(pixels))
        except BadRecord:
            return False
        if not _are_close(preprocess(pixels, preprocessing), theirs, preprocessing):
            return False
    return True


def _trial_images(preprocessing: Preprocessing) -> list[Array]:
    side = max(preprocessing.shape[1:])
    sizes = [(4 + int(height * side), 4 + int(width * side)) for height, width in _PROPORTIONS]
    # Between them, these leave odd and even margins around a crop, which may be split either way.
    resized = preprocessing.shorter_side or side
    sizes += [(resized, resized + extra) for extra in range(1, 5)]
    return noise_images(preprocessing.channels, sizes)


def _are_close(ours: Tensor, theirs: Tensor, preprocessing: Preprocessing) -> bool:
    if ours.shape != theirs.shape:
        return False
    levels = (ours - theirs).abs() * torch.tensor(preprocessing.std or (1.0,)).view(-1, 1, 1)
    return bool(levels.max() <= _MOST_DIFFERENCE and levels.mean() <= _MOST_MEAN_DIFFERENCE)


def _normalize_alike(preprocessing: Preprocessing, processor: Processor) -> bool:
    """In the middle of an image of one colour, resizing and cropping change nothing."""

    def middle(image: Tensor) -> Tensor:
        return image[:, image.shape[1] // 2, image.shape[2] // 2, None, None]

    for colour in noise_images(preprocessing.channels, [(1, 1), (1, 1)]):
        pixels = np.tile(colour, (1, *preprocessing.shape[1:]))
        theirs = processor.apply(to_pillow(pixels))
        if not _are_close(middle(preprocess(pixels, preprocessing)), middle(theirs), preprocessing):
            return False
    return True


def _with_one_shape(
    processor: Processor, ours: Preprocessing, size: Size | None
) -> tuple[Processor, Shape]:
    """The processor and the shape that it gives. One that keeps proportions is told not to."""
    shapes = _shapes(processor, ours)
    if len(shapes) > 1:
        _, height, width = ours.shape
        log.info(
            "The model's processor gives images of several sizes, and a batch needs one, so all "
            "are resized to %s.",
            format_shape((height, width)),
        )
        processor = processor.with_size((height, width), keeps_crop=False)
        shapes = _shapes(processor, ours)
    shape, *others = sorted(shapes)
    if others or (size and shape[1:] != size):
        raise SparkdlError(
            f"the model's processor cannot be made to give {format_shape(ours.shape[1:])} for "
            "every image. Choose another imageSize, or give an imageTransform."
        )
    return processor, shape


def _shapes(processor: Processor, ours: Preprocessing) -> set[Shape]:
    try:
        return {tuple(processor.apply(to_pillow(each)).shape) for each in _trial_images(ours)}
    except BadRecord as error:
        raise SparkdlError(
            f"{error}\nIf imageSize is set, choose another. Or give an imageTransform."
        ) from None
