"""Turns a batch into a data layer's tops, on the net's device."""

import torch
from torch import Tensor

from sparkdl.data.images.batches import Images
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.images.transform import image_tensors, normalization_tensors, transform_images
from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.specs import DataSpec, TopSpec

#: For each top, the tensors that it is made from, by name.
Parts = list[dict[str, Tensor]]


def parts_of(batch: Batch) -> Parts:
    """The batch's arrays as tensors on the host. Nothing is copied."""
    return [
        image_tensors(top) if isinstance(top, Images) else {"values": torch.from_numpy(top)}
        for top in batch.tops
    ]


class Transform:
    """Caffe's transform, as operations on a whole batch."""

    def __init__(self, spec: DataSpec, accelerator: Accelerator) -> None:
        self._tops = spec.tops
        self._accelerator = accelerator
        self._normalizations = {
            top.name: self._upload(normalization_tensors(top.image))
            for top in spec.tops
            if top.image
        }

    def __call__(self, parts: Parts) -> dict[str, Tensor]:
        """The data layer's tops, as float32."""
        tensors = {}
        for top, given in zip(self._tops, parts, strict=False):
            uploaded = self._upload(given)
            tensor = self._image_top(top, top.image, uploaded) if top.image else uploaded["values"]
            tensors[top.name] = tensor.movedim(0, 1).contiguous() if top.batch_axis else tensor
        return tensors

    def _image_top(self, top: TopSpec, spec: ImageSpec, uploaded: dict[str, Tensor]) -> Tensor:
        tensor = transform_images(spec, uploaded | self._normalizations[top.name])
        if spec.sizes_vary or tensor.shape[1:] == top.shape:
            return tensor
        return tensor.reshape(-1, *top.shape)

    def _upload(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._accelerator.upload_tensor(each) for name, each in tensors.items()}
