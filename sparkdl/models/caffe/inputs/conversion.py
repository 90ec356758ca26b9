"""Records in the form in which they are written: as they are, or converted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.images.specs import Decoding
from sparkdl.data.labels import format_label
from sparkdl.data.records import Encoded, Records, Value
from sparkdl.errors import BadRecord
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.inputs.specs import TopSpec


class Row(NamedTuple):
    id: str
    label: str
    channels: int
    height: int
    width: int
    encoded: bool
    #: An image file, or interleaved pixels as uint8 or float32.
    data: bytes

    def datum(self) -> bytes:
        datum = pb.Datum(
            label=int(self.label),
            encoded=self.encoded,
            channels=self.channels,
            height=self.height,
            width=self.width,
        )
        shape = (self.height, self.width, self.channels)
        if self.encoded:
            datum.data = self.data
        elif len(self.data) == self.channels * self.height * self.width:
            pixels = np.frombuffer(self.data, np.uint8).reshape(shape)
            datum.data = pixels.transpose(2, 0, 1).tobytes()
        else:
            values = np.frombuffer(self.data, "<f4").reshape(shape).transpose(2, 0, 1)
            datum.float_data.extend(values.ravel().tolist())
        return datum.SerializeToString()


def stored_row(records: Records, index: int) -> Row:
    """A record as it is, with its first column as the data and its second as the label."""
    value = records.value(0, index)
    label = ""
    if len(records.columns) > 1:
        given = records.value(1, index)
        label = given if isinstance(given, str) else " ".join(map(format_label, np.ravel(given)))
    if isinstance(value, Encoded):
        return Row(records.id_of(index), label, 0, 0, 0, True, value.data)
    pixels = np.asarray(value, getattr(value, "dtype", np.float32))
    if pixels.ndim != 3:
        pixels = pixels.reshape(-1, 1, 1)
    return _raw_row(records.id_of(index), label, pixels)


@dataclass(frozen=True)
class Conversion:
    """How `sparkdl convert` rewrites each record."""

    decoding: Decoding
    #: "keep", "raw", "png" or "jpg".
    encoding: str
    #: None where the records have no labels.
    label: TopSpec | None
    #: What messages call the output, if its labels must be whole numbers.
    whole_labels_in: str | None
    #: Whether the output's reader decodes every file as this does, so that none need be rewritten.
    keeps_any_file: bool
    #: "jpg" or "png", where every record must be a file of that kind.
    file_kind: str | None = None

    def convert(self, records: Records, index: int) -> tuple[Row, Array]:
        """Returns the converted row, and its pixels."""
        from sparkdl.data.images import decoding

        name = records.id_of(index)
        label = self._label(records, index)
        value = records.value(0, index)
        pixels = self.decoding.pixels(value)
        encoding = self.encoding
        channels, height, width = pixels.shape
        fits_file = pixels.dtype == np.uint8 and channels in (1, 3)
        if encoding == "keep" and isinstance(value, Encoded) and not self.decoding.resize_to:
            is_of_kind = self.file_kind in (None, kind_of_file(value))
            if is_of_kind and (self.keeps_any_file or decoding.is_plain(value.data, channels)):
                return Row(name, label, channels, height, width, True, value.data), pixels
            encoding = "png" if fits_file else "raw"
        if self.file_kind:
            if not fits_file:
                raise BadRecord(f"{self.file_kind} holds only grey or colour bytes. Write parquet.")
            encoding = self.file_kind
        if encoding in ("keep", "raw"):
            return _raw_row(name, label, pixels), pixels
        data = decoding.encode_image(pixels.transpose(1, 2, 0), encoding)
        return Row(name, label, channels, height, width, True, data), pixels

    def _label(self, records: Records, index: int) -> str:
        if self.label is None:
            return "0"
        value = records.value(1, index)
        found = np.asarray(self.label.number(value) if isinstance(value, str) else value, float)
        number = float(self.label.renumbered(found).sum())
        if found.size != 1 or not np.isfinite(number):
            raise BadRecord("its label is missing, or is not one number.")
        if self.whole_labels_in and not (number.is_integer() and abs(number) < 2**31):
            raise BadRecord(
                f"its label is {number:g}, but {self.whole_labels_in} holds whole numbers. "
                "Write parquet."
            )
        return format_label(number)


def kind_of_file(value: Value) -> str | None:
    """Returns "jpg" or "png" for a file that begins as one."""
    if isinstance(value, Encoded) and value.data.startswith(b"\xff\xd8"):
        return "jpg"
    if isinstance(value, Encoded) and value.data.startswith(b"\x89PNG"):
        return "png"
    return None


def _raw_row(name: str, label: str, pixels: Array) -> Row:
    values = pixels if pixels.dtype == np.uint8 else pixels.astype("<f4")
    channels, height, width = pixels.shape
    return Row(name, label, channels, height, width, False, values.transpose(1, 2, 0).tobytes())
