"""The files and the manifest's entry of a saved TorchModel."""

from dataclasses import asdict
from typing import Any

from sparkdl.logs import log
from sparkdl.models.caffe.formats.stages import read_bundle
from sparkdl.models.modules import trials
from sparkdl.models.modules.arguments import Argument
from sparkdl.models.modules.columns import FLOAT, WHOLE, TensorColumn
from sparkdl.models.modules.module_files import load_layer_module, load_module, module_files
from sparkdl.models.modules.outputs import BINARY, ExtraOutput, Outputs
from sparkdl.models.modules.task import Inputs, ModuleTask
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import SavedStage


def task_files(task: ModuleTask) -> tuple[dict[str, Contents], dict[str, Any]]:
    entry = {"inputs": asdict(task.inputs), "outputs": asdict(task.outputs)}
    return module_files(task.module), entry


def load_task(saved: SavedStage) -> ModuleTask:
    if saved.version == 1:
        return _load_version_1(saved)
    inputs = _fields(saved.entry["inputs"])
    inputs["columns"] = tuple(TensorColumn(**_fields(each)) for each in inputs["columns"])
    inputs["arguments"] = tuple(Argument(**_fields(each)) for each in inputs["arguments"])
    outputs = _fields(saved.entry["outputs"])
    outputs["extras"] = tuple(ExtraOutput(**_fields(each)) for each in outputs["extras"])
    return ModuleTask(load_module(saved), Inputs(**inputs), Outputs(**outputs))


def _fields(values: dict[str, Any]) -> dict[str, Any]:
    """JSON gives tuples back as lists."""
    return {name: tuple(each) if isinstance(each, list) else each for name, each in values.items()}


def _load_version_1(saved: SavedStage) -> ModuleTask:
    """It is a net of a data layer and a Torch layer, whose module wraps the user's."""
    net = read_bundle(saved.storage, saved.folder, saved.entry)
    adapted = load_layer_module(net)
    inputs = _version_1_inputs(adapted)
    results = trials.run(adapted.module, inputs, sample=None, training=False)
    kind = net.notes["task"]
    if kind == BINARY and results.last_activation() == trials.SIGMOID:
        log.warning(
            "The saved model ends in a Sigmoid but was fitted as if it gave logits, so it predicts "
            "1 for every row. Fit it again."
        )
    outputs = Outputs(tuple(results.first.shape[1:]), kind, extras=results.extras())
    return ModuleTask(adapted.module, inputs, outputs)


def _version_1_inputs(adapted: Any) -> Inputs:
    """The columns have no names yet. They get those of inputCols."""
    columns = []
    for place, shape in enumerate(map(tuple, adapted.shapes)):
        is_whole = all(adapted.whole) if adapted.joins else adapted.whole[place]
        columns.append(
            TensorColumn(
                name=f"input{place}",
                shape=shape,
                tensor_shape=shape if is_whole else shape or (1,),
                dtype=WHOLE if is_whole else FLOAT,
            )
        )
    places = tuple(range(len(columns)))
    groups = [places] if adapted.joins else [(place,) for place in places]
    return Inputs(tuple(columns), tuple(Argument(None, group) for group in groups))
