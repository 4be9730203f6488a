"""TFRecord files of `tf.train.Example`, without TensorFlow. Every fault is a ValueError with its cause.

A record is its length in 8 bytes, a checksum of those, its content, and a checksum of that.
"""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlsys.utils.imports import import_extra

Feature = list[bytes] | np.ndarray  # texts or encoded images, or numbers; all flat

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_MOST_BYTES = 2 << 30  # protobuf's own limit
# An Example as protobuf sees it. A map is a list of entries on the wire.
_SCHEMA = """
name: "example.proto"  package: "rlsys"  syntax: "proto3"
message_type { name: "Texts"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints"   field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Lists"
    field { name: "texts"  number: 1 type: TYPE_MESSAGE type_name: "Texts" }
    field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: "Floats" }
    field { name: "ints"   number: 3 type: TYPE_MESSAGE type_name: "Ints" } }
message_type { name: "Entry"
    field { name: "key"   number: 1 type: TYPE_STRING }
    field { name: "lists" number: 2 type: TYPE_MESSAGE type_name: "Lists" } }
message_type { name: "Features"
    field { name: "entries" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Entry" } }
message_type { name: "Example"
    field { name: "features" number: 1 type: TYPE_MESSAGE type_name: "Features" } }
"""


def record_offsets(file: Path) -> Iterator[int]:
    """Yields where each record begins. A damaged header hides all that follows, so its offset is the last."""
    offset = 0
    try:
        size = file.stat().st_size
        with file.open("rb", buffering=0) as stream:
            while offset < size:
                stream.seek(offset)
                length = _length(stream)
                yield offset
                offset += _HEADER.size + length + _CHECKSUM.size
    except (OSError, ValueError):
        yield offset  # `read_example` gives the cause


def read_example(file: Path, offset: int) -> dict[str, Feature]:
    """Returns the features of the record at `offset`, by name."""
    with file.open("rb") as stream:
        stream.seek(offset)
        length = _length(stream)
        content = stream.read(length)
        checksum = stream.read(_CHECKSUM.size)
    if len(checksum) < _CHECKSUM.size:
        raise ValueError("the file is cut short inside this record")
    if _CHECKSUM.unpack(checksum)[0] != _masked_crc(content):
        raise ValueError("its checksum is wrong")
    try:
        example = _example_class().FromString(content)
    except import_extra("google.protobuf.message", "world").DecodeError:
        raise ValueError("it is no tf.train.Example") from None
    return {entry.key: _values(entry.lists) for entry in example.features.entries}


def _values(lists: Any) -> Feature:
    if lists.HasField("texts"):
        return list(lists.texts.value)
    if lists.HasField("floats"):
        return np.array(lists.floats.value, np.float32)
    return np.array(lists.ints.value, np.int64)


def _length(stream: BinaryIO) -> int:
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError("the file is cut short inside this record")
    length, checksum = _HEADER.unpack(header)
    if checksum != _masked_crc(header[:8]):
        raise ValueError("the file is damaged from here to its end, or is compressed, or is no TFRecord")
    if length > _MOST_BYTES:
        raise ValueError(f"it has {length >> 20:,} MiB, over the limit of {_MOST_BYTES >> 20:,}")
    return length


def _masked_crc(content: bytes) -> int:
    crc = import_extra("google_crc32c", "world").value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _example_class() -> Any:
    descriptors, text_format, factory = (
        import_extra(f"google.protobuf.{name}", "world")
        for name in ("descriptor_pb2", "text_format", "message_factory")
    )
    return factory.GetMessages([text_format.Parse(_SCHEMA, descriptors.FileDescriptorProto())])["rlsys.Example"]
