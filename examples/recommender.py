"""Learns from users' histories whether they click on an item, and how long they stay."""

import torch
import torchmetrics
from pyspark.sql import SparkSession
from torch import nn
from torch.nn import functional as F

import sparkdl
from sparkdl.ml import TaskEstimator

BUCKETS = 101


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(BUCKETS, 16)
        self.heads = nn.Linear(16, 2)

    def forward(self, batch):
        # Ids are int64, and each history is padded to the batch's longest.
        mask = batch["history_mask"][..., None]
        taste = (self.items(batch["history"] % BUCKETS) * mask).sum(1) / mask.sum(1).clamp(min=1)
        return self.heads(taste * self.items(batch["item"] % BUCKETS)).unbind(1)


class Ranker(sparkdl.Task):
    def model(self):
        return Towers()

    def loss(self, model, batch):
        logit, minutes = model(batch)
        click = F.binary_cross_entropy_with_logits(logit, batch["click"].float(), batch["weight"])
        return {"loss": click + 0.1 * F.mse_loss(minutes, batch["minutes"]), "click": click}

    def predict(self, model, batch):
        logit, minutes = model(batch)
        return {"score": torch.sigmoid(logit), "expected_minutes": minutes}

    def metrics(self):
        return {"auc": torchmetrics.AUROC("binary")}

    def evaluate(self, model, batch, metrics):
        metrics["auc"].update(self.predict(model, batch)["score"], batch["click"])


spark = SparkSession.builder.getOrCreate()
# Made-up visits: people click on the items of the one genre in their history.
visits = spark.sql("""SELECT 1000000000000 + pmod(hash(id), 40) AS item, id % 10 = 3 AS held,
    transform(sequence(0, id % 7), n -> 1000000000000 + pmod(hash(id, n), 10) * 4 + id % 4) history,
    item % 4 = id % 4 AS click, if(click, 3.0, 0.0) AS minutes, if(click, 2.0, 1.0) AS weight
    FROM range(4000)""")
columns = ["item", "history", "click", "minutes", "weight"]
estimator = TaskEstimator(task=Ranker(), inputCols=columns, clusterSize=2)
estimator.setParams(epochs=5, learningRate=0.03, validationIndicatorCol="held", monitor="auc")
model = estimator.fit(visits)
model.transform(visits.select("item", "history")).show(5)
print("AUC:", *model.history.best["validation"]["auc"])
