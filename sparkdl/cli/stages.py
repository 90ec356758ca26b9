"""Opens the saved stage that a tool's -model names."""

from dataclasses import replace
from typing import TYPE_CHECKING

from sparkdl.errors import SparkdlError, format_names
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display
from sparkdl.storage.stages import SavedStage

if TYPE_CHECKING:
    from sparkdl.models.caffe.formats.stages import ModelBundle


def open_fitted_stage(storage: Storage, folder: str, net: str | None) -> SavedStage:
    """`net` is the tool's -net."""
    stages = f"{folder}/stages"
    if storage.is_folder(stages):
        raise SparkdlError(
            f"{folder} is a whole pipeline. Name one of the folders in {stages}: "
            f"{format_names(sorted(storage.names(stages)))}."
        )
    saved = SavedStage.open(storage, absolute(folder))
    if net:
        raise SparkdlError(f"{folder} is a saved stage, which takes no -net. Remove that flag.")
    if not saved.entry:
        raise SparkdlError(
            f"{folder} holds a {saved.class_name} with no weights. Save the model that fit returns."
        )
    return saved


def stage_as_net(saved: SavedStage) -> "ModelBundle":
    """The tools run Caffe nets, so each kind of stage that they take is given that form here."""
    from sparkdl.models.caffe.formats.stages import read_bundle
    from sparkdl.models.modules.net_form import module_net
    from sparkdl.models.modules.saving import load_task
    from sparkdl.models.vision.net_form import to_net
    from sparkdl.models.vision.saving import IMAGE_STAGES, ImageModel

    if saved.version == 1:
        return read_bundle(saved.storage, saved.folder, saved.entry)
    if saved.class_name in IMAGE_STAGES:
        model = ImageModel.load(saved)
        return replace(to_net(model.backbone), classes=model.targets.names if model.targets else ())
    if saved.class_name == "TorchModel":
        return module_net(load_task(saved))
    raise SparkdlError(
        f"{display(saved.folder)} holds a {saved.class_name}, which the tools do not take. Load "
        "it in Python, where its .module is the torch module."
    )
