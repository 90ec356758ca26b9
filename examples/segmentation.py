"""Finds the bright square in noisy images, pixel by pixel."""

import numpy as np
import torch
import torchmetrics
from pyspark.sql import SparkSession
from torch import nn

import sparkdl
from sparkdl.ml import TaskEstimator

VOID = 255


class Segmenter(sparkdl.Task):
    def model(self):
        return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))

    def collate(self, rows, training):
        batch = super().collate(rows, training)
        if training and torch.rand(()) < 0.5:
            # An image and its labels are mirrored together.
            return {name: values.flip(-1) for name, values in batch.items()}
        return batch

    def loss(self, model, batch):
        scores = model(batch["image"][:, None])
        return nn.functional.cross_entropy(scores, batch["labels"], ignore_index=VOID)

    def predict(self, model, batch):
        return {"mask": model(batch["image"][:, None]).argmax(1)}

    def metrics(self):
        return {"iou": torchmetrics.JaccardIndex("multiclass", num_classes=2, ignore_index=VOID)}

    def evaluate(self, model, batch, metrics):
        metrics["iou"].update(self.predict(model, batch)["mask"], batch["labels"])


def make_row(number):
    rng = np.random.default_rng(number)
    top, left = rng.integers(0, 10, 2)
    labels = np.zeros((16, 16), int)
    labels[top : top + 6, left : left + 6] = 1
    image = labels + rng.normal(0, 0.3, labels.shape)
    labels[rng.random(labels.shape) < 0.1] = VOID
    return image.tolist(), labels.tolist(), number % 5 == 0


spark = SparkSession.builder.getOrCreate()
images = spark.createDataFrame(map(make_row, range(200)), ["image", "labels", "held"])
columns = ["image", "labels"]
estimator = TaskEstimator(task=Segmenter(), inputCols=columns, clusterSize=2, batchSize=8)
estimator.setParams(epochs=8, learningRate=0.03, validationIndicatorCol="held", monitor="iou")
model = estimator.fit(images)
masks = model.transform(images.select("image"))
print(np.array(masks.first().mask))
print("IoU:", *model.history.best["validation"]["iou"])
