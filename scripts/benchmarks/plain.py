"""The training loop that a torch user writes by hand: a Dataset, a DataLoader, SGD and DDP."""

import io
import itertools
import random
import time

import architectures
import lmdb
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from workloads import Workload

from sparkdl.models.caffe.formats.caffe_pb2 import Datum


class Records(Dataset):
    def __init__(self, work: Workload, path: str) -> None:
        self._work, self._path, self._reading = work, path, None
        with lmdb.open(path, readonly=True, lock=False) as database:
            self._count = database.stat()["entries"]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self._reading is None:  # Each worker opens the database for itself.
            self._reading = lmdb.open(self._path, readonly=True, lock=False).begin()
        datum, work = Datum.FromString(self._reading.get(b"%08d" % index)), self._work
        if datum.encoded:
            image, size = Image.open(io.BytesIO(datum.data)).convert("RGB"), work.shape[1]
            left, top = (random.randint(0, side - size) for side in image.size)
            pixels = torch.from_numpy(np.array(image.crop((left, top, left + size, top + size))))
            pixels = (pixels.flip(1) if random.random() < 0.5 else pixels).permute(2, 0, 1)
        else:
            pixels = torch.frombuffer(bytearray(datum.data), dtype=torch.uint8).view(work.shape)
        return (pixels.float() - work.mean) * work.scale, datum.label


def build(parts: list[architectures.Part], shape: tuple[int, ...]) -> torch.nn.Module:
    (model := architectures.as_module(parts))(torch.zeros(2, *shape))
    return model


def train(
    work: Workload, path: str, iterations: int, device: str, workers: int, tuned: bool = False
) -> float:
    """Images a second, of all ranks. `tuned` adds bf16 and channels_last."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = build(work.parts(), work.shape).to(device, memory_format=layout)
    records, sampler, ranks = Records(work, path), None, 1
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        sampler, ranks = DistributedSampler(records), torch.distributed.get_world_size()
    loader = DataLoader(
        records,
        work.batch,
        shuffle=sampler is None,
        sampler=sampler,
        num_workers=workers,
        pin_memory=device == "cuda",
        multiprocessing_context="fork" if workers else None,
        persistent_workers=workers > 0,
        drop_last=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.0002, momentum=0.9, weight_decay=0.0005)
    batches, speeds = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for steps in (iterations // 4, iterations - iterations // 4):
        began = time.perf_counter()
        for images, labels in itertools.islice(batches, steps):
            images = images.to(device, memory_format=layout, non_blocking=True)
            with torch.autocast(device, torch.bfloat16, enabled=tuned):
                scores = model(images)
                loss = torch.nn.functional.cross_entropy(
                    scores, labels.to(device, non_blocking=True)
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        speeds.append(steps * work.batch * ranks / (time.perf_counter() - began))
    return speeds[-1]
