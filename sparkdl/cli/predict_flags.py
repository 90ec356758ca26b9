"""The flags of `sparkdl predict`."""

import os

from sparkdl.cli.options import ToolFlags
from sparkdl.config import Config
from sparkdl.config.settings import Setting, boolean, choice, image_size, number, positive, text
from sparkdl.errors import SettingError

#: The formats that Spark writes. This process writes the others.
SPARK_FORMATS = ("json", "parquet")


class Flags(ToolFlags):
    """sparkdl predict -net deploy.prototxt -model M -input DIR [-output O]

    Gives each image's best classes, a detector's boxes, or a segmentation net's mask. Images are
    prepared as the net's own input is.
    """

    required = ("model", "input")
    # fmt: off
    net = Setting("net", text, "", "The deploy or training net. A saved stage needs none.", "FILE")
    model = Setting("model", text, "", "The .caffemodel, or a saved ImageClassifierModel.", "PATH")
    input = Setting(
        "input", text, "", "An image, a folder, a list of images, an LMDB or parquet.", "PATH")
    output = Setting[str | None]("output", text, None, "Without it, a table is printed.", "PATH")
    outputFormat = Setting[str | None](
        "outputFormat", choice("csv", "json", "parquet", "png"), None,
        "One csv file, or a folder. png is for masks. By default: what -output ends with, or csv.",
        "FORMAT")
    mean = Setting[str | None](
        "mean", text, None, "The mean that training used: a file, or as in 104,117,123.", "MEAN")
    scale = Setting[float | None](
        "scale", number, None, "The scale that training used, as in 1/256.", "S")
    resize = Setting[tuple[int, int] | None](
        "resize", image_size, None,
        "The size of training's images before the crop, as in 256 or 240x320.", "SIZE")
    task = Setting[str | None](
        "task", choice("classify", "detect", "segment"), None,
        "What to give. By default the net's output decides.", "TASK")
    topK = Setting[int | None](
        "topK", positive, None, "How many classes or boxes to give. By default: 5 of a "
        "classifier's classes, and else all.", "K")
    minScore = Setting[float | None](
        "minScore", number, None, "Leave out the boxes with a lower score.", "S")
    blob = Setting[str | None]("blob", text, None, "The scores, if not the last output.", "BLOB")
    classes = Config.classes
    onBadRecord = Config.onBadRecord
    accelerator = Config.accelerator
    overwrite = Setting("overwrite", boolean, False, "Replace an output that exists.")
    # fmt: on

    @property
    def format(self) -> str:
        ending = os.path.splitext(self.output or "")[1][1:].lower()
        if self.outputFormat:
            return self.outputFormat
        return ending if ending in SPARK_FORMATS else "csv"

    @property
    def class_count(self) -> int:
        """How many of a classifier's classes to give."""
        return self.topK or 5

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.net, self.model, self.input, self.mean, self.classes)))

    def check_format(self, gives_masks: bool) -> None:
        if self.format == "png" and not gives_masks:
            raise SettingError(
                "png is for masks, and this net gives none. Write csv, json or parquet."
            )
        is_named = bool(self.outputFormat) or (self.output or "").lower().endswith(".csv")
        if gives_masks and self.output and self.format == "csv" and not is_named:
            raise SettingError(
                "this net gives masks. Give -outputFormat png, parquet or json for them, or csv "
                "for only the share of each class."
            )
