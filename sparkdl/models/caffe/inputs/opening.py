"""Opens the sources that a net's data layers name."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sparkdl.data.labels import read_classes
from sparkdl.data.records import Dataset
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import read_origin, warn_about_unused_fields
from sparkdl.models.caffe.formats.declared import record_columns
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.inputs.describing import describe
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import base_name, display, local_path

#: The names of the classes, in the folder of an LMDB, of parquet files or of SequenceFiles.
CLASSES_FILE = "_classes.txt"

#: Opens a data layer's records. Spark has one of its own, which can read DataFrames too.
Opener = Callable[[PlacedLayer, ReadOptions], Dataset]


@dataclass(frozen=True)
class Replacement:
    """What the settings put in the place of what the data layer says."""

    #: The records to read in place of the layer's own.
    origin: Origin | None = None
    label_column: str | None = None
    #: A validation source may be of another kind than that for which `label_column` is meant.
    may_lack_columns: bool = False

    def origin_of(self, layer: PlacedLayer, storage: Storage, named_in: str | None) -> Origin:
        is_for_images = layer.proto.type not in ("CoSData", "HDF5Data")
        if self.origin and not is_for_images:
            raise SparkdlError(
                f"-imageRoot gives images and labels, which {layer.proto.type} does not read."
            )
        if not self.origin:
            warn_about_unused_fields(layer.proto, layer.place)
        origin = self.origin or read_origin(layer.proto)
        if not self.label_column:
            return origin
        has_list = origin.label_file is not None and not storage.is_folder(
            storage.find(origin.label_file, "label list", named_in)
        )
        if is_for_images and (has_list or origin.kind == "frame"):
            return replace(origin, label_column=self.label_column)
        if self.may_lack_columns:
            return origin
        raise SparkdlError(
            "-labelColumn chooses the labels of a label list or of a DataFrame of images, and "
            f"{origin.path or origin.label_file} is not read as either. Remove -labelColumn."
        )

    def __call__(self, layer: PlacedLayer, options: ReadOptions) -> Dataset:
        origin = self.origin_of(layer, options.storage, options.named_in)
        return open_dataset(origin, layer.proto, options)


def open_inputs(
    layers: Sequence[PlacedLayer], options: ReadOptions, opener: Opener
) -> list[NetInput]:
    """Sources of equal length get the same blocks, so that a shuffle keeps their records paired."""
    inputs: list[NetInput] = []
    for layer in layers:
        with located(layer.place):
            if options.skips_bad_records and len(layers) > 1:
                raise SparkdlError(
                    "skipping a record would put several data layers out of step. Remove "
                    "-onBadRecord."
                )
            dataset = opener(layer, options)
            paired = [each.dataset for each in inputs if len(each.dataset) == len(dataset)]
            if paired and paired[0].blocks != dataset.blocks:
                dataset = dataset.with_blocks(paired[0].blocks)
            inputs.append(NetInput(describe(layer, dataset, options), dataset))
    return inputs


def open_dataset(origin: Origin, layer: pb.LayerParameter, options: ReadOptions) -> Dataset:
    """Each kind is imported only when it is needed, since Arrow and HDF5 take a while."""
    storage = options.storage
    named_in = options.named_in
    if origin.kind == "lmdb":
        from sparkdl.models.caffe.inputs.lmdb import index_database

        path = storage.find(origin.path, "LMDB", named_in)
        dataset = index_database(storage.local_copy(path), origin.encoded)
        dataset = replace(
            dataset, name=display(path), column_summary="each Datum's image and label"
        )
        return with_saved_classes(dataset, path, options)
    if origin.kind == "images":
        from sparkdl.data.sources.files import index_files

        # A layer with one top reads no labels. The layer of a conversion has no tops.
        reads_labels = len(layer.top) != 1
        return index_files(origin, storage, named_in, options.classes if reads_labels else None)
    if origin.kind == "hdf5":
        from sparkdl.models.caffe.inputs.hdf5 import index_hdf5

        source = storage.find(origin.path, "list of HDF5 files", named_in)
        return replace(index_hdf5(source, layer.top, storage), column_summary=", ".join(layer.top))
    if origin.kind == "custom":
        from sparkdl.data.sources.custom import index_custom

        # A source that is a path is made absolute, since executors have other working directories.
        places = [each for each in storage.places(origin.path, named_in) if local_path(each)]
        source = next(filter(storage.exists, places if origin.path else []), origin.path)
        folder = os.path.dirname(local_path(named_in or "") or "")
        return index_custom(origin.reader, source, folder, record_columns(layer))
    raise SparkdlError(
        "only Spark can read DataFrames and SequenceFiles. Use CaffeOnSpark, or write the records "
        "to an LMDB with `sparkdl convert`."
    )


def detect_origin(storage: Storage, path: str, label_file: str | None = None) -> Origin:
    """Tell from its files what kind of source a tool's -input is."""
    if label_file:
        return Origin("images", path, label_file)
    matches = [] if storage.exists(path) else storage.matches(path)
    if visible_matches := [each for each in matches if base_name(each)[0] not in "._"]:
        origin = detect_origin(storage, min(visible_matches))
        if origin.kind not in ("frame", "sequence"):
            raise SparkdlError(
                f'the input "{path}" is a pattern, which only parquet, ORC and SequenceFiles can '
                "be. Name the folder of the images, or a list of them."
            )
        return replace(origin, path=path)
    found = storage.find(path, "input")
    first = found
    if storage.is_folder(found):
        if any(storage.exists(f"{found}/{name}") for name in ("data.mdb", "CURRENT")):
            return Origin("lmdb", found)
        visible = (name for name in storage.walk(found) if name.rpartition("/")[2][0] not in "._")
        if (name := next(visible, None)) is None:
            return Origin("images", found)
        first = f"{found}/{name}"
    start = storage.head(first, 4)
    if first.endswith(".mdb"):
        return Origin("lmdb", found)
    if start == b"PAR1" or first.endswith(".orc"):
        return Origin("frame", found, reader="parquet" if start == b"PAR1" else "orc")
    if first == found and found.lower().endswith((".txt", ".csv", ".tsv")):
        return Origin("images", "", found)
    return Origin("sequence" if start == b"SEQ\x06" else "images", found)


def with_saved_classes(dataset: Dataset, folder: str, options: ReadOptions) -> Dataset:
    path = f"{folder}/{CLASSES_FILE}"
    if dataset.classes or not options.storage.exists(path):
        return dataset
    return replace(dataset, classes=read_classes(options.storage, path))
