"""Caffe's transform, as operations on a whole batch on its device."""

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.models.caffe.inputs.batches import Batch, Images
from sparkdl.models.caffe.inputs.specs import DataSpec, ImageSpec


class Transform:
    def __init__(self, spec: DataSpec, device: torch.device) -> None:
        self._tops, self._device = spec.tops, device
        self._images = {
            top.name: _ImageTransform(top.image, device) for top in spec.tops if top.image
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """The data layer's tops, as float32."""
        tensors = {}
        for top, values in zip(self._tops, batch.tops, strict=False):
            if isinstance(values, Images):
                tensor = self._images[top.name](values)
                if tensor.shape[1:] != top.shape and not (top.image and top.image.sizes_vary):
                    tensor = tensor.reshape(-1, *top.shape)
            else:
                tensor = torch.from_numpy(values).to(self._device)
            tensors[top.name] = tensor.movedim(0, 1).contiguous() if top.batch_axis else tensor
        return tensors


class _ImageTransform:
    """Subtracts the mean, crops, mirrors and scales. The cropping is done first, on bytes."""

    def __init__(self, spec: ImageSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._mean = None if spec.mean is None else torch.tensor(spec.mean, device=device)
        self._scale = (
            spec.scale / torch.tensor(spec.std, device=device).view(-1, 1, 1) if spec.std else None
        )

    def __call__(self, batch: Images) -> Tensor:
        spec, mean = self._spec, self._mean
        pixels = self._upload(batch.pixels)
        if batch.corners is not None or batch.mirrored is not None:
            rows, columns = self._coordinates(batch)
            records = torch.arange(len(pixels), device=self._device)[:, None, None]
            pixels = pixels.movedim(1, 3)[records, rows, columns].movedim(3, 1)
            if mean is not None and spec.has_mean_image:
                mean = mean.movedim(0, 2)[rows, columns].movedim(3, 1)
        if spec.rgb:
            pixels = pixels.flip(1)
        data = pixels.to(torch.float32, copy=True)
        if mean is not None:
            data.sub_(mean)
        if self._scale is not None:
            data.mul_(self._scale)
        elif spec.scale != 1:
            data.mul_(spec.scale)
        return data

    def _coordinates(self, batch: Images) -> tuple[Tensor, Tensor]:
        """The source of each output pixel: rows as N x H x 1, and columns as N x 1 x W."""
        shape = batch.pixels.shape[1:] if self._spec.sizes_vary else self._spec.sample_shape
        _, height, width = shape
        rows = torch.arange(height, device=self._device).expand(len(batch.pixels), -1)
        columns = torch.arange(width, device=self._device).expand(len(batch.pixels), -1)
        if batch.mirrored is not None:
            columns = torch.where(self._upload(batch.mirrored)[:, None], columns.flip(1), columns)
        if batch.corners is not None:
            corners = self._upload(batch.corners)
            rows, columns = rows + corners[:, :1], columns + corners[:, 1:]
        return rows[:, :, None], columns[:, None, :]

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)
