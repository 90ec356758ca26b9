"""Plans a fit from Arrow rows, as TorchEstimator does from a DataFrame."""

import numpy as np
import pyarrow as pa

from sparkdl.models.modules.columns import TensorColumn, is_whole, usual_shape
from sparkdl.models.modules.copying import copy_for_fit
from sparkdl.models.modules.losses import make_loss
from sparkdl.models.modules.planning import plan_fit
from sparkdl.models.modules.task import ModuleTask


class Labels:
    def __init__(self, values):
        self.values = np.unique(values).tolist()

    def outside(self, highest, whole):
        return [each for each in self.values if not 0 <= each <= highest or (whole and each % 1)]


class Planned:
    """The columns but "label" are the inputs."""

    def __init__(self, model, loss="mse", task="auto", **values):
        self.rows = pa.record_batch(values)
        columns = {}
        for name, column in zip(values, self.rows.columns, strict=True):
            shape = usual_shape(column)
            is_large = is_whole(column.type) and np.max(values[name]) > 2**24
            columns[name] = TensorColumn(name, shape, shape or (1,), has_large_numbers=is_large)
        label = columns.pop("label")
        self.task = plan_fit(
            *copy_for_fit(model, make_loss(loss)),
            loss_is_named=isinstance(loss, str),
            task=task,
            columns=list(columns.values()),
            label=label,
            sample=self.rows,
            labels=Labels(values["label"]),
        )
        self.outputs = self.task.outputs

    def batch(self, rows=None):
        return self.task.make_batch(self.rows if rows is None else rows, True, 0)

    def loss(self, rows=None):
        return self.task.loss(self.task.model().train(), self.batch(rows))

    def predict(self, rows=None):
        task = ModuleTask(self.task.module, self.task.inputs, self.outputs, self.outputs.extras)
        batch = task.make_batch(self.rows if rows is None else rows, False, 0)
        return {
            name: each.tolist() for name, each in task.predict(task.model().eval(), batch).items()
        }
