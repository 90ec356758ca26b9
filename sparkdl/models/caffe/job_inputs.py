"""Opens the records that a Config gives to a net's data layers."""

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
from sparkdl.models.caffe.inputs.opening import Opener, Replacement, open_inputs
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.models.caffe.net.net import prepare


@dataclass(frozen=True)
class Inputs:
    """A Config, and how to open its records."""

    conf: Config
    #: Spark wraps the default opener in one that reads DataFrames too.
    wrap: Callable[[Replacement], Opener] = lambda opener: opener
    classes: Classes = ()

    def open(
        self,
        net: StatedNet,
        training_data: bool,
        classes: Classes = (),
        beside_training: bool = False,
    ) -> NetWithInputs:
        """Opens the training data, or else the test data, for each data layer of `net`.

        `classes` apply unless the Config or this object names others. `beside_training` says that
        the same Config also gives a training run its records.
        """
        conf = self.conf
        storage = storage_of_config(conf)
        net = prepare(net, storage)
        if conf.classes:
            classes = read_classes(storage, conf.classes)
        elif self.classes:
            classes = self.classes
        options = ReadOptions(
            storage=storage,
            named_in=net.definition.path,
            training=net.state.phase == pb.TRAIN,
            resize=conf.resize,
            attached=net.definition.files.contents,
            skips_bad_records=conf.onBadRecord == "skip",
            classes=classes,
            streams=conf.stream,
            cache_bytes=conf.cacheSize,
        )
        trains = beside_training or conf.isTraining
        replacement = Replacement(
            origin=self._images(net, training_data, trains),
            label_column=conf.labelColumn,
            may_lack_columns=trains and not training_data,
        )
        net_inputs = tuple(open_inputs(net.data_layers(), options, self.wrap(replacement)))
        if not classes:
            classes = net_inputs[0].dataset.classes if net_inputs else ()
        return NetWithInputs(
            net, net_inputs, decode_threads=conf.transform_thread_per_device, classes=classes
        )

    def _images(self, net: StatedNet, training_data: bool, trains: bool) -> Origin | None:
        """What `imageRoot` and `labelFile` put in the place of the data layer's source."""
        conf = self.conf
        layers = net.data_layers()
        if not (conf.imageRoot or conf.labelFile):
            return None
        if len(layers) != 1:
            raise SparkdlError(
                f"-imageRoot is for one data layer, but {net.definition.title} has {len(layers)}."
            )
        if conf.imageRoot and not conf.labelFile:
            storage = storage_of_config(conf)
            root = storage.find(conf.imageRoot, "image folder")
            split = split_folders(storage, root)
            if split:
                subfolder = split.training if training_data else split.test
                return Origin("images", f"{root}/{subfolder}")
        if trains and not training_data:
            if self._has_own_source(net):
                return None
            warn_once(
                "the test layer has no source of its own, so scores are on the training images. "
                "Give it one, or give -imageRoot the subfolders train and val."
            )
        return Origin("images", conf.imageRoot or "", conf.labelFile)

    def _has_own_source(self, net: StatedNet) -> bool:
        """Whether the net's one data layer names a source that exists."""
        (layer,) = net.data_layers()
        storage = storage_of_config(self.conf)
        try:
            origin = read_origin(layer.proto)
            storage.find(origin.label_file or origin.path, "source", net.definition.path)
        except SparkdlError:
            return False
        return True


def saved_classes(conf: Config, model: str | None) -> Classes:
    """Reads the names of the classes that training wrote beside a model, if it wrote any."""
    if not model:
        return ()
    storage = storage_of_config(conf)
    path = classes_beside(model)
    return read_classes(storage, path) if storage.exists(path) else ()
