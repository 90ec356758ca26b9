"""Chooses between a hub model's processor and our faster preprocessing, by running both."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.errors import SparkdlError, first_line, format_shape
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


class _Unusable(SparkdlError):
    """Says why a processor cannot prepare a model's images."""


class Choice(NamedTuple):
    #: The nearest to the processor that sparkdl has.
    preprocessing: Preprocessing
    #: The model's processor, with imageSize, imageMean and imageStd applied to its settings.
    processor: Processor
    #: Whether the processor takes the place of `preprocessing`.
    uses_processor: bool


def choose_preprocessing(own: Processor, channels: int, spec: ModelSpec) -> Choice:
    imitation = own.imitation(channels, None)
    ours = own.imitation(channels, spec.size).with_statistics(spec.mean, spec.std)
    if max(len(ours.mean), len(ours.std)) > channels:
        raise SparkdlError(
            f"{spec.model} takes images of {format_shape(ours.shape)}, but its processor has a "
            "mean and a deviation for more channels. Give imageMean and imageStd, one value each."
        )
    processor = own
    if spec.size:
        processor = processor.with_size(spec.size, keeps_crop=spec.size[0] == spec.size[1])
    if spec.mean or spec.std:
        processor = processor.with_statistics_of(ours)
    for rounds_crop in (False, True):
        candidate = replace(imitation, rounds_crop=rounds_crop)
        if agree(candidate, own):
            with_torch = _is_nearer_with_torch(candidate, own)
            chosen = replace(ours, rounds_crop=rounds_crop, resizes_with_torch=with_torch)
            return Choice(chosen, processor, uses_processor=False)
    try:
        processor, shape = _with_one_shape(processor, ours, spec.size)
        if (spec.mean or spec.std) and not _normalize_alike(ours, processor):
            raise _Unusable("it does not follow imageMean and imageStd.")
    except _Unusable as error:
        log.warning(
            "the processor of %s cannot be used: %s So sparkdl's own preprocessing prepares the "
            "images, and its results may differ. To choose another way, give an imageTransform.",
            spec.model,
            error,
        )
        return Choice(ours, processor, uses_processor=False)
    log.info(
        "sparkdl's preprocessing does not give the pixels that the processor of %s gives, so "
        "that processor prepares the images, unless their pixels are not whole numbers from 0 to "
        "255. It may be slower.",
        spec.model,
    )
    nearest = own.imitation(channels, (shape[1], shape[2])).with_statistics(spec.mean, spec.std)
    return Choice(nearest, processor, uses_processor=True)


def agree(preprocessing: Preprocessing, processor: Processor) -> bool:
    """Whether the two give the same values, but for rounding, for images of several shapes."""
    for pixels in _trial_images(preprocessing):
        try:
            theirs = _try_on(processor, pixels)
        except _Unusable:
            return False
        if not _are_close(preprocess(pixels, preprocessing), theirs, preprocessing):
            return False
    return True


def _is_nearer_with_torch(preprocessing: Preprocessing, processor: Processor) -> bool:
    """Whether the processor resizes as torch does, as those of transformers 5 do."""
    side = max(preprocessing.shape[1:])
    (pixels,) = noise_images(preprocessing.channels, [(2 * side + 1, 3 * side)])
    theirs = _try_on(processor, pixels)

    def distance(with_torch: bool) -> float:
        ours = preprocess(pixels, replace(preprocessing, resizes_with_torch=with_torch))
        return float((ours - theirs).abs().mean())

    return distance(with_torch=True) < distance(with_torch=False)


def _try_on(processor: Processor, pixels: Array) -> Tensor:
    channels = len(pixels)
    if channels not in (1, 3):
        raise _Unusable(f"it takes grey or colour images, and the model {channels} channels.")
    try:
        image = processor.apply(to_pillow(pixels))
    except SparkdlError as error:
        raise _Unusable(f"it fails on a trial image ({first_line(error)})") from None
    if len(image) != channels:
        raise _Unusable(f"it gives {len(image)} channels, and the model takes {channels}.")
    return image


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
        theirs = _try_on(processor, pixels)
        if not _are_close(middle(preprocess(pixels, preprocessing)), middle(theirs), preprocessing):
            return False
    return True


def _with_one_shape(
    processor: Processor, ours: Preprocessing, size: Size | None
) -> tuple[Processor, Shape]:
    """The processor and the shape that it gives. One that keeps proportions is told not to."""
    shapes = _shapes(processor, ours)
    keeps_proportions = len(shapes) > 1
    _, height, width = ours.shape
    if keeps_proportions:
        processor = processor.with_size((height, width), keeps_crop=False)
        shapes = _shapes(processor, ours)
    shape, *others = sorted(shapes)
    if others or (size and shape[1:] != size):
        raise _Unusable(f"it does not give {format_shape((height, width))} for every image.")
    if keeps_proportions:
        log.info(
            "The model's processor gives images of several sizes, and a batch needs one, so all "
            "are resized to %s.",
            format_shape(shape[1:]),
        )
    return processor, shape


def _shapes(processor: Processor, ours: Preprocessing) -> set[Shape]:
    return {tuple(_try_on(processor, each).shape) for each in _trial_images(ours)}
