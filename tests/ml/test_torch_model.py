"""What a TorchModel gives the executors. No Spark runs here."""

from torch import nn

from sparkdl.engine.bundle import TaskBundle
from sparkdl.ml import TorchModel
from sparkdl.models.modules.task import ModuleTask
from tests.models.modules.fits import Planned


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def test_the_columns_of_one_transform_do_not_change_the_next():
    task = Planned(Difference(), a=[1.0], b=[2.0], label=[3.0]).task
    model = TorchModel()
    model._bundle = TaskBundle(ModuleTask(task.module, task.inputs, task.outputs))
    model._bundle_for(["x", "y"], ())
    bundle = model._bundle_for(["b", "a"], ())
    assert [each.name for each in bundle.task.inputs.columns] == ["a", "b"]
    assert model._bundle_for(["b", "a"], ()) is bundle
