"""Turns a batch into a data layer's tops, on the net's device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparkdl.data.images.batches import Images
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.images.transform import image_tensors, normalization_tensors, transform_images
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.specs import DataSpec, TopSpec


class Transform:
    """Caffe's transform, as operations on a whole batch."""

    def __init__(self, spec: DataSpec, device: torch.device) -> None:
        self._tops = spec.tops
        self._device = device
        self._normalizations = {
            top.name: self._upload(normalization_tensors(top.image))
            for top in spec.tops
            if top.image
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """The data layer's tops, as float32."""
        tensors = {}
        for top, values in zip(self._tops, batch.tops, strict=False):
            if isinstance(values, Images):
                assert top.image is not None
                tensor = self._image_top(top, top.image, values)
            else:
                tensor = torch.from_numpy(values).to(self._device)
            tensors[top.name] = tensor.movedim(0, 1).contiguous() if top.batch_axis else tensor
        return tensors

    def _image_top(self, top: TopSpec, spec: ImageSpec, images: Images) -> Tensor:
        uploaded = self._upload(image_tensors(images))
        tensor = transform_images(spec, uploaded | self._normalizations[top.name])
        if spec.sizes_vary or tensor.shape[1:] == top.shape:
            return tensor
        return tensor.reshape(-1, *top.shape)

    def _upload(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}
