"""Gives a net the records that a Config asks for."""

from collections.abc import Callable
from dataclasses import dataclass

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.data.images.folders import split_folders
from sparkdl.data.labels import Classes, classes_beside, read_classes
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import read_origin
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.inputs.describing import ReadOptions
from sparkdl.models.caffe.inputs.opening import Opener, Replacement, open_feeds
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.models.caffe.net.net import prepare


@dataclass(frozen=True)
class Inputs:
    """A Config, and how to open its records."""

    conf: Config
    #: Spark wraps the engine's own opener in one that reads DataFrames too.
    wrap: Callable[[Replacement], Opener] = lambda opener: opener
    classes: Classes = ()

    def feed(
        self,
        net: StatedNet,
        training_data: bool,
        classes: Classes = (),
        beside_training: bool = False,
    ) -> NetWithInputs:
        """`beside_training` says that the same Config gives a training run its records."""
        conf, net = self.conf, prepare(net, storage_of_config(self.conf))
        reading = ReadOptions(
            storage=storage_of_config(conf),
            named_in=net.definition.path,
            training=net.state.phase == pb.TRAIN,
            resize=conf.resize,
            attached=net.definition.files.contents,
            skips_bad_records=conf.onBadRecord == "skip",
            classes=read_classes(storage_of_config(conf), conf.classes)
            if conf.classes
            else self.classes or classes,
        )
        trains = beside_training or conf.isTraining
        replacement = Replacement(
            origin=self._images(net, training_data, trains),
            label_column=conf.labelColumn,
            may_lack_columns=trains and not training_data,
        )
        feeds = open_feeds(net.data_layers(), reading, self.wrap(replacement))
        known = reading.classes or next((each.dataset.classes for each in feeds), ())
        return NetWithInputs(net, tuple(feeds), conf.transform_thread_per_device, known)

    def _images(self, net: StatedNet, training_data: bool, trains: bool) -> Origin | None:
        """What `imageRoot` and `labelFile` put in the place of the data layer's source."""
        conf, layers = self.conf, net.data_layers()
        if not (conf.imageRoot or conf.labelFile):
            return None
        if len(layers) != 1:
            raise SparkdlError(
                f"-imageRoot feeds one data layer, but {net.definition.title} has {len(layers)}."
            )
        if conf.imageRoot and not conf.labelFile:
            root = storage_of_config(conf).find(conf.imageRoot, "image folder")
            if split := split_folders(storage_of_config(conf), root):
                return Origin("images", f"{root}/{split.training if training_data else split.test}")
        if trains and not training_data:
            if self._has_own_source(net):
                return None
            warn_once(
                "the test layer has no source of its own, so scores are on the training images. "
                "Give it one, or give -imageRoot the subfolders train and val."
            )
        return Origin("images", conf.imageRoot or "", conf.labelFile)

    def _has_own_source(self, net: StatedNet) -> bool:
        (layer,), storage = net.data_layers(), storage_of_config(self.conf)
        try:
            origin = read_origin(layer.proto)
            storage.find(origin.label_file or origin.path, "source", net.definition.path)
        except SparkdlError:
            return False
        return True


def saved_classes(conf: Config, model: str | None) -> Classes:
    """The names that training left beside a model."""
    if model and storage_of_config(conf).exists(classes_beside(model)):
        return read_classes(storage_of_config(conf), classes_beside(model))
    return ()
