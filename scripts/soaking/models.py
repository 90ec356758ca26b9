"""What the trainers run: a task, and a layer for the Caffe net. Both report each batch."""

import torch
from torch import nn

from soaking import phases
from sparkdl import Task


class Reporting(nn.Module):
    def forward(self, values):
        phases.report(phases.TRAINING if self.training else phases.VALIDATION)
        return values.clone()


class Baskets(Task):
    """Learns the prices of items from the totals of baskets. Its collate runs in a process."""

    def model(self):
        return nn.Sequential(nn.Embedding(11, 8), nn.Dropout(0.1), Reporting(), nn.Linear(8, 1))

    def collate(self, rows, training):
        batch = super().collate(rows, training)
        if training:
            batch["total"] = batch["total"] + 0.01 * torch.randn(len(rows))
        return batch

    def loss(self, model, batch):
        estimate = (model(batch["items"])[..., 0] * batch["items_mask"]).sum(1)
        return (estimate - batch["total"]).square().mean()
